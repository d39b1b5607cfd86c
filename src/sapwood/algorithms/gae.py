"""Generalised advantage estimation over the actions of one episode. Observations take no part in it."""

import numpy as np


def gae(rewards: np.ndarray, values: np.ndarray, final_value: float, gamma: float, lam: float) -> np.ndarray:
    """Returns an advantage for each action.

    `final_value` is 0 if the episode terminated, and the value of the next state if a limit truncated it.
    """
    td_errors = rewards + gamma * np.append(values[1:], final_value) - values
    advantages = np.zeros(len(rewards))
    following = 0.0
    for index in reversed(range(len(rewards))):
        following = td_errors[index] + gamma * lam * following
        advantages[index] = following
    return advantages
