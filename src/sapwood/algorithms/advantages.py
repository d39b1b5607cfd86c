"""Estimators of how much better each episode did than the others in its group."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sapwood.algorithms.custom import call_advantage
from sapwood.utils.ties import merge_ties

Estimator = str | Callable[..., Any]  # A key of ESTIMATORS, or the user's function on a tensor of rewards.


def _centred(rewards: np.ndarray) -> np.ndarray:
    return rewards - rewards.mean()


def _rank(rewards: np.ndarray) -> np.ndarray:
    # Wins less losses equals the centred rank, with tied episodes sharing their average rank.
    return np.sign(rewards[:, None] - rewards[None, :]).sum(axis=1) / (len(rewards) - 1)


ESTIMATORS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "std": lambda rewards: _centred(rewards) / (rewards.std(ddof=1) + 1e-6),
    "centred": _centred,
    "leave_one_out": lambda rewards: _centred(rewards) * len(rewards) / (len(rewards) - 1),
    "raw": lambda rewards: rewards,
    "max_abs": lambda rewards: _centred(rewards) / np.abs(_centred(rewards)).max(),
    "mean": lambda rewards: _centred(rewards) / (rewards - rewards.min()).mean(),
    "rank": _rank,
}


def group_advantages(rewards: Sequence[float | None], estimator: Estimator) -> list[float]:
    """Returns an advantage for each reward of one group.

    An unscored episode gets 0 and does not affect the others. If all rewards are equal, a built-in estimator
    gives exactly 0, while the user's function is still asked.
    """
    scored = [index for index, reward in enumerate(rewards) if reward is not None]
    values = np.array(merge_ties([reward for reward in rewards if reward is not None]), dtype=np.float64)
    advantages = np.zeros(len(rewards))
    if callable(estimator):
        if len(values) > 1:
            advantages[scored] = call_advantage(estimator, values)
    elif len(set(values)) > 1:
        advantages[scored] = ESTIMATORS[estimator](values)
    return advantages.tolist()


def turn_advantages(
    rewards: Sequence[float | None], turn_rewards: Sequence[Sequence[float]], estimator: Estimator
) -> list[list[float]]:
    """Returns an advantage for each turn of each episode, by comparing what they earned from that turn on.

    An episode that has already ended takes part with what it earned from its last turn.
    """
    advantages: list[list[float]] = [[] for _ in rewards]
    for turn in range(max(map(len, turn_rewards))):
        returns: list[float | None] = []
        for reward, earned in zip(rewards, turn_rewards, strict=True):
            before = sum(earned[: min(turn, len(earned) - 1)])
            # Without rounding, equal returns could differ slightly, and scaling would magnify that.
            returns.append(None if reward is None else round(reward - before, 9))
        for index, advantage in enumerate(group_advantages(returns, estimator)):
            if turn < len(turn_rewards[index]):
                advantages[index].append(advantage)
    return advantages
