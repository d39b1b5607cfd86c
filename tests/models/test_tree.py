import numpy as np
import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from sapwood.models import logprobs
from sapwood.models.config import LoraConfig
from sapwood.models.tree import Tree, cut
from support import tiny
from support.batches import episode, plain_scores, policy_for, random_groups, turn

PATHS = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=12).map(np.array), min_size=1, max_size=14)


def prefixes(paths):
    return {tuple(path[:length]) for path in paths for length in range(1, len(path) + 1)}


def scores_of(policy, episodes, entropy=False):
    results = {}
    for pack in policy.pack(episodes):
        scores = policy.score(pack, entropy)
        values = scores.entropy if entropy else scores.logprobs
        results |= zip(pack.members, values.split([episodes[i].length for i in pack.members]), strict=True)
    return torch.cat([results[index] for index in range(len(episodes))])


@given(PATHS)
def test_each_distinct_token_appears_once(paths):
    tree = Tree.grow(paths)
    assert len(tree.tokens) == len(prefixes(paths))
    for path, slots in zip(paths, tree.slots, strict=True):
        assert tree.tokens[slots].tolist() == path.tolist()


@given(
    st.lists(PATHS.map(lambda paths: paths[:3]), min_size=1, max_size=12),
    st.integers(5, 60),
    st.integers(1, 3),
)
def test_trees_keep_to_the_budget_and_hold_each_episode_once(episodes, budget, shares):
    trees = cut(episodes, budget, shares)
    assert sorted(index for tree in trees for index in tree) == list(range(len(episodes)))
    for tree in trees:
        assert len(tree) == 1 or len(prefixes([path for index in tree for path in episodes[index]])) <= budget


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
@pytest.mark.parametrize(("pack_tokens", "system"), [(2048, 150), (45, 9)])
def test_logprobs_and_gradients_equal_the_plain_models(
    models, architecture, pack_tokens, system, monkeypatch
):
    monkeypatch.setattr(logprobs, "CHUNK_LOGITS", 261 * 16)
    monkeypatch.setattr(logprobs, "KEPT_LOGITS", 261 * 32)
    policy = policy_for(models(architecture), pack_tokens=pack_tokens, temperature=0.7)
    assert (policy.model.why_no_tree is not None) == (architecture in ("own_head", "alibi"))
    plain = tiny.plain_model(models(architecture))
    episodes = [one for group in random_groups(prompts=2, system=system) for one in group.episodes]
    ours, theirs = scores_of(policy, episodes), torch.cat([plain_scores(plain, one, 0.7) for one in episodes])
    assert (ours - theirs).abs().max() < 1e-4
    weights = torch.randn(len(ours), generator=torch.Generator().manual_seed(0)) / len(episodes)
    (ours @ weights).backward()
    (theirs @ weights).backward()
    for (name, own), other in zip(policy.model.model.named_parameters(), plain.parameters(), strict=True):
        assert (own.grad - other.grad).abs().max() < 1e-4, name


def test_loras_logprobs_and_gradients_equal_pefts(models, tmp_path):
    policy = policy_for(models("head_bias"), lora=LoraConfig(rank=4, alpha=12))
    ours = [weight for weight in policy.model.parameters() if weight.requires_grad]
    torch.manual_seed(0)
    for weight in ours:
        weight.data.normal_(std=0.1)
    policy.export(tmp_path, adapter=True)
    plain = peft.PeftModel.from_pretrained(tiny.plain_model(models("head_bias")), tmp_path, is_trainable=True)
    episodes = [one for group in random_groups() for one in group.episodes]
    scores = scores_of(policy, episodes), torch.cat([plain_scores(plain, one) for one in episodes])
    torch.testing.assert_close(*scores, atol=1e-4, rtol=0)
    for own in scores:
        own.mean().backward()
    theirs = [weight.grad for weight in plain.parameters() if weight.requires_grad]
    torch.testing.assert_close([weight.grad for weight in ours], theirs, atol=1e-5, rtol=1e-3)


def test_entropy_is_over_the_whole_distribution(models):
    logits = tiny.plain_model(models())(torch.tensor([[5, 6, 7]])).logits[0, 1:]
    ours = scores_of(policy_for(models(), temperature=0.5), [episode(turn([5, 6], [7, 8]))], entropy=True)
    torch.testing.assert_close(ours, torch.distributions.Categorical(logits=logits / 0.5).entropy())


def test_temperature_by_hand():
    value, _ = logprobs.chosen_logprobs(
        lambda x: x, 2, torch.tensor([[2.0, 0.0]]), np.array([0]), np.array([0]), 0.5, False
    )
    assert value.item() == pytest.approx(-0.01815, abs=1e-5)


@pytest.mark.parametrize("architecture", ["gpt2", "hybrid"])
def test_an_episode_does_not_feel_its_neighbours(models, architecture):
    policy, own = policy_for(models(architecture)), episode(turn([9, tiny.END, 8], [5, tiny.END]))
    alone = scores_of(policy, [own])
    torch.testing.assert_close(alone, plain_scores(tiny.plain_model(models(architecture)), own))
    for other in ([3] * 60, [9, tiny.END, 7, 7]):
        torch.testing.assert_close(scores_of(policy, [episode(turn(other, [4])), own])[1:], alone)


def test_logits_are_made_a_chunk_at_a_time_and_few_are_kept(monkeypatch):
    monkeypatch.setattr(logprobs, "KEPT_LOGITS", 2 * logprobs.CHUNK_LOGITS)
    vocabulary, count = 150_000, 400
    chunk = logprobs.CHUNK_LOGITS // vocabulary * vocabulary
    torch.manual_seed(0)
    head, hidden = torch.nn.Linear(4, vocabulary), torch.randn(count, 4, requires_grad=True)
    chosen, made, kept = np.arange(count) * 300, [], {}

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            made.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    def keep(tensor):
        kept[tensor.data_ptr()] = tensor.numel()
        return tensor

    with Watch():
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            ours, _ = logprobs.chosen_logprobs(head, vocabulary, hidden, np.arange(count), chosen, 1.0, False)
        gradient = torch.autograd.grad(ours.sum(), hidden)
    assert max(made) <= chunk < count * vocabulary / 3
    assert sum(kept.values()) <= logprobs.KEPT_LOGITS
    dense = torch.log_softmax(head(hidden), -1)[np.arange(count), chosen]
    torch.testing.assert_close(gradient, torch.autograd.grad(dense.sum(), hidden))


def test_the_gradient_of_logprobs_and_entropy_is_autograds():
    logits = torch.randn(
        4, 9, dtype=torch.float64, generator=torch.Generator().manual_seed(0)
    ).requires_grad_()
    slots, chosen, weights = np.array([2, 0, 2, 2, 3]), np.array([1, 5, 1, 7, 0]), torch.arange(1.0, 6)
    ours = logprobs.chosen_logprobs(lambda states: states, 9, logits, slots, chosen, 0.7, True)
    plain = torch.distributions.Categorical(logits=logits[slots] / 0.7)
    for one, other in zip(ours, (plain.log_prob(torch.tensor(chosen)), plain.entropy()), strict=True):
        gradients = [
            torch.autograd.grad((x * weights).sum(), logits, retain_graph=True) for x in (one, other)
        ]
        torch.testing.assert_close(*gradients)
