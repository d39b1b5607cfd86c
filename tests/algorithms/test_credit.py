"""Credit for each turn, and the tokens of a teacher."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sapwood.algorithms.advantages import group_advantages, turn_advantages
from sapwood.episode import Group, Turn
from sapwood.models.base import Scores
from support.batches import episode, objective, turn


def gradient(goal, group, logprobs):
    scores = torch.tensor(logprobs, requires_grad=True)
    goal.compute_loss(goal.plan([group]).targets, Scores(scores))[0].backward()
    return scores.grad.tolist()


def test_a_turn_is_not_blamed_for_an_earlier_one():
    first, second = turn([1], [2], [-1.0]), turn([1, 2], [3], [-1.0])
    group = Group(
        (episode(replace(first, reward=-0.1), second, reward=1.0), episode(first, second, reward=1.1))
    )
    found = gradient(objective(credit="turns", advantage="centred"), group, [-1.0] * 4)
    assert found == pytest.approx([0.05 / 4, 0, -0.05 / 4, 0])


def test_a_shared_turn_gets_the_advantage_of_the_branch_too():
    original = episode(turn([1], [2], [-1.0]), turn([1, 2], [3], [-1.0]), reward=0.0)
    branch = replace(episode(Turn([], {}), turn([1, 2], [4], [-1.0]), reward=1.0), branch_of=0)
    found = gradient(objective(name="dapo", advantage="centred"), Group((original, branch)), [-1.0] * 3)
    assert found == pytest.approx([0, 0.5 / 3, -0.5 / 3])


@given(st.lists(st.tuples(st.sampled_from([None, 0.1, 0.3, 1.0]), st.integers(0, 4)), min_size=1, max_size=6))
def test_a_reward_for_the_last_turn_alone_is_credited_as_the_episodes(attempts):
    rewards = [reward for reward, _ in attempts]
    paid = [[0.0] * turns + [reward or 0.0] for reward, turns in attempts]
    expected = [[value] * len(own) for value, own in zip(group_advantages(rewards, "std"), paid, strict=True)]
    assert turn_advantages(rewards, paid, "std") == expected


@pytest.mark.parametrize("name", ["grpo", "gspo", "cispo"])
@pytest.mark.parametrize(("imitation", "reward", "pull"), [(0, 1, 0), (2, 1, -2), (2, -1, 0)])
def test_a_teachers_tokens_get_imitation_or_nothing_and_never_a_ratio(name, imitation, reward, pull):
    taught = replace(turn([1], [4], [0.0]), given=True)
    branch = episode(taught, turn([1, 4], [3], [-1.0]), reward=reward)
    group = Group((episode(turn([1], [2, 3], [-1.0, -1.0])), branch))
    goal = objective(name=name, imitation=imitation, advantage="centred")
    for likelihood in (-0.1, -30.0):
        found = gradient(goal, group, [-1.0, -1.0, likelihood, -1.0])
        assert found == pytest.approx([reward / 8, reward / 8, pull / 4, -reward / 8])
