"""Several optimizer steps on parts of one batch, against a plain loop in float64."""

from dataclasses import replace

import pytest
import torch

import sapwood
from sapwood.episode import Group, Task
from sapwood.learner.local import LocalLearner
from support import runs, tiny
from support.batches import objective, plain_scores, policy_for, random_groups, sampled_by

LR = 0.05


@pytest.fixture
def groups(models):
    groups = sampled_by(tiny.plain_model(models()), random_groups(prompts=4))
    return [
        Group(tuple(replace(one, task=Task(f"row {number}", "")) for one in group.episodes))
        for number, group in enumerate(groups)
    ]


def plain_loop(model, groups, name, epochs):
    """Takes tasks 0 and 2, and then 1 and 3. Returns the change in the weights, and the clipped episodes."""
    start = {key: weight.detach().clone() for key, weight in model.named_parameters()}
    old = {one: plain_scores(model, one).detach() for group in groups for one in group.episodes}
    optimizer, clipped = torch.optim.SGD(model.parameters(), lr=LR), 0
    low, high = (3e-4, 4e-4) if name == "gspo" else (0.2, 0.2)
    for part in [groups[::2], groups[1::2]] * epochs:
        optimizer.zero_grad()
        for group in part:
            rewards = torch.tensor([one.reward for one in group.episodes], dtype=torch.float64)
            for one, advantage in zip(
                group.episodes, (rewards - rewards.mean()) / rewards.std(), strict=True
            ):
                log_ratio = plain_scores(model, one) - old[one]
                ratio = (log_ratio.mean() if name == "gspo" else log_ratio).exp()
                gain = torch.minimum(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)
                clipped += bool((gain != ratio * advantage).any())
                (-gain.mean() / 10).backward()
        optimizer.step()
    return {
        f"model.{key}": (weight - start[key]).float() for key, weight in model.named_parameters()
    }, clipped


def update(models, groups, **options):
    policy = policy_for(models(), pack_tokens=48)
    start = {name: weight.detach().clone() for name, weight in policy.model.named_parameters()}
    learner = LocalLearner(policy, torch.optim.SGD(policy.model.parameters(), lr=LR), max_grad_norm=0)
    goal = objective(**options)
    metrics = learner.update(goal, goal.plan(groups).targets, 1.0)
    return {name: weight.detach() - start[name] for name, weight in policy.model.named_parameters()}, metrics


@pytest.mark.parametrize(("name", "epochs"), [("grpo", 3), ("gspo", 1), ("gspo", 2)])
def test_the_update_is_that_of_a_plain_loop(models, groups, name, epochs):
    expected, clipped = plain_loop(tiny.plain_model(models()).double(), groups, name, epochs)
    change, metrics = update(models, groups, name=name, minibatches=2, epochs=epochs)
    torch.testing.assert_close(change, expected, atol=2e-6, rtol=0)
    assert clipped and metrics["clip_share"] > 0
    assert metrics["optimizer_steps"] == 2 * epochs and metrics["logprob_gap"] < 1e-5


def test_gspo_does_not_clip_a_samplers_rounding(models, groups):
    def rounded(one):
        return replace(one, turns=tuple(replace(turn, logprobs=turn.logprobs - 0.005) for turn in one.turns))

    exact, _ = update(models, groups, name="gspo")
    change, metrics = update(
        models, [Group(tuple(map(rounded, one.episodes))) for one in groups], name="gspo"
    )
    assert metrics["clip_share"] == 0
    torch.testing.assert_close(
        change, {name: 1.005 * value for name, value in exact.items()}, atol=1e-6, rtol=0
    )


def test_target_kl_skips_the_remaining_minibatches_and_few_tasks_make_fewer(models, groups):
    assert update(models, groups, minibatches=4, target_kl=1e-9)[1]["optimizer_steps"] == 1
    assert update(models, groups[:3], minibatches=4)[1]["optimizer_steps"] == 3


def test_ppo_takes_minibatches_and_callbacks_hear_of_each(settings_for):
    heard = []

    class Listener:
        def on_policy_update(self, event):
            heard.append((event.step, event.epoch))

    algorithm = {"name": "ppo", "minibatches": 2}
    run = sapwood.train(**settings_for(steps=1, algorithm=algorithm, callbacks=[Listener()]))
    assert heard == [(1, 0), (1, 0), (1, 1), (1, 1)]
    assert runs.lines(run.path)[0]["optimizer_steps"] == 4 == run.summary["spent"]["optimizer_steps"]
    with pytest.raises(sapwood.BadInput, match=r"the most is rollout\.prompts = 2"):
        sapwood.train(**settings_for(algorithm={"minibatches": 3}))
