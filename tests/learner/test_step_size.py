"""`update_kl` says how far an update moved the policy, and `optimizer.update_kl` holds that to a target."""

import pytest
import torch
from safetensors.torch import load_file

import sapwood
from sapwood.episode import Episode, Task
from sapwood.learner.local import LocalLearner
from sapwood.learner.optim.config import OptimizerConfig
from sapwood.learner.step_size import Distance, StepSize
from support import runs, tiny
from support.batches import objective, plain_scores, policy_for, random_groups, sampled_by


def updated(folder, groups, size, name="adamw", lr=1e-3, **options):
    policy = policy_for(folder)
    learner = LocalLearner(policy, OptimizerConfig(name=name, lr=lr).build(policy.model), 1.0)
    learner.step_size = size
    goal = objective(**options)
    return policy.model.model.state_dict(), learner.update(goal, goal.plan(groups).targets, 1.0)


@pytest.mark.parametrize("options", [{}, {"epochs": 2}])
def test_the_metric_is_what_the_plain_model_gives(models, options):
    plain = tiny.plain_model(models())
    groups = sampled_by(plain, random_groups())
    weights, metrics = updated(models(), groups, StepSize(), **options)
    moved = tiny.plain_model(models())
    moved.load_state_dict(weights)
    plain, moved = plain.double(), moved.double()
    changes = [plain_scores(moved, one) - plain_scores(plain, one) for g in groups for one in g.episodes]
    assert metrics["update_kl"] == pytest.approx(torch.cat(changes).square().sum().item() / 2 / 15, rel=1e-3)


@pytest.mark.parametrize("name", ["adamw", "muon"])
@pytest.mark.parametrize("lr", [1e-5, 3e-2])
def test_a_corrected_update_is_the_one_that_its_logged_rate_gives(models, name, lr):
    groups = sampled_by(tiny.plain_model(models()), random_groups())
    weights, metrics = updated(
        models(), groups, StepSize(0.8), name, lr
    )  # With one task of eight, it aims at 0.1.
    assert 0.05 <= metrics["update_kl"] <= 0.2 and not lr / 3 < metrics["lr"] < lr * 3
    torch.testing.assert_close(
        weights, updated(models(), groups, None, name, metrics["lr"])[0], atol=5e-5, rtol=0
    )


class Quadratic:
    """A learner whose update has a KL of `sensitivity` times the square of its scale, plus rounding."""

    def __init__(self, scale, sensitivity, rounding=0.0):
        self.scale, self.sensitivity, self.rounding = scale, sensitivity, rounding

    def distance(self):
        return Distance(self.sensitivity * self.scale**2 + self.rounding, self.rounding)

    def rescale_update(self, factor):
        self.scale *= factor


def test_rounding_a_schedule_and_a_policy_that_is_sure_do_not_mislead_it():
    size = StepSize(0.1)

    def step(sensitivity, schedule=1.0, tasks=8, rounding=0.0):
        """Returns the logged KL, and the scale of the step that was made."""
        episodes = [Episode(Task(f"row {number}", ""), ()) for number in range(tasks)]
        learner = Quadratic(schedule * size.factor(episodes, schedule), sensitivity, rounding)
        return size.settle(learner, episodes, schedule)[0], learner.scale

    assert step(1.6, schedule=0.01, rounding=5.0) == pytest.approx((1e-5, 0.0025))
    assert step(1.6) == pytest.approx((0.1, 0.25))
    assert step(1.6, tasks=2) == pytest.approx((0.025, 0.125))
    assert step(160.0) == pytest.approx((0.1, 0.025))
    assert [step(0.0)[1] for _ in range(50)][-1] == pytest.approx(0.5)  # Twice the first update's scale.


def test_a_run_keeps_to_the_target_and_resumes_exactly(settings_for, tmp_path):
    def settings(out):
        return settings_for(out=tmp_path / out, steps=6, optimizer={"lr": 0.05, "update_kl": 0.2})

    sapwood.train(**settings("whole"))
    steps = runs.lines(tmp_path / "whole")
    assert all(0.01 < step["update_kl"] <= 0.1 and step["lr"] < 0.01 for step in steps)
    runs.interrupt_after(3, settings("resumed"))
    sapwood.train(**settings("resumed"))
    runs.assert_same_run(tmp_path / "whole", tmp_path / "resumed")


def test_measuring_changes_no_weight_and_a_large_step_is_warned_of(settings_for, tmp_path):
    for out, measures in (("on", True), ("off", False)):
        sapwood.train(
            **settings_for(out=tmp_path / out, optimizer={"lr": 0.1}, update={"measure_kl": measures})
        )
    torch.testing.assert_close(
        runs.exported(tmp_path / "on"), runs.exported(tmp_path / "off"), atol=0, rtol=0
    )
    assert runs.lines(tmp_path / "off")[0]["update_kl"] is None
    assert "update_too_large" in [line["kind"] for line in runs.lines(tmp_path / "on", "warnings.jsonl")]


def test_the_critic_keeps_its_own_rate(settings_for, tmp_path):
    critics = []
    for out, optimizer in (("plain", {}), ("held", {"update_kl": 1e-4})):
        algorithm = {"name": "ppo", "epochs": 1}
        sapwood.train(**settings_for(out=tmp_path / out, steps=1, algorithm=algorithm, optimizer=optimizer))
        (file,) = (tmp_path / out).glob("checkpoints/*/weights-*")
        critics.append(load_file(file)["critic.weight"])
    assert critics[0].any() and torch.equal(*critics)
