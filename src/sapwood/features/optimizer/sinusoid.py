"""Fitting a sinusoid with one hidden layer. Any number of networks are computed as one array."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from sapwood.features.optimizer.tasks import BATCH, MAX_HIDDEN, MAX_STEPS, SinusoidSpec

_NOISE = 0.05
_VALIDATION = BATCH
_H = MAX_HIDDEN


def _points(spec: SinusoidSpec, x: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """The last axis holds x, a 1 for the bias, and y."""
    y = spec.amplitude * np.sin(2 * np.pi * spec.frequency * x + spec.phase)
    y += _NOISE * generator.standard_normal(x.shape)
    return np.stack([x, np.ones_like(x), y], -1, dtype=np.float32)


@lru_cache(maxsize=256)
def _validation(spec: SinusoidSpec) -> np.ndarray:
    return _points(spec, (np.arange(_VALIDATION) + 0.5) / _VALIDATION, np.random.default_rng(0))


class Sinusoid:
    """The weights are the first layer's slopes, its biases, the second layer's weights and its bias.

    Every network is padded to one width with units that are zero. They get no gradient, so they stay zero.
    """

    family = "sinusoid"
    stacks = True

    def __init__(self, spec: SinusoidSpec, seed: int) -> None:
        self.spec, self.threshold = spec, spec.threshold
        generator = np.random.default_rng(seed)
        self.start = generator.uniform(-1, 1, 3 * _H + 1).astype(np.float32)  # as torch's Linear starts
        self.start[2 * _H :] /= spec.hidden**0.5
        self.start[:-1].reshape(3, _H)[:, spec.hidden :] = 0
        self.batches = _points(spec, generator.random((MAX_STEPS + 1, BATCH)), generator)
        self.validation = _validation(spec)

    @staticmethod
    def measure(
        problems: Sequence["Sinusoid"], weights: np.ndarray, steps: Sequence[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        # numpy multiplies a stack of matrices one pair at a time, so no row's rounding depends on another.
        batches = np.array([problem.batches[step] for problem, step in zip(problems, steps, strict=True)])
        points = np.concatenate([batches, np.array([problem.validation for problem in problems])], 1)
        first, second = weights[:, : 2 * _H].reshape(-1, 2, _H), weights[:, 2 * _H : -1]
        hidden = points[..., :2] @ first
        np.maximum(hidden, np.zeros(hidden.shape[1:], np.float32), out=hidden)  # faster than with a scalar
        errors = (hidden @ second[..., None])[..., 0] + weights[:, -1:] - points[..., 2]
        slopes, hidden = errors[:, None, :BATCH] * (2 / BATCH), hidden[:, :BATCH]
        to_first = np.multiply(batches[..., :2].transpose(0, 2, 1), slopes, order="C") @ (hidden > 0).astype(
            np.float32
        )
        parts = [(to_first * second[:, None]).reshape(-1, 2 * _H), (slopes @ hidden)[:, 0], slopes.sum(2)]
        return np.square(errors[:, BATCH:]).sum(1) / _VALIDATION, np.concatenate(parts, 1)
