"""The "sinusoid" task: fit a noisy sine wave with one hidden layer.

Many networks are computed as one array.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from sapwood.features.optimizer.tasks import BATCH, MAX_HIDDEN, MAX_STEPS, SinusoidSpec

_NOISE = 0.05
_VALIDATION_POINTS = BATCH
_WIDTH = MAX_HIDDEN  # Every network's hidden layer is padded to this width.


def _points(spec: SinusoidSpec, x: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Returns noisy samples of the wave at `x`. The last axis holds x, a 1 for the bias, and y."""
    y = spec.amplitude * np.sin(2 * np.pi * spec.frequency * x + spec.phase)
    y += _NOISE * generator.standard_normal(x.shape)
    return np.stack([x, np.ones_like(x), y], -1, dtype=np.float32)


@lru_cache(maxsize=256)
def _validation(spec: SinusoidSpec) -> np.ndarray:
    """Returns the task's validation points, which are evenly spaced and the same for every seed."""
    return _points(spec, (np.arange(_VALIDATION_POINTS) + 0.5) / _VALIDATION_POINTS, np.random.default_rng(0))


class Sinusoid:
    """One sinusoid problem: the initial weights and all the batches that a task and a seed decide.

    The flat weights are the first layer's slopes, its biases, the second layer's weights and its bias. Every
    network is padded to one width with units that are zero. They get no gradient, so they stay zero.
    """

    family = "sinusoid"
    stacks = True

    def __init__(self, spec: SinusoidSpec, seed: int) -> None:
        self.spec = spec
        self.threshold = spec.threshold
        generator = np.random.default_rng(seed)
        # The weights are initialised as those of torch's `Linear` are.
        self.start = generator.uniform(-1, 1, 3 * _WIDTH + 1).astype(np.float32)
        self.start[2 * _WIDTH :] /= spec.hidden**0.5
        self.start[:-1].reshape(3, _WIDTH)[:, spec.hidden :] = 0
        self.batches = _points(spec, generator.random((MAX_STEPS + 1, BATCH)), generator)
        self.validation = _validation(spec)

    @staticmethod
    def measure(
        problems: Sequence["Sinusoid"], weights: np.ndarray, steps: Sequence[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns each problem's validation loss, and its gradient on the batch of its step."""
        # numpy multiplies a stack of matrices one pair at a time, so no row's rounding depends on another.
        batches = np.array([problem.batches[step] for problem, step in zip(problems, steps, strict=True)])
        points = np.concatenate([batches, np.array([problem.validation for problem in problems])], 1)
        first_layer = weights[:, : 2 * _WIDTH].reshape(-1, 2, _WIDTH)
        second_layer = weights[:, 2 * _WIDTH : -1]
        hidden = points[..., :2] @ first_layer
        # This is ReLU, which numpy computes faster against an array than against a scalar.
        np.maximum(hidden, np.zeros(hidden.shape[1:], np.float32), out=hidden)
        errors = (hidden @ second_layer[..., None])[..., 0] + weights[:, -1:] - points[..., 2]
        losses = np.square(errors[:, BATCH:]).sum(1) / _VALIDATION_POINTS

        # The backward pass of the mean squared error uses only the training batch.
        output_gradient = errors[:, None, :BATCH] * (2 / BATCH)
        hidden = hidden[:, :BATCH]
        weighted_inputs = np.multiply(batches[..., :2].transpose(0, 2, 1), output_gradient, order="C")
        is_active = (hidden > 0).astype(np.float32)
        first_gradient = ((weighted_inputs @ is_active) * second_layer[:, None]).reshape(-1, 2 * _WIDTH)
        second_gradient = (output_gradient @ hidden)[:, 0]
        bias_gradient = output_gradient.sum(2)
        return losses, np.concatenate([first_gradient, second_gradient, bias_gradient], 1)
