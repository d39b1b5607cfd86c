"""What a small network sees of the optimizer environment, and how its four numbers become an action."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sapwood.features.optimizer.tasks import MAX_STEPS

INPUTS, OUTPUTS = 22, 4

_MEMORY = 0.8
_LARGEST_LOG = 8.0
_LARGEST_OUTPUT = 7.0


def _log(value: float) -> float:
    return min(max(math.log(value + 1e-30), -_LARGEST_LOG), _LARGEST_LOG)


@dataclass
class Controls:
    """For one episode. It is told nothing of the task, so it can serve any training loop."""

    steps: int = 0
    first: float = 0.0  # losses and norms are kept as their logarithms
    best: float = 0.0
    loss: float = 0.0
    norm: float = 0.0
    change: float = 0.0
    trend: float = 0.0
    unrest: float = 0.0
    usual_norm: float = 0.0
    first_weights: float = 0.0
    along: float = 0.0
    last: Sequence[float] = (0.0,) * OUTPUTS

    def read(self, loss: float, grad_norm: float, signals: Mapping[str, float]) -> list[float]:
        """Each is of the order of 1."""
        loss, norm = _log(loss), _log(grad_norm)
        weights, velocity = _log(signals["weight_norm"]), signals["velocity_norm"]
        along = signals["velocity_cosine"]
        if not self.steps:
            self.first_weights = weights
            self.first = self.best = self.loss = loss
            self.norm = self.usual_norm = norm
        change = math.tanh(4 * (loss - self.loss))
        self.trend += (1 - _MEMORY) * (change - self.trend)
        self.unrest += (1 - _MEMORY) * (abs(change) - self.unrest)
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
            2 * along,
            2 * self.along,
            2 * signals["gradient_cosine"],
            _log(velocity + 0.1),
            math.tanh(along * grad_norm / (velocity + 1e-9)),
            3 * (weights - self.first_weights),
            *self.last,
        ]
        self.usual_norm += (1 - _MEMORY) * (norm - self.usual_norm)
        self.steps, self.loss, self.norm, self.change = self.steps + 1, loss, norm, change
        self.along = along
        return features

    def act(self, outputs: Sequence[float]) -> dict[str, float]:
        """Zeros give a good constant action: a rate of 0.35, momentum 0.8, clipping at 1 and no decay."""
        self.last = rate, momentum, clip, decay = [
            one if -_LARGEST_OUTPUT < one < _LARGEST_OUTPUT else math.copysign(_LARGEST_OUTPUT, one)
            for one in outputs
        ]
        return {
            "lr_scale": min(max(0.35 * math.exp(rate), 1e-4), 1.0),
            "momentum_coef": max(1 - 0.2 * math.exp(-momentum), 0.0),
            "grad_clip_threshold": math.exp(clip),
            "weight_decay_this_step": max(0.005 * decay, 0.0),
        }
