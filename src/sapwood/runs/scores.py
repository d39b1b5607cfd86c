"""Sums up the rewards of an evaluation: their mean, pass@k, and the mean for each value of a column."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

from sapwood.protocols import Metrics
from sapwood.runs.intervals import Bounds, Repeats, by_task, interval, known_bounds, student_interval
from sapwood.utils.ties import reaches

RowsByValue = Mapping[str, Sequence[int]]  # For each value of the column `eval.by`, the indices of its rows.


def held_out_score(
    rewards: Sequence[Sequence[float | None]],
    declared_range: Bounds | None = None,
    repeats: Repeats = (),
    rows_by_value: RowsByValue | None = None,
) -> Metrics:
    """Returns the keys of a line of `evals.jsonl` that follow from `rewards`, which has each row's samples.

    A task counts once, however many samples and rows it has. An unscored sample, which is None, is left out.
    """
    scored = [[reward for reward in row if reward is not None] for row in rewards]
    bounds = known_bounds([reward for row in scored for reward in row], declared_range)
    row_means = [fmean(row) if row else None for row in scored]
    task_means = by_task(row_means, repeats)
    low, high = interval(task_means, bounds) if bounds else student_interval(task_means)
    samples = len(rewards[0])
    by = {}
    for value, rows in (rows_by_value or {}).items():
        members = set(rows)
        means = by_task([mean if row in members else None for row, mean in enumerate(row_means)], repeats)
        by[value] = {"mean": fmean(means) if means else None, "count": len(means)}
    return {
        "mean": fmean(task_means) if task_means else None,
        "low": low,
        "high": high,
        "count": len(task_means),
        "samples": samples,
        # With a penalty in the sum, a right answer seldom gets the top reward, so no pass is defined.
        "pass_at": _pass_at(scored, bounds[1], samples, repeats) if bounds and bounds[0] >= 0 else {},
        "by": by,
        "range": bounds and list(bounds),
        "repeats": [list(rows) for rows in repeats],
        "rewards": row_means,
    }


def _pass_at(
    scored: Sequence[Sequence[float]], full_marks: float, samples: int, repeats: Repeats
) -> dict[str, float]:
    """Returns pass@k for k = 1, each power of two and `samples`. A sample passes if it has full marks."""
    counts = [(len(row), sum(reaches(reward, full_marks) for reward in row)) for row in scored]
    result = {}
    for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
        chances = [pass_at_k(tried, passed, min(k, tried)) if tried else None for tried, passed in counts]
        if task_chances := by_task(chances, repeats):
            result[str(k)] = fmean(task_chances)
    return result


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """Returns the chance that at least one of k samples, drawn without replacement, is one that passed."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)
