"""Rewards that differ only by rounding teach nothing, and those that really differ still do."""

import numpy as np
import pytest

from sapwood.algorithms.advantages import ESTIMATORS, group_advantages
from sapwood.episode import Episode, Group, Task, Turn
from support.batches import objective

TIED = [(0.1 + 0.2, 0.3), (0.1 + 0.2 - 0.3, 0.0), (float(np.float32(0.3)), 0.3), (sum([0.1] * 10), 1.0)]
APART = [(1.0, 1.000001), (1e-9, 2e-9), (1e9, 1e9 + 1)]


def group(*rewards):
    turn = Turn([], {"content": "a"}, np.ones(1), np.zeros(1))
    return Group(tuple(Episode(Task("row", "Q"), (turn,), reward=reward) for reward in rewards))


@pytest.mark.parametrize("pair", [*TIED, *APART])
def test_only_a_real_difference_is_a_signal(pair):
    is_real = pair in APART
    assert [any(group_advantages(pair, name)) for name in ESTIMATORS] == [is_real] * len(ESTIMATORS)
    assert group(*pair).has_signal == is_real
    assert objective(name="dpo").plan([group(*pair)]).metrics["pairs"] == is_real
    assert objective(name="sft", min_reward=max(pair)).plan([group(*pair)]).metrics["kept"] == (
        0.5 if is_real else 1
    )


def test_a_tie_shares_its_rank_beside_a_real_difference():
    assert group_advantages([0.1 + 0.2, 0.3, 1.0], "rank") == [-0.5, -0.5, 1.0]
