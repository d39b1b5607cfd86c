"""95% intervals for a held-out score, and for the change between two evaluations. They are over tasks."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean, stdev
from typing import NamedTuple

from sapwood.protocols import Metrics
from sapwood.utils.ties import differ, reaches

Interval = tuple[float | None, float | None]
Bounds = tuple[float, float]  # The lowest and the highest value that is possible.
Repeats = Sequence[Sequence[int]]  # Each member lists the indices of rows that are one and the same task.

_Z = 1.959964  # The normal quantile for a 95% interval.


class Change(NamedTuple):
    """The mean gain of the tasks that two evaluations both scored, with its 95% interval."""

    mean: float
    low: float | None
    high: float | None
    tasks: int


def known_bounds(values: Sequence[float], declared: Sequence[float] | None = None) -> Bounds | None:
    """Returns the declared range if it holds the values, or else 0 to 1 if each is 0 or 1, or else None."""
    if declared is not None:
        low, high = declared
        if low < high and all(reaches(value, low) and reaches(high, value) for value in values):
            return low, high
    return (0.0, 1.0) if values and set(values) <= {0, 1} else None


def interval(values: Sequence[float], bounds: Sequence[float] | None = None) -> Interval:
    """Returns a 95% interval for the mean: a score interval if the range is known, and else Student's."""
    known = known_bounds(values, bounds)
    return _score_interval(values, known) if values and known else student_interval(values)


def student_interval(values: Sequence[float]) -> Interval:
    """Returns Student's 95% interval for the mean. Values that are all alike say nothing of their spread."""
    if not differ(values):
        return None, None
    from scipy.special import stdtrit  # Only here, so that commands which need no interval start sooner.

    half_width = float(stdtrit(len(values) - 1, 0.975)) * stdev(values) / math.sqrt(len(values))
    return fmean(values) - half_width, fmean(values) + half_width


def _score_interval(values: Sequence[float], bounds: Bounds) -> tuple[float, float]:
    """Returns Wilson's interval, extended from values of 0 and 1 to any values within `bounds`.

    To find an end, a share of the values' weight is moved to that bound, until the mean has moved by `_Z`
    standard errors of the distribution that results. That share is the root of a quadratic, and lies
    strictly between 0 and 1. So the interval stays within the bounds, and has a width even if the values
    are all alike: a sample can miss rare tasks that score quite otherwise.
    """
    mean = min(max(fmean(values), bounds[0]), bounds[1])
    variance = fmean((value - mean) ** 2 for value in values)

    def end_towards(bound: float) -> float:
        distance = bound - mean
        leading, linear = len(values) + _Z**2, _Z**2 * (distance**2 - variance)
        root = math.sqrt(linear**2 + 4 * leading * _Z**2 * variance * distance**2)
        return mean + (linear + root) / (2 * leading * distance) if distance else bound

    return max(bounds[0], end_towards(bounds[0])), min(bounds[1], end_towards(bounds[1]))


def by_task(values: Sequence[float | None], repeats: Repeats = ()) -> list[float]:
    """Turns a value for each row into one for each distinct task, and leaves out rows that have None."""
    first_row = {row: rows[0] for rows in repeats for row in rows}
    tasks: dict[int, list[float]] = {}
    for row, value in enumerate(values):
        if value is not None:
            tasks.setdefault(first_row.get(row, row), []).append(value)
    return [fmean(of_task) for of_task in tasks.values()]


def paired_change(before: Metrics, after: Metrics, rows: Iterable[int] | None = None) -> Change | None:
    """Compares two lines of `evals.jsonl` task by task, on all of their rows or only on `rows`.

    It returns None if their `basis` differs, or if no task has a score in both.
    """
    if before["basis"] != after["basis"] or len(before["rewards"]) != len(after["rewards"]):
        return None
    by_row: list[float | None] = [None] * len(after["rewards"])
    for row in range(len(by_row)) if rows is None else rows:
        if before["rewards"][row] is not None and after["rewards"][row] is not None:
            by_row[row] = after["rewards"][row] - before["rewards"][row]
    gains = by_task(by_row, after.get("repeats", ()))
    if not gains:
        return None

    scored = [[reward for reward in line["rewards"] if reward is not None] for line in (before, after)]
    first, last = known_bounds(scored[0], before.get("range")), known_bounds(scored[1], after.get("range"))
    seen = [*scored[0], *scored[1]]
    if first and last:
        span = max(*first, *last) - min(*first, *last)
    elif len(gains) > 1 and not differ(gains) and differ(seen):
        span = max(seen) - min(seen)  # Student's has no width here, so the rewards seen stand in for a range.
    else:
        return Change(fmean(gains), *student_interval(gains), len(gains))
    return Change(fmean(gains), *_score_interval(gains, (-span, span)), len(gains))
