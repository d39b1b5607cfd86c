"""The ways to score a reply. Each is a list of passes: a masked row, and the positions that it predicts."""

import zlib
from typing import NamedTuple

import numpy as np

from sapwood.episode import Turn

_PROMPT_MASKED = 0.15


class Pass(NamedTuple):
    prompt: np.ndarray
    reply: np.ndarray
    wanted: np.ndarray
    weight: float


def trajectory(turn: Turn, mask_id: int, scored_steps: int | None, random: np.random.Generator) -> list[Pass]:
    """The very states in which the sampler committed each token."""
    order = turn.payload["order"]
    count = int(order.max()) + 1
    steps = np.sort(random.permutation(count)[:scored_steps])
    states = [np.where(order < step, turn.decisions, mask_id) for step in steps]
    return [
        Pass(turn.payload["context"], state, np.flatnonzero(order == step), count / len(steps))
        for step, state in zip(steps, states, strict=True)
    ]


def blurred(prompt: np.ndarray, mask_id: int, version: int) -> np.ndarray:
    """The same for all attempts of a group, whose one pass is then one row."""
    random = np.random.default_rng([version, zlib.crc32(prompt.tobytes())])
    return np.where(random.random(len(prompt)) < _PROMPT_MASKED, mask_id, prompt)


def one_pass(prompt: np.ndarray, length: int, mask_id: int) -> Pass:
    """The estimate of d1 (Zhao et al. 2025), on a blurred prompt."""
    return Pass(prompt, np.full(length, mask_id), np.arange(length), 1.0)


def denoising(turn: Turn, mask_id: int, random: np.random.Generator) -> Pass:
    """Masks k of L tokens, with weight L/k.

    In expectation that equals masking each with a uniform probability t, with weight 1/t, and it varies less.
    """
    length = len(turn.decisions)
    wanted = np.sort(random.permutation(length)[: random.integers(length) + 1])
    reply = turn.decisions.copy()
    reply[wanted] = mask_id
    return Pass(turn.payload["context"], reply, wanted, length / len(wanted))
