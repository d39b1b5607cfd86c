"""The diffusion policy's sampler and likelihoods, against the plain model in float64."""

import math
from collections import Counter
from dataclasses import replace
from itertools import combinations, permutations, product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sapwood.episode import Group
from sapwood.features.diffusion.config import DiffusionConfig
from sapwood.learner.local import LocalLearner
from sapwood.models.base import episode_logprobs
from sapwood.protocols import Target
from support import masked
from support.batches import objective, sgd_step
from support.masked import MASK, plain_logprobs, policy_for

PROMPT, TOKENS = [2, 3], (0, 2, 3)
ORDERS = sorted(set(permutations([0, 0, 1])))  # three positions in two steps
PROMPTS = [[4, 7, 8, 0], [4, 7, 8, 0], [4, 9, 0], [4, 9, 10, 11, 12, 13, 0]]


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return masked.save_model(tmp_path_factory.mktemp("toy"), "bert", words="ab")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return masked.save_model(tmp_path_factory.mktemp("masked"))


def plain_trajectory(model, prompt, reply, order, temperature=1.0):
    """Each token, in the state in which it was committed."""
    states = {step: np.where(np.less(order, step), reply, MASK) for step in set(order)}
    found = {step: plain_logprobs(model, prompt, state, temperature) for step, state in states.items()}
    return torch.stack([found[step][at, reply[at]] for at, step in enumerate(order)])


def every_trajectory(model, temperature):
    for order, reply in product(ORDERS, product(TOKENS, repeat=3)):
        logprobs = plain_trajectory(model, PROMPT, reply, order, temperature)
        yield (
            masked.episode(PROMPT, reply, logprobs.detach(), order=np.array(order)),
            logprobs.sum().exp() / 3,
        )


def gradient(policy, goal, targets):
    before = {name: p.detach().clone() for name, p in policy.model.model.named_parameters()}
    metrics = LocalLearner(policy, torch.optim.SGD(policy.model.parameters(), lr=1.0), 0).update(
        goal, targets, 1.0
    )
    return {name: before[name] - p.detach() for name, p in policy.model.model.named_parameters()}, metrics


def assert_gradient(found, model, sign=1):
    assert max(float(p.grad.abs().max()) for p in model.parameters()) > 1e-2
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(found[name].double(), sign * parameter.grad, atol=2e-5, rtol=1e-3)


def seeds_of_each_step(policy, one):
    """Task seeds with which only the first step is scored, and only the second."""
    seeded = {seed: replace(one, task=replace(one.task, seed=seed)) for seed in range(20)}
    steps = {
        one.turns[0].payload["order"][policy.pack([own])[0].inputs.scored[0]]: seed
        for seed, own in seeded.items()
    }
    return [steps[0], steps[1]]


@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_trajectory_probabilities_sum_to_one_and_are_the_samplers_frequencies(toy, temperature):
    policy = policy_for(toy, temperature, steps=2)
    episodes = [one for one, _ in every_trajectory(masked.plain_model(toy), temperature)]
    chances = np.array([math.exp(own.sum()) / len(ORDERS) for own in episode_logprobs(policy, episodes)])
    assert chances.sum() == pytest.approx(1, abs=1e-5)

    def key(one):
        return (*one.turns[0].decisions, *one.turns[0].payload["order"])

    counts = Counter(map(key, masked.sample(policy, [PROMPT] * 5000, 3, max_batch=5000)))
    seen = np.array([counts[key(one)] for one in episodes])
    assert seen.sum() == 5000 and (abs(seen - 5000 * chances) < 4 * np.sqrt(5000 * chances) + 2).all()


@pytest.mark.parametrize("name", ["dr_grpo", "gspo", "cispo"])
@pytest.mark.parametrize("scored_steps", [None, 1])
def test_the_expected_gradient_is_that_of_the_expected_reward(toy, name, scored_steps):
    model, policy = masked.plain_model(toy), policy_for(toy, 0.7, steps=2, scored_steps=scored_steps)
    paths = list(every_trajectory(model, 0.7))
    rewards = [float(one.turns[0].decisions @ [1, -2, 0.5]) for one, _ in paths]
    sum(chance * reward for (_, chance), reward in zip(paths, rewards, strict=True)).backward()
    seeds = seeds_of_each_step(policy, paths[0][0]) if scored_steps else [0]
    targets = [
        Target(replace(one, task=replace(one.task, seed=seed)), reward, float(chance.detach()) / len(seeds))
        for (one, chance), reward in zip(paths, rewards, strict=True)
        for seed in seeds
    ]
    found, metrics = gradient(policy, objective(name=name), targets)
    assert_gradient(found, model, sign=-1)
    assert metrics["logprob_gap"] < 1e-5 and metrics["clip_share"] == 0


@pytest.mark.parametrize("kind", masked.ARCHITECTURES)
@pytest.mark.parametrize("order", ["random", "confidence"])
def test_sampler_and_learner_give_the_plain_models_logprobs(tmp_path, kind, order):
    folder = masked.save_model(tmp_path, kind)
    model, policy = masked.plain_model(folder), policy_for(folder, 0.8, steps=4, block=3, order=order)
    episodes = masked.sample(policy, PROMPTS, 6, max_batch=3)
    for one, scored in zip(episodes, episode_logprobs(policy, episodes), strict=True):
        (turn,) = one.turns
        steps = turn.payload["order"]
        assert sorted(steps[:3]) == [0, 0, 1] and sorted(steps[3:]) == [2, 2, 3]
        expected = plain_trajectory(model, turn.payload["context"], turn.decisions, steps, 0.8).detach()
        np.testing.assert_allclose(turn.logprobs, expected, atol=2e-4, rtol=1e-4)
        np.testing.assert_allclose(scored, expected, atol=2e-4, rtol=1e-4)


def test_confidence_order_commits_the_likeliest_position_first(folder):
    model, policy = masked.plain_model(folder), policy_for(folder, steps=5, order="confidence")
    policy.temperature, state, steps = 0.0, [MASK] * 5, [0] * 5
    for step in range(5):
        best, tokens = plain_logprobs(model, PROMPTS[0], state).max(-1)
        at = max((at for at in range(5) if state[at] == MASK), key=best.tolist().__getitem__)
        state[at], steps[at] = int(tokens[at]), step
    (turn,) = masked.sample(policy, PROMPTS[:1], 5)[0].turns
    assert (turn.decisions.tolist(), turn.payload["order"].tolist()) == (state, steps)


@pytest.mark.parametrize("order", ["random", "confidence"])
@pytest.mark.parametrize(("temperature", "passes"), [(0.0, 2), (1.0, 6)])
def test_only_greedy_decoding_skips_the_blocks_after_the_end(folder, order, temperature, passes):
    policy = policy_for(folder, steps=6, block=3, order=order)
    policy.temperature = temperature
    whole = masked.sample(policy, PROMPTS[:1], 9)[0].turns[0].decisions.tolist()
    calls = []
    policy.model.model.get_input_embeddings().register_forward_hook(lambda *_: calls.append(1))
    (turn,) = masked.sample(policy, PROMPTS[:1], 9, stop_ids=frozenset(whole[1:2]))[0].turns
    assert turn.decisions.tolist() == (whole if temperature else whole[:3] + whole[1:2] * 6)
    assert len(calls) == passes


def test_the_one_pass_estimate_has_one_mask_for_old_current_and_reference(folder):
    model, policy = masked.plain_model(folder), policy_for(folder, steps=3, likelihood="one_pass")
    prompts = [[*range(6, 40)]] * 4 + [[*range(n, n + 30)] for n in range(6, 12)]
    episodes = masked.sample(policy, prompts, 6)
    assert (
        0.08
        < np.mean(np.concatenate([one.turns[0].payload["blurred"] for one in episodes[3:]]) == MASK)
        < 0.22
    )
    policy.keep_reference()
    (pack,) = policy.pack(episodes[:4])
    assert pack.size == 34 + 6  # a group is one row
    whole = plain_logprobs(model, episodes[0].turns[0].payload["blurred"], [MASK] * 6).detach().float()
    expected = torch.cat([whole[range(6), one.turns[0].decisions] for one in episodes[:4]])
    scores = policy.score(pack)
    for found in (scores.logprobs, scores.old, policy.score_reference(pack)):
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    group = Group(tuple(replace(one, reward=float(n)) for n, one in enumerate(episodes[:4])))
    _, metrics = sgd_step(policy, objective(kl=0.1), [group])
    assert (metrics["logprob_gap"], metrics["clip_share"]) == (None, 0) and metrics["kl"] < 1e-8


def test_the_supervised_loss_is_the_masked_cross_entropy_over_t(toy):
    model, policy, reply = masked.plain_model(toy), policy_for(toy, denoises=True), np.array([2, 3, 0])
    expected = 0.0
    for hidden in (own for count in (1, 2, 3) for own in combinations(range(3), count)):
        state = [MASK if at in hidden else token for at, token in enumerate(reply)]
        t = (np.arange(10_000) + 0.5) / 10_000
        chance_over_t = np.mean(t ** len(hidden) * (1 - t) ** (3 - len(hidden)) / t)
        expected -= (
            chance_over_t * plain_logprobs(model, PROMPT, state)[hidden, reply[[*hidden]]].sum().item()
        )
    groups = [Group((masked.episode(PROMPT, reply, np.zeros(3), seed),)) for seed in range(4000)]
    _, metrics = sgd_step(policy, objective(name="sft"), groups)
    assert metrics["loss"] == pytest.approx(expected / 3, rel=0.03)


def test_kl_and_entropy_match_the_plain_model_and_packing_changes_nothing(folder):
    model = masked.plain_model(folder)
    episodes = masked.sample(policy_for(folder, steps=3), PROMPTS, 6)
    for turn in (one.turns[0] for one in episodes):
        order, prompt = turn.payload["order"], turn.payload["context"]
        own = plain_trajectory(model, prompt, turn.decisions, order)
        entropy = 0
        for step in range(3):
            whole = plain_logprobs(model, prompt, np.where(order < step, turn.decisions, MASK))[order == step]
            entropy -= (whole.exp() * whole.clamp(min=-1e4)).sum()
        gap = own.detach() + 0.3 - own
        (0.5 * (gap.exp() - gap - 1).sum() - 0.2 * entropy - own.sum()).backward()
    for pack_tokens in (1, 2048):
        policy = policy_for(folder, steps=3, pack_tokens=pack_tokens)
        policy.keep_reference()
        start = policy.score_reference
        policy.score_reference = lambda pack, start=start: start(pack) + 0.3
        found, _ = gradient(
            policy, objective(kl=0.5, entropy=0.2), [Target(one, 1.0, 1.0) for one in episodes]
        )
        for name, parameter in model.named_parameters():
            torch.testing.assert_close(found[name].double(), parameter.grad, atol=1e-3, rtol=1e-3)


@given(st.integers(1, 5), st.integers(1, 9), st.data())
def test_a_schedule_fills_each_block_evenly_and_in_turn(blocks, block, data):
    steps = blocks * data.draw(st.integers(1, block))
    schedule = DiffusionConfig(steps=steps, block=block).schedule(blocks * block)
    order = schedule.draw(np.random.default_rng(0))
    counts = np.bincount(order)
    assert len(counts) == steps and counts.min() >= max(1, counts.max() - 1)
    assert all((order[schedule.block_of(step)] == step).sum() == counts[step] for step in range(steps))
