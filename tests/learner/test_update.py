import copy
import json
from dataclasses import replace

import pytest
import torch

from sapwood.episode import Group
from sapwood.errors import BadInput, RunFailed
from sapwood.learner.local import NO_SIGNAL, NOT_FINITE, LocalLearner
from sapwood.learner.optim.config import OptimizerConfig
from sapwood.models.config import LoraConfig
from support import tiny
from support.batches import (
    episode,
    objective,
    plain_scores,
    policy_for,
    random_groups,
    sampled_by,
    sgd_step,
    turn,
)


@pytest.fixture
def groups(models):
    return sampled_by(tiny.plain_model(models()), random_groups())


def learner_for(folder, name="adamw", lr=1e-2, **options):
    policy = policy_for(folder, **options)
    return LocalLearner(policy, OptimizerConfig(name=name, lr=lr).build(policy.model), 1.0)


def update(learner, groups, **options):
    goal = objective(**options)
    return learner.update(goal, goal.plan(groups).targets, 1.0)


def everything(learner):
    return copy.deepcopy((learner.weights(), learner.optimizer.state_dict()["state"]))


def test_the_gradient_is_reinforce_on_the_plain_model(models, groups):
    plain = tiny.plain_model(models())
    for group in groups:
        rewards = torch.tensor([one.reward for one in group.episodes])
        for one, advantage in zip(group.episodes, (rewards - rewards.mean()) / rewards.std(), strict=True):
            (-advantage * plain_scores(plain, one).mean() / 15).backward()
    gradient, metrics = sgd_step(policy_for(models()), objective(), groups)
    torch.testing.assert_close(
        gradient, {f"model.{n}": p.grad for n, p in plain.named_parameters()}, atol=1e-5, rtol=0
    )
    assert metrics["update_passes"] == 1 and metrics["logprob_gap"] < 1e-5


@pytest.mark.parametrize("name", ["grpo", "dapo", "dr_grpo", "gspo", "cispo", "maxrl"])
def test_the_gradient_does_not_depend_on_how_the_batch_is_cut_or_padded(models, groups, name):
    def gradient(groups, recompute=False, **options):
        policy = policy_for(models(), **options)
        policy.keep_reference()
        if recompute:
            policy.recompute_activations()
        return sgd_step(policy, objective(name=name, kl=0.1, entropy=0.01), groups)[0]

    unscored = episode(turn([3], [4] * 100, [float("nan")] * 100), reward=None)
    twins = [Group(tuple(replace(one) for one in group.episodes)) for group in groups]
    whole = gradient(groups)
    for other in (
        gradient(groups, pack_tokens=1),
        gradient(groups, pack_tokens=40, recompute=True),
        gradient(groups + twins),
        gradient([Group((*groups[0].episodes, unscored)), *groups[1:]]),
    ):
        torch.testing.assert_close(other, whole, atol=1e-5, rtol=0)


def test_activation_checkpointing_keeps_less(models, groups):
    def kept(recompute):
        policy, sizes = policy_for(models()), []
        if recompute:
            policy.recompute_activations()
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            policy.score(policy.pack(groups[0].episodes)[0])
        return sum(sizes)

    assert kept(True) < kept(False) / 2


def test_a_flat_group_costs_nothing(models, groups):
    flat = Group(tuple(replace(one, reward=1.0) for one in groups[1].episodes))
    tokens = [
        update(learner_for(models()), batch)["tokens_trained"] for batch in ([groups[0]], [groups[0], flat])
    ]
    assert tokens[0] == tokens[1] > 0


@pytest.mark.parametrize("name", ["adamw", "muon"])
@pytest.mark.parametrize("reward", [1.0, None])
def test_a_step_without_signal_moves_nothing(models, groups, name, reward):
    learner = learner_for(models(), name)
    update(learner, groups)
    before = everything(learner)
    metrics = update(learner, [Group(tuple(replace(one, reward=reward) for one in groups[0].episodes))])
    torch.testing.assert_close(everything(learner), before, atol=0, rtol=0)
    assert (metrics["skipped"], metrics["logprob_gap"], metrics["optimizer_steps"]) == (NO_SIGNAL, None, 0)
    json.dumps(metrics, allow_nan=False)


def test_a_nan_gradient_touches_nothing(models, groups):
    learner = learner_for(models())
    update(learner, groups)
    before = everything(learner)
    next(learner.policy.model.parameters()).register_hook(lambda gradient: gradient * torch.nan)
    assert update(learner, groups)["skipped"] == NOT_FINITE
    torch.testing.assert_close(everything(learner), before, atol=0, rtol=0)


def test_the_gradient_is_clipped(models, groups):
    policy = policy_for(models())
    before = torch.nn.utils.parameters_to_vector(policy.model.parameters())
    metrics = update(LocalLearner(policy, torch.optim.SGD(policy.model.parameters(), lr=1), 0.01), groups)
    assert metrics["grad_norm"] > 0.1
    assert (
        torch.nn.utils.parameters_to_vector(policy.model.parameters()) - before
    ).norm().item() == pytest.approx(0.01, rel=1e-3)


def test_a_sampler_that_disagrees_stops_the_run_before_any_step(models):
    learner = learner_for(models())
    before = everything(learner)
    with pytest.raises(RunFailed, match="disagree"):
        update(learner, sampled_by(tiny.plain_model(models(seed=1)), random_groups()))
    torch.testing.assert_close(everything(learner), before, atol=0, rtol=0)


def test_later_epochs_are_clipped_against_the_sampler(models, groups):
    metrics = update(learner_for(models()), groups, epochs=3)
    assert metrics["optimizer_steps"] == 3 and metrics["clip_share"] > 0.1 and metrics["logprob_gap"] < 1e-5


@pytest.mark.parametrize("lora", [None, LoraConfig()])
def test_kl_is_to_the_starting_policy_and_dropout_is_off(models, lora):
    folder = models("gpt2")
    plain, learner = tiny.plain_model(folder), learner_for(folder, lora=lora)
    learner.policy.keep_reference()
    groups = sampled_by(plain, random_groups())
    assert update(learner, groups, kl=0.1)["kl"] == 0
    assert update(learner, groups, kl=0.1)["kl"] > 1e-4
    one = groups[0].episodes[0]
    torch.testing.assert_close(
        learner.policy.score_reference(learner.policy.pack([one])[0]), plain_scores(plain, one)
    )


def test_tiny_steps_add_up_in_the_masters_across_a_resume(models, tmp_path):
    for half in range(2):
        learner = learner_for(models(dtype=torch.bfloat16), lr=1e-6, precision="bfloat16")
        if half:
            learner.load(tmp_path)
        weight = learner.policy.model.model.model.norm.weight
        for _ in range(500):
            weight.grad = torch.ones_like(weight)
            learner.optimizer.step()
        learner.save(tmp_path)
    assert weight[0].item() == pytest.approx(0.999, abs=5e-5)


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_state_survives_a_save_and_missing_optimizer_state_is_an_error(models, groups, tmp_path, name):
    learner, other = learner_for(models(), name), learner_for(models(), name)
    update(learner, groups)
    learner.save(tmp_path)
    other.load(tmp_path)
    torch.testing.assert_close(everything(other), everything(learner), atol=0, rtol=0)
    next(tmp_path.glob("optimizer*")).unlink()
    with pytest.raises(BadInput, match="no optimizer file"):
        other.load(tmp_path)
