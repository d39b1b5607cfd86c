"""A prompt that is longer than a micro-batch is computed once, and the gradient is the plain model's."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sapwood.config.recipe import Recipe
from sapwood.models import packing
from sapwood.models.base import episode_logprobs
from sapwood.models.tree import Tree
from support import tiny
from support.batches import (
    episode,
    learner_of,
    long_groups,
    objective,
    plain_scores,
    policy_for,
    sampled_by,
    sgd_step,
    turn,
)


def distinct_tokens(episodes):
    paths = [np.append(one.payload["context"], one.decisions[:-1]) for each in episodes for one in each.turns]
    return len(Tree.grow(paths).tokens)


@pytest.mark.parametrize("architecture", ["llama", "gemma", "gpt2"])
@pytest.mark.parametrize("recompute", [False, True])
def test_the_gradient_is_the_plain_models_and_no_prompt_is_computed_twice(models, architecture, recompute):
    plain, policy = tiny.plain_model(models(architecture)), policy_for(models(architecture), pack_tokens=100)
    if recompute:
        policy.recompute_activations()
    groups = sampled_by(plain, long_groups())
    episodes = [one for group in groups for one in group.episodes]
    micro_batches = policy.pack(episodes)
    assert len({one.prefix for one in micro_batches} - {None}) == 2 and len(micro_batches) > 6
    assert max(len(one.inputs.tokens) for one in micro_batches) <= 100
    for logprobs, one in zip(episode_logprobs(policy, episodes), episodes, strict=True):
        assert logprobs == pytest.approx(plain_scores(plain, one).tolist(), abs=1e-4)

    algorithm = objective(name="gspo")
    gradient, metrics = sgd_step(policy, algorithm, groups)
    assert metrics["tokens_trained"] <= distinct_tokens(episodes) + 2 * len(micro_batches)
    targets = algorithm.plan(groups).targets
    sum(-one.advantage * one.weight * plain_scores(plain, one.episode).sum() for one in targets).backward()
    for name, weight in plain.named_parameters():
        assert (gradient[f"model.{name}"] - weight.grad).abs().max() < 1e-5, name


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"algorithm": {"name": "ppo", "kl": 0.1}}, 1e-3),
        ({"algorithm": {"name": "ppo"}, "critic": {"model": "own"}}, 1e-3),
        ({"algorithm": {"kl": 0.1, "epochs": 2}, "lora": {"rank": 2, "targets": ["q_proj", "v_proj"]}}, 1e-3),
        ({"algorithm": {"name": "dpo"}}, 1e-3),
        ({"precision": "bfloat16"}, 0.05),
    ],
)
def test_every_kind_of_update_is_that_of_one_large_micro_batch(models, settings, tolerance):
    if "critic" in settings:
        settings = settings | {"critic": {"model": models()}}
    groups, results = sampled_by(tiny.plain_model(models()), long_groups()), []
    for pack_tokens in (100, 9999):
        update = {"update": {"pack_tokens": pack_tokens}, "optimizer": {"lr": 1e-3}}
        learner, algorithm = learner_of(Recipe(model=models(), device="cpu", **update, **settings))
        results.append(learner.update(algorithm, algorithm.plan(groups).targets, 1.0))
    for name in ("grad_norm", "critic_grad_norm", "value_loss", "kl"):
        if results[1].get(name) is not None:
            assert results[0][name] == pytest.approx(results[1][name], rel=tolerance, abs=1e-7), name
    assert results[0]["grad_norm"] > 0


def test_scoring_outside_the_prefixs_block_is_refused(models):
    policy = policy_for(models(), pack_tokens=100)
    with pytest.raises(AssertionError, match="gradient would be lost"):
        policy.score(policy.pack(long_groups()[0].episodes)[0])


@pytest.mark.parametrize(
    ("system", "own", "reply", "tasks", "prefixes"),
    [
        (0, 3000, 32, 2, 0),
        (0, 3000, 900, 2, 2),
        (3000, 20, 30, 9, 1),
        (20, 2100, 500, 3, 3),
        (20, 50, 100, 9, 0),
    ],
)
def test_the_prefix_that_saves_most_is_chosen(models, system, own, reply, tasks, prefixes):
    episodes = [
        episode(turn([1] * system + [2 + task] * own, [20 + number] * reply))
        for task in range(tasks)
        for number in range(8)
    ]
    micro_batches = policy_for(models()).pack(episodes)
    assert len({one.prefix for one in micro_batches} - {None}) == prefixes
    assert sum(one.size for one in micro_batches) < 1.04 * distinct_tokens(episodes)


PROMPT_AND_REPLY = st.tuples(st.lists(st.integers(0, 1), max_size=20), st.integers(1, 9))


@given(st.lists(PROMPT_AND_REPLY, min_size=1, max_size=14), st.integers(4, 40), st.booleans())
def test_each_episode_is_packed_once_after_a_prefix_of_its_own_prompt(pairs, budget, can_carry):
    prompts = [np.array(prompt, int) for prompt, _ in pairs]
    paths = [[np.array(prompt + [2 + index] * reply)] for index, (prompt, reply) in enumerate(pairs)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "_PASS_COST", 8)
        packings = packing.pack_episodes(paths, prompts, budget, 1, can_carry)
    assert sorted(index for _, batches in packings for batch in batches for index in batch) == [
        *range(len(pairs))
    ]
    for length, batches in packings:
        starts = {tuple(prompts[index][:length]) for batch in batches for index in batch}
        assert [len(start) for start in starts] == [length] and (can_carry or not length)
