"""How much better each attempt did than the others in its group."""

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from sapwood.utils.ties import merge_ties

Estimator = Literal["std", "centred", "leave_one_out", "raw", "max_abs", "rank"]


def _centred(rewards: np.ndarray) -> np.ndarray:
    return rewards - rewards.mean()


def _rank(rewards: np.ndarray) -> np.ndarray:
    # Wins less losses is the average rank of ties, centred.
    return np.sign(rewards[:, None] - rewards[None, :]).sum(axis=1) / (len(rewards) - 1)


_ESTIMATORS: dict[Estimator, Callable[[np.ndarray], np.ndarray]] = {
    "std": lambda rewards: _centred(rewards) / (rewards.std(ddof=1) + 1e-6),
    "centred": _centred,
    "leave_one_out": lambda rewards: _centred(rewards) * len(rewards) / (len(rewards) - 1),
    "raw": lambda rewards: rewards,
    "max_abs": lambda rewards: _centred(rewards) / np.abs(_centred(rewards)).max(),
    "rank": _rank,
}


def group_advantages(rewards: Sequence[float | None], estimator: Estimator) -> list[float]:
    """An unscored attempt gets 0 and does not move the others. Equal rewards give exactly 0."""
    scored = [index for index, reward in enumerate(rewards) if reward is not None]
    values = np.array(merge_ties([reward for reward in rewards if reward is not None]), dtype=np.float64)
    advantages = np.zeros(len(rewards))
    if len(set(values)) > 1:
        advantages[scored] = _ESTIMATORS[estimator](values)
    return advantages.tolist()


def turn_advantages(
    rewards: Sequence[float | None], paid: Sequence[Sequence[float]], estimator: Estimator
) -> list[list[float]]:
    """Compares what the attempts earned from each turn on. One that has ended stays at its last turn."""
    advantages: list[list[float]] = [[] for _ in rewards]
    for turn in range(max(map(len, paid))):
        # Rounded, or subtraction could part equal returns, and scaling would make much of the difference.
        returns = [
            None if reward is None else round(reward - sum(own[: min(turn, len(own) - 1)]), 9)
            for reward, own in zip(rewards, paid, strict=True)
        ]
        for found, own, value in zip(advantages, paid, group_advantages(returns, estimator), strict=True):
            found += [value] * (turn < len(own))
    return advantages
