import random
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sapwood.algorithms.advantages import ESTIMATORS, group_advantages


def by_definition(rewards, estimator):
    mean, count = statistics.fmean(rewards), len(rewards)
    ranks = [statistics.fmean(i for i, other in enumerate(sorted(rewards)) if other == r) for r in rewards]
    return {
        "std": [(r - mean) / (statistics.stdev(rewards) + 1e-6) for r in rewards],
        "centred": [r - mean for r in rewards],
        "leave_one_out": [r - (sum(rewards) - r) / (count - 1) for r in rewards],
        "raw": rewards,
        "max_abs": [(r - mean) / max(abs(other - mean) for other in rewards) for r in rewards],
        "mean": [(r - mean) / (mean - min(rewards)) for r in rewards],
        "rank": [2 * rank / (count - 1) - 1 for rank in ranks],
    }[estimator]


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_equal_rewards_give_exactly_zero(estimator):
    for reward in (0.1, 0.2, 0.35):
        for size in (1, 3, 7, 8):
            assert group_advantages([reward] * size, estimator) == [0] * size
    assert group_advantages([None, 0.7, None], estimator) == [0, 0, 0]
    assert group_advantages([None, None], estimator) == [0, 0]


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_one_outlier_stays_small(estimator):
    rewards = [0] + [0.35] * 7
    advantages = group_advantages(rewards, estimator)
    assert advantages == pytest.approx(by_definition(rewards, estimator), abs=1e-12)
    assert max(map(abs, advantages)) <= 3


@given(
    st.lists(st.integers(-20, 20), min_size=2, max_size=12).filter(lambda r: len(set(r)) > 1),
    st.sampled_from(list(ESTIMATORS)),
)
def test_matches_the_definition_in_any_order(tenths, estimator):
    rewards = [value / 10 for value in tenths]
    expected = dict(zip(rewards, by_definition(rewards, estimator), strict=True))
    random.Random(0).shuffle(rewards)
    assert group_advantages(rewards, estimator) == pytest.approx([expected[r] for r in rewards], abs=1e-9)


def test_the_mean_estimator_weighs_a_success_by_how_rare_it_is():
    assert group_advantages([1, 0, 0, 0], "mean") == [3, -1, -1, -1]
    assert group_advantages([1, 1, 1, 0], "mean") == pytest.approx([1 / 3, 1 / 3, 1 / 3, -1])


def test_an_unscored_attempt_does_not_move_the_others():
    assert group_advantages([-1, -0.5, None], "centred") == [-0.25, 0.25, 0]
