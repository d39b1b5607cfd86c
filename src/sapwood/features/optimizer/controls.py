"""Turns a training loop's measurements into the controller's inputs, and its four outputs into an action."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sapwood.features.optimizer.tasks import MAX_STEPS

INPUTS = 22
OUTPUTS = 4

_SMOOTHING = 0.8  # The share of a moving average that each step keeps.
_LARGEST_LOG = 8.0
_LARGEST_OUTPUT = 7.0


def _clipped_log(value: float) -> float:
    return min(max(math.log(value + 1e-30), -_LARGEST_LOG), _LARGEST_LOG)


def _clip_output(output: float) -> float:
    if -_LARGEST_OUTPUT < output < _LARGEST_OUTPUT:
        return output
    return math.copysign(_LARGEST_OUTPUT, output)


@dataclass
class Controls:
    """The history of one training run, from which the controller's inputs are computed.

    It knows nothing of the task, so it can serve any training loop. Losses and norms are kept as their
    logarithms. `LearnedOptimizer.state_dict` saves these fields by name.
    """

    steps: int = 0
    first: float = 0.0  # The first loss.
    best: float = 0.0  # The lowest loss so far.
    loss: float = 0.0  # The latest loss.
    norm: float = 0.0  # The latest gradient norm.
    change: float = 0.0  # The latest change in the loss, squashed to between -1 and 1.
    trend: float = 0.0  # A moving average of `change`.
    unrest: float = 0.0  # A moving average of the size of `change`.
    usual_norm: float = 0.0  # A moving average of the gradient norm.
    first_weights: float = 0.0  # The first norm of the weights.
    along: float = 0.0  # The latest cosine between the gradient and the velocity.
    last: Sequence[float] = (0.0,) * OUTPUTS  # The controller's latest outputs.

    def read(self, loss: float, grad_norm: float, signals: Mapping[str, float]) -> list[float]:
        """Adds a step's measurements to the history, and returns the controller's inputs, each of order 1."""
        loss = _clipped_log(loss)
        norm = _clipped_log(grad_norm)
        weight_norm = _clipped_log(signals["weight_norm"])
        velocity_norm = signals["velocity_norm"]
        velocity_cosine = signals["velocity_cosine"]
        if not self.steps:
            self.first_weights = weight_norm
            self.first = self.best = self.loss = loss
            self.norm = self.usual_norm = norm
        change = math.tanh(4 * (loss - self.loss))
        self.trend += (1 - _SMOOTHING) * (change - self.trend)
        self.unrest += (1 - _SMOOTHING) * (abs(change) - self.unrest)
        self.best = min(self.best, loss)
        features = [
            2 * min(self.steps / MAX_STEPS, 1) - 1,
            4 / (2 + self.steps),
            loss + 1,
            loss - self.first,
            2 * math.tanh(2 * (loss - self.best)),
            2 * change,
            2 * self.change,
            5 * self.trend,
            3 * self.unrest,
            norm,
            norm - self.norm,
            self.usual_norm,
            2 * velocity_cosine,
            2 * self.along,
            2 * signals["gradient_cosine"],
            _clipped_log(velocity_norm + 0.1),
            math.tanh(velocity_cosine * grad_norm / (velocity_norm + 1e-9)),
            3 * (weight_norm - self.first_weights),
            *self.last,
        ]
        self.usual_norm += (1 - _SMOOTHING) * (norm - self.usual_norm)
        self.steps += 1
        self.loss = loss
        self.norm = norm
        self.change = change
        self.along = velocity_cosine
        return features

    def act(self, outputs: Sequence[float]) -> dict[str, float]:
        """Converts the controller's outputs to the fields of an action, and remembers them for the next step.

        Outputs of zero give a good constant action: a learning rate of 0.35, momentum 0.8, clipping at 1 and
        no weight decay.
        """
        self.last = [_clip_output(output) for output in outputs]
        learning_rate, momentum, clip, decay = self.last
        return {
            "lr_scale": min(max(0.35 * math.exp(learning_rate), 1e-4), 1.0),
            "momentum_coef": max(1 - 0.2 * math.exp(-momentum), 0.0),
            "grad_clip_threshold": math.exp(clip),
            "weight_decay_this_step": max(0.005 * decay, 0.0),
        }
