"""Rewards that differ only by the rounding of floats, such as 0.1 + 0.2 and 0.3, are equal."""

import math
from collections.abc import Iterable, Sequence

_RELATIVE = 2.5e-7  # two steps of float32, in which many reward functions compute
_ABSOLUTE = 1e-12  # what is left where terms cancel


def tied(one: float, other: float) -> bool:
    if float(one).is_integer() and float(other).is_integer():  # counts are exact, however large
        return one == other
    return math.isclose(one, other, rel_tol=_RELATIVE, abs_tol=_ABSOLUTE)


def merge_ties(rewards: Sequence[float]) -> list[float]:
    """Each reward, or the lowest of those that it ties with."""
    lowest: dict[float, float] = {}
    first = None
    for reward in sorted(rewards):
        lowest[reward] = first = first if first is not None and tied(first, reward) else reward
    return [lowest[reward] for reward in rewards]


def differ(rewards: Iterable[float | None]) -> bool:
    """Whether there is anything to learn from these. None is unscored, and counts for nothing."""
    scored = [reward for reward in rewards if reward is not None]
    return bool(scored) and not tied(min(scored), max(scored))


def reaches(reward: float | None, least: float) -> bool:
    return reward is not None and (reward >= least or tied(reward, least))
