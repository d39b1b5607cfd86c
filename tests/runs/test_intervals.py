import math
from statistics import fmean, stdev

import pytest

from sapwood.runs.records import interval, student_interval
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
