"""The distillation loss against two plain models in float64."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from sapwood.episode import Group
from sapwood.learner.local import LocalLearner
from sapwood.models import logprobs
from sapwood.models.files import ModelFiles
from sapwood.models.teacher import TeacherModel
from support import tiny
from support.batches import long_groups, objective, policy_for, random_groups, sampled_by


def distribution(model, context, sampled, temperature=1.0):
    ids = torch.tensor([[*map(int, context), *map(int, sampled)]])
    return torch.log_softmax(model(ids).logits[0, len(context) - 1 : -1] / temperature, -1)


def reference(
    student, teacher, groups, reward_weight=0.0, temperature=1.0, seen=lambda turn: turn.payload["context"]
):
    """Returns the mean KL divergence over all tokens, and the gradient of the whole loss."""
    tokens = sum(one.length for group in groups for one in group.episodes)
    total = 0.0
    for group in groups:
        rewards = torch.tensor([one.reward for one in group.episodes], dtype=torch.float64)
        for one, advantage in zip(group.episodes, (rewards - rewards.mean()) / rewards.std(), strict=True):
            for turn in one.turns:
                ours = distribution(student, turn.payload["context"], turn.decisions, temperature)
                theirs = distribution(teacher, seen(turn), turn.decisions, temperature).detach()
                kl = (ours.exp() * (ours - theirs)).sum()
                chosen = ours.gather(1, torch.tensor(turn.decisions).long()[:, None]).sum()
                ((kl - (reward_weight and reward_weight * advantage) * chosen) / tokens).backward()
                total += kl.item() / tokens
    return total, {f"model.{name}": weight.grad.float() for name, weight in student.named_parameters()}


def distil(student, teacher, groups, temperature=1.0, pack_tokens=2048, **options):
    """Returns the gradient, read off a step of plain gradient descent, and the step's metrics."""
    policy = policy_for(student, temperature=temperature, pack_tokens=pack_tokens)
    before = {name: weight.detach().clone() for name, weight in policy.model.named_parameters()}
    learner = LocalLearner(policy, torch.optim.SGD(policy.model.parameters(), lr=1.0), max_grad_norm=0)
    learner.teacher = TeacherModel(
        ModelFiles.read(teacher), policy.device, temperature=temperature, pack_tokens=pack_tokens
    )
    goal = objective(name="distill", teacher=teacher, **options)
    metrics = learner.update(goal, goal.plan(groups).targets, 1.0)
    return {name: before[name] - weight.detach() for name, weight in policy.model.named_parameters()}, metrics


@pytest.mark.parametrize(
    ("teacher_kind", "reward_weight", "temperature", "pack_tokens"),
    [("llama", 0, 1.0, 2048), ("gemma", 0.5, 1.0, 40), ("alibi", 0, 0.7, 2048), ("hybrid", 2, 1.0, 2048)],
)
def test_loss_and_gradient_are_those_of_float64(
    models, monkeypatch, teacher_kind, reward_weight, temperature, pack_tokens
):
    monkeypatch.setattr(logprobs, "CHUNK_LOGITS", 2000)  # Several chunks, of which some are computed again.
    monkeypatch.setattr(logprobs, "KEPT_LOGITS", 4000)
    student, teacher = models(), models(teacher_kind, seed=1)
    groups = random_groups()
    if temperature == 1:
        groups = sampled_by(tiny.plain_model(student), groups)
    else:
        monkeypatch.setattr(LocalLearner, "_check_agreement", lambda *_: None)
    plain_teacher = tiny.plain_model(teacher)
    if teacher_kind != "hybrid":  # Its recurrent layer always computes in float32.
        plain_teacher.double()
    kl, expected = reference(
        tiny.plain_model(student).double(), plain_teacher, groups, reward_weight, temperature
    )
    gradient, metrics = distil(
        student, teacher, groups, temperature, pack_tokens, reward_weight=reward_weight
    )
    assert kl > 0.1 and metrics["teacher_kl"] == pytest.approx(kl, rel=1e-4)
    torch.testing.assert_close(gradient, expected, atol=1e-5, rtol=0)


def test_groups_with_equal_rewards_are_kept_and_long_prompts_are_shared(models):
    student, teacher = models(), models(seed=1)
    groups = sampled_by(tiny.plain_model(student), long_groups())
    _, expected = reference(tiny.plain_model(student).double(), tiny.plain_model(teacher).double(), groups)
    flat = [Group(tuple(replace(one, reward=1.0) for one in group.episodes)) for group in groups]
    gradient, metrics = distil(student, teacher, flat, pack_tokens=128)
    torch.testing.assert_close(gradient, expected, atol=1e-5, rtol=0)
    assert metrics["teacher_passes"] == metrics["update_passes"] > 3
    assert metrics["tokens_trained"] < 1000  # Each episode on its own would make over 3,000.


def test_the_teacher_reads_its_own_opening_even_where_students_share_a_prompt(models):
    def hinted(one, hint):
        opening = {"teacher_opening": np.array([hint, 30, 31, 32]), "student_opening_length": np.array(2)}
        return replace(one, turns=tuple(replace(t, payload={**t.payload, **opening}) for t in one.turns))

    def seen(turn):
        return [*turn.payload["teacher_opening"], *turn.payload["context"][2:]]

    plain = tiny.plain_model(models())
    groups = [
        Group(tuple(hinted(one, 50 + number % 2) for number, one in enumerate(group.episodes)))
        for group in sampled_by(plain, random_groups())
    ]
    kl, expected = reference(plain.double(), tiny.plain_model(models()).double(), groups, seen=seen)
    gradient, metrics = distil(models(), models(), groups, reward_weight=0)
    assert kl > 0.01 and metrics["teacher_kl"] == pytest.approx(kl, rel=1e-3)
    torch.testing.assert_close(gradient, expected, atol=1e-5, rtol=0)
