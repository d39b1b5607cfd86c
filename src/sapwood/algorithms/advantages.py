"""How much better each attempt did than the others in its group."""

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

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
    values = np.array([rewards[index] for index in scored], dtype=np.float64)
    advantages = np.zeros(len(rewards))
    if len(set(values)) > 1:
        advantages[scored] = _ESTIMATORS[estimator](values)
    return advantages.tolist()
