"""Generalised advantage estimation over one episode's actions. Observations take no part in it."""

import numpy as np


def gae(rewards: np.ndarray, values: np.ndarray, final_value: float, gamma: float, lam: float) -> np.ndarray:
    """`final_value` is 0 where the episode terminated, and the next state's value where a cap cut it."""
    surprises = rewards + gamma * np.append(values[1:], final_value) - values
    advantages, following = np.zeros(len(rewards)), 0.0
    for index in reversed(range(len(rewards))):
        advantages[index] = following = surprises[index] + gamma * lam * following
    return advantages
