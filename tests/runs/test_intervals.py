import itertools
import math
from statistics import fmean, stdev

import numpy as np
import pytest

from sapwood.runs.intervals import interval, paired_change, student_interval
from sapwood.runs.scores import held_out_score, pass_at_k
from sapwood.runs.terminal import describe_score
from sapwood.trainer.summary import summarise


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        # Wilson: (p + z²/2n ± z·sqrt(p(1 - p)/n + z²/4n²)) / (1 + z²/n), with z² = 3.8415
        ([1] * 8 + [0] * 2, (0.4902, 0.9433)),
        ([1.0] * 50 + [0.0] * 50, (0.4038, 0.5962)),
        ([0] * 20, (0, 3.8415 / 23.8415)),
        ([1], (1 / 4.8415, 1)),
        # Student: 0.5 ± 4.303 · 0.3 / sqrt(3), and 3.5 ± 2.571 · 1.8708 / sqrt(6)
        ([0.2, 0.5, 0.8], (-0.2453, 1.2453)),
        ([1, 2, 3, 4, 5, 6], (1.5367, 5.4633)),
        ([0.5], (None, None)),
        ([0.1 + 0.2, 0.3, 0.3], (None, None)),
        ([], (None, None)),
    ],
)
def test_by_hand(values, expected):
    assert interval(values) == pytest.approx(expected, abs=5e-4)


@pytest.mark.parametrize("freedom", [1, 2, 3, 4, 5, 6, 10, 30, 255])
def test_students_interval_holds_95_percent_of_the_t_density(freedom):
    values = range(freedom + 1)
    t = (student_interval(values)[1] - fmean(values)) * math.sqrt(len(values)) / stdev(values)
    peak = math.exp(math.lgamma((freedom + 1) / 2) - math.lgamma(freedom / 2)) / math.sqrt(freedom * math.pi)
    heights = [(1 + ((n + 0.5) * t / 2000) ** 2 / freedom) ** (-(freedom + 1) / 2) for n in range(2000)]
    assert 2 * t * peak * fmean(heights) == pytest.approx(0.95, abs=1e-4)


def test_the_change_is_paired_by_task_and_leaves_out_what_was_unscored():
    common = {"set": "held_out", "basis": "same", "mean": 0, "low": 0, "high": 0}
    evals = [
        {**common, "step": 0, "rewards": [0, 10, None, 20]},
        {**common, "step": 5, "rewards": [0.2, 10.5, 99, 20.8]},
    ]
    compared = summarise("finished", None, 5, evals, {})["eval"]
    assert [compared["change"], *compared["change_interval"]] == pytest.approx(
        [0.5, -0.2453, 1.2453], abs=1e-4
    )


def line(rewards, **keys):
    return {"basis": "same", "rewards": list(rewards), **keys}


UNSEEN = 3.8415 / 23.8415  # Wilson's bound on the share of a kind of task that 20 tasks did not show.


def test_a_known_range_gives_wilsons_interval_rescaled_and_a_width_to_equal_scores():
    assert interval([3] * 8 + [-1] * 2, (-1, 3)) == pytest.approx((4 * 0.4902 - 1, 4 * 0.9433 - 1), abs=1e-3)
    assert interval([0.25] * 20, (0, 1)) == pytest.approx(
        (0.25 * (1 - UNSEEN), 0.25 + 0.75 * UNSEEN), abs=1e-4
    )
    assert interval([0.0] * 20, (0, 0.1)) == pytest.approx((0, 0.1 * UNSEEN), abs=1e-5)
    low, high = interval([0.2, 0.5, 0.8], (0, 1))  # Student's is -0.25 to 1.25.
    assert 0 < low < 0.5 < high < 1
    assert interval([2, 5, 8], (0, 1)) == student_interval([2, 5, 8])  # The declared range was wrong.


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (line([0] * 20), line([1] * 20), (1, 1 - 2 * UNSEEN, 1)),
        (line([0, 1] * 10), line([0, 1] * 10), (0, -UNSEEN, UNSEEN)),
        (
            line([0.2] * 20, range=[0, 1]),
            line([0.7] * 20, range=[0, 1]),
            (0.5, 0.5 - 1.5 * UNSEEN, 0.5 + UNSEEN / 2),
        ),
        # With no range, the rewards that were seen span 4.
        (line([2, 5] * 10), line([3, 6] * 10), (1, 1 - 5 * UNSEEN, 1 + 3 * UNSEEN)),
        (line([2] * 20), line([2] * 20), (0, None, None)),
    ],
)
def test_a_change_in_which_all_tasks_gain_alike_has_a_width_or_no_interval(before, after, expected):
    assert paired_change(before, after) == pytest.approx((*expected, 20), abs=1e-4)


def test_scores_of_another_basis_are_not_compared():
    assert paired_change(line([0, 1]), line([1, 1], basis="other")) is None


def test_repeated_rows_count_once_in_the_score_and_in_the_change():
    rows, repeats = [1.0] * 50 + [0.0, 1.0, 0.0], [list(range(50))]
    score = held_out_score([[reward] for reward in rows], repeats=repeats)
    assert (score["mean"], score["count"]) == (0.5, 4)
    assert (score["low"], score["high"]) == pytest.approx((0.15, 0.85), abs=1e-3)  # Wilson's, for 2 of 4.
    assert "4 tasks in 53 rows" in describe_score(score | {"unscored": 0})
    assert paired_change(line([0] * 53), line(rows, repeats=repeats)) == paired_change(
        line([0] * 4), line([1, 0, 1, 0])
    )


def test_a_narrow_interval_is_not_printed_as_a_point():
    score = {"mean": 0.5, "low": 0.49999, "high": 0.50001, "count": 9, "unscored": 0}
    assert "0.49999 to 0.50001" in describe_score(score)


TASKS = {  # How to draw each task's score in the range 0 to 1, and the true mean.
    "right or wrong": (lambda random, size: random.random(size) < 0.8, 0.8),
    "mean of 4 samples": (lambda random, size: random.binomial(4, random.beta(1, 3, size)) / 4, 0.25),
    "partial credit": (lambda random, size: random.beta(0.5, 2, size), 0.2),
    # Student's interval covers this one far too seldom, since a small sample often has no failure.
    "rare failures": (
        lambda random, size: (random.random(size) < 0.95) * random.uniform(0.98, 1, size),
        0.9405,
    ),
}


@pytest.mark.parametrize("count", [10, 40])
@pytest.mark.parametrize("kind", TASKS)
def test_the_intervals_cover_the_truth_and_stay_in_range(kind, count):
    (draw, truth), random = TASKS[kind], np.random.default_rng(0)
    scores_covered, changes_covered = [], []
    for _ in range(600):
        before = draw(random, count).astype(float)
        low, high = interval(before.tolist(), (0, 1))
        assert 0 <= low < high <= 1
        scores_covered.append(low <= truth <= high)
        after = np.where(random.random(count) < 0.2, 1.0, before)  # Training solves a fifth of the tasks.
        change = paired_change(line(before.tolist(), range=[0, 1]), line(after.tolist(), range=[0, 1]))
        assert -1 <= change.low < change.high <= 1
        changes_covered.append(change.low <= 0.2 * (1 - truth) <= change.high)
    # With 10 tasks that fail at a rate of 0.05, Wilson's own interval misses whenever two fail: 8.6%.
    least = 0.9 if (kind, count) == ("rare failures", 10) else 0.93
    assert fmean(scores_covered) > least and fmean(changes_covered) > 0.93


def test_pass_at_k_is_the_share_of_all_choices_of_k_samples_that_hold_a_pass():
    for passed, k in itertools.product(range(7), range(1, 7)):
        choices = itertools.combinations([True] * passed + [False] * (6 - passed), k)
        assert pass_at_k(6, passed, k) == pytest.approx(fmean(map(any, choices)))


def test_samples_by_hand():
    rewards = [[1, 0, 0], [0, 0, 0], [1, None, 0], [None] * 3]
    score = held_out_score(rewards, rows_by_value={"a": [0, 1], "b": [2], "c": [3]})
    assert score["rewards"] == [1 / 3, 0, 0.5, None] and (score["count"], score["samples"]) == (3, 3)
    assert score["pass_at"] == pytest.approx({"1": 5 / 18, "2": 5 / 9, "3": 2 / 3})
    assert score["by"] == {
        "a": {"mean": 1 / 6, "count": 2},
        "b": {"mean": 0.5, "count": 1},
        "c": {"mean": None, "count": 0},
    }
    # More samples of the same three tasks say little more about other tasks.
    many = held_out_score([[1] * 64, [0] * 64, [1] * 64])
    assert (many["low"], many["high"]) == interval([1, 0, 1])


@pytest.mark.parametrize(
    ("declared", "expected"), [((0, 1), {"1": 0.25, "2": 0.5}), ((-1, 1), {}), (None, {})]
)
def test_partial_credit_is_no_pass_and_an_unknown_or_penalised_reward_has_none(declared, expected):
    assert held_out_score([[1, 0.9], [0.5, 0]], declared)["pass_at"] == expected
