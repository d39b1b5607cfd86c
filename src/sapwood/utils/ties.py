"""Compares rewards so that those that differ only by rounding, such as 0.1 + 0.2 and 0.3, count as equal."""

import math
from collections.abc import Iterable, Sequence

_RELATIVE = 2.5e-7  # This is two steps of float32, in which many reward functions compute.
_ABSOLUTE = 1e-12  # This covers the error that is left where terms cancel to zero.


def tied(first: float, second: float) -> bool:
    """Returns whether two rewards are equal but for floating-point rounding."""
    if float(first).is_integer() and float(second).is_integer():  # Counts are exact, however large.
        return first == second
    return math.isclose(first, second, rel_tol=_RELATIVE, abs_tol=_ABSOLUTE)


def merge_ties(rewards: Sequence[float]) -> list[float]:
    """Returns the rewards with each replaced by the lowest that it ties with, so that ties are exact."""
    merged: dict[float, float] = {}
    lowest = None
    for reward in sorted(rewards):
        if lowest is None or not tied(lowest, reward):
            lowest = reward
        merged[reward] = lowest
    return [merged[reward] for reward in rewards]


def differ(rewards: Iterable[float | None]) -> bool:
    """Returns whether a group's rewards are not all tied. Unscored rollouts, which have None, are ignored."""
    scored = [reward for reward in rewards if reward is not None]
    return bool(scored) and not tied(min(scored), max(scored))


def reaches(reward: float | None, least: float) -> bool:
    """Returns whether a reward is at least `least`, or ties with it. None never does."""
    return reward is not None and (reward >= least or tied(reward, least))
