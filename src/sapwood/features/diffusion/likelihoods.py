"""The ways to score a diffusion model's completion, each as forward passes over masked copies of it."""

import zlib
from typing import NamedTuple

import numpy as np

from sapwood.episode import Turn

_PROMPT_MASKED = 0.15  # The share of a prompt's tokens that the one-pass estimate masks.


class MaskedPass(NamedTuple):
    """One row for the model to read, and the positions in it that are scored."""

    prompt: np.ndarray
    reply: np.ndarray  # The completion, with some of its tokens masked.
    positions: np.ndarray  # The indices in `reply` of the tokens to predict.
    weight: float  # The factor that keeps a sum over these tokens unbiased for the whole completion.


def trajectory(
    turn: Turn, mask_id: int, scored_steps: int | None, random: np.random.Generator
) -> list[MaskedPass]:
    """Returns one pass for each denoising step, with the row exactly as the sampler saw it at that step.

    With `scored_steps`, only that many steps are scored, chosen at random.
    """
    order = turn.payload["order"]  # The step at which the sampler committed each token.
    step_count = int(order.max()) + 1
    steps = np.sort(random.permutation(step_count)[:scored_steps])
    passes = []
    for step in steps:
        reply = np.where(order < step, turn.decisions, mask_id)
        positions = np.flatnonzero(order == step)
        passes.append(MaskedPass(turn.payload["context"], reply, positions, step_count / len(steps)))
    return passes


def blurred(prompt: np.ndarray, mask_id: int, version: int) -> np.ndarray:
    """Returns the prompt with a random share of its tokens masked, for the one-pass estimate.

    The mask depends only on the prompt and the weights' version, so all rollouts of a group share one row.
    """
    random = np.random.default_rng([version, zlib.crc32(prompt.tobytes())])
    return np.where(random.random(len(prompt)) < _PROMPT_MASKED, mask_id, prompt)


def one_pass(prompt: np.ndarray, length: int, mask_id: int) -> MaskedPass:
    """Returns the single pass of d1's estimate (Zhao et al. 2025), in which the whole completion is masked.

    `prompt` should come from `blurred`.
    """
    return MaskedPass(prompt, np.full(length, mask_id), np.arange(length), 1.0)


def denoising(turn: Turn, mask_id: int, random: np.random.Generator) -> MaskedPass:
    """Returns a pass of the denoising loss, which masks a random k of the L tokens and has weight L/k.

    In expectation that equals masking each token with a uniform probability t and weighting by 1/t, and it
    varies less.
    """
    length = len(turn.decisions)
    positions = np.sort(random.permutation(length)[: random.integers(length) + 1])
    reply = turn.decisions.copy()
    reply[positions] = mask_id
    return MaskedPass(turn.payload["context"], reply, positions, length / len(positions))
