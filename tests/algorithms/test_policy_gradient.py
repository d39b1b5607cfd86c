import math

import numpy as np
import pytest
import torch

from sapwood.algorithms import losses
from sapwood.episode import Group
from sapwood.models.base import Scores
from support.batches import episode, objective, turn


def of_length(length, reward, logprob=0.0):
    return episode(turn([1], [5] * length, [logprob] * length), reward=reward)


def loss_and_gradient(goal, groups, logprobs, **extra):
    logprobs = torch.tensor(logprobs, dtype=torch.float64, requires_grad=True)
    loss, sums = goal.compute_loss(goal.plan(groups).targets, Scores(logprobs, **extra))
    loss.backward()
    return loss.item(), logprobs.grad.tolist(), sums


def test_groups_are_compared_within_themselves():
    groups = [Group(tuple(of_length(1, r) for r in rewards)) for rewards in ([5, 5, 5], [0, 1], [2])]
    plan = objective(advantage="centred").plan(groups)
    assert list(plan.advantages.values()) == [0, 0, 0, -0.5, 0.5, 0]
    assert [target.weight for target in plan.targets] == [1 / 6, 1 / 6]  # flat groups stay in the denominator


def test_an_episode_of_three_segments_counts_once():
    three = episode(turn([1], [2]), turn([3], [4]), turn([5], [6]), reward=1.0)
    plan = objective(advantage="centred").plan([Group((three, of_length(1, 0.0)))])
    assert list(plan.advantages.values()) == [0.5, -0.5]


@pytest.mark.parametrize(
    ("name", "expected"), [("dapo", 0.1), ("cispo", 0.1), ("grpo", 0.5), ("gspo", 0.5), ("dr_grpo", 1 / 40)]
)
def test_each_preset_has_its_denominator(name, expected):
    group = Group((of_length(1, -1.0), of_length(9, 0.0), of_length(100, None)))
    loss, _, _ = loss_and_gradient(objective(name=name, advantage="raw"), [group], [0.0])
    assert loss == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "advantage", "ratio", "loss", "gradient"),
    [
        ("grpo", 1, 1.1, -1.1, -1.1),
        ("grpo", 1, 1.25, -1.2, 0),
        ("dapo", 1, 1.25, -1.25, -1.25),
        ("dapo", 1, 1.3, -1.28, 0),
        ("grpo", 1, 0.5, -0.5, -0.5),
        ("grpo", -1, 0.5, 0.8, 0),
        ("grpo", -1, 2.0, 2.0, 2.0),
        ("grpo", -1, 4.0, 3.0, 0),
        ("cispo", 1, 4.0, -3.0, -3.0),
        ("cispo", -1, 0.5, 0.5, 0.5),
    ],
)
def test_clipping_by_hand(name, advantage, ratio, loss, gradient):
    group = Group((of_length(1, advantage), of_length(1, 0.0)))
    value, grads, _ = loss_and_gradient(objective(name=name, advantage="raw"), [group], [math.log(ratio)])
    assert (2 * value, 2 * grads[0]) == pytest.approx((loss, gradient))


def test_gspo_clips_the_whole_sequence():
    group = Group((of_length(2, 1.0), of_length(1, 0.0)))
    published = objective(name="gspo", advantage="raw")
    assert loss_and_gradient(published, [group], [0.001, 0.0])[:2] == (pytest.approx(-1.0004 / 2), [0, 0])
    goal = objective(name="gspo", advantage="raw", clip_low=0.2, clip_high=0.2)
    loss, gradient, _ = loss_and_gradient(goal, [group], [math.log(2), math.log(0.605)])
    assert loss == pytest.approx(-1.1 / 2)
    assert gradient == pytest.approx([-1.1 / 4] * 2)
    assert loss_and_gradient(goal, [group], [math.log(2), 0.0])[1] == [0, 0]


@pytest.mark.parametrize("name", ["grpo", "dapo", "dr_grpo", "gspo", "cispo"])
@pytest.mark.parametrize("jump", [20.0, 100.0, 1000.0])
def test_a_stray_token_is_bounded_and_counted(name, jump):
    group = Group((of_length(1, -1.0, -jump), of_length(1, 0.0)))
    loss, gradient, sums = loss_and_gradient(objective(name=name, advantage="raw"), [group], [0.0])
    assert 0 < loss <= 1.5 and abs(gradient[0]) <= 1.5
    assert sums["capped_share"] == 1


def test_kl_and_entropy_terms_by_hand():
    goal = objective(kl=0.1, entropy=0.01, advantage="centred")
    tied, mixed = (Group((of_length(1, 1.0, -1.0), of_length(1, other, -1.0))) for other in (1.0, 0.0))
    extra = {"reference": torch.tensor([-0.5, -1, -1, -1]), "entropy": torch.tensor([2.0, 4.0, 3.0, 3.0])}
    loss, gradient, _ = loss_and_gradient(goal, [tied, mixed], [-1.0] * 4, **extra)
    assert loss == pytest.approx(0.1 * (math.exp(0.5) - 1.5) / 4 - 0.01 * 3)
    assert gradient == pytest.approx([0.1 * (1 - math.exp(0.5)) / 4, 0, -0.5 / 4, 0.5 / 4])
    assert goal.plan([tied]).targets == []


def test_kl_matches_float64_and_has_a_bounded_gradient():
    gaps = np.array([-30, -1, -1e-3, 0, 1e-3, 1, 4.9])
    assert losses.kl_estimate(torch.zeros(7), torch.tensor(gaps).float()).tolist() == pytest.approx(
        np.exp(gaps) - gaps - 1, rel=1e-3
    )
    logprobs = torch.tensor([-20.0, -100.0], requires_grad=True)
    losses.kl_estimate(logprobs, torch.zeros(2)).sum().backward()
    assert logprobs.grad.tolist() == pytest.approx([1 - math.exp(5)] * 2)
