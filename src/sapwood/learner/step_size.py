"""Measures how far each update moves the policy, and can hold that distance to `optimizer.update_kl`.

Adam and Muon make every step about as large as the learning rate, whatever the gradient. How far such a step
moves the policy depends on the model and the task, and it changes as training goes on.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from sapwood.episode import Episode
from sapwood.errors import RunFailed
from sapwood.learner.minibatches import by_task

_MEASURED_SHARE = 8  # One task in this many is measured.
_LEAST_TASKS_TO_STEER = 16
_TASKS_FOR_FULL_STEP = 8
_TOLERANCE = 2.0  # An update that moves more than this many times the target is shortened.
_MOST_CORRECTIONS = 8
_LARGEST_CORRECTION = 5.0
_MOST_GROWTH = 1.25  # From one step to the next.
_HEADROOM = 2.0  # The learning rate never exceeds this many times the one that the first update settled on.


class Distance(NamedTuple):
    """Estimates of the KL divergence between two policies, in nats for each episode."""

    update: float  # From the weights before the update to those after it.
    sampler: float  # From the sampler to the learner before the update. Unless it is stale, this is rounding.


class Measurable(Protocol):
    def distance(self) -> Distance | None: ...

    def rescale_update(self, factor: float) -> None: ...


@dataclass
class StepSize:
    """Without a `target` it only measures. Its `state` belongs in the checkpoint."""

    target: float | None = None
    samples_ahead: bool = False
    measures_widely: bool = False  # It measures on as many tasks as it would to steer.
    scale: float = 1.0  # The factor on the recipe's learning rate.
    ceiling: float | None = None  # The largest scale. It is None until the first update.
    rounding: float | None = None  # The KL that rounding alone gives.

    def state(self) -> dict[str, Any]:
        return {"scale": self.scale, "ceiling": self.ceiling}

    def restore(self, state: Mapping[str, Any]) -> None:
        if self.target:  # A resume may have been told to accept that the target is gone.
            self.scale, self.ceiling = state.get("scale", 1.0), state.get("ceiling")

    def probe(self, episodes: Sequence[Episode]) -> list[int]:
        """Returns the indices of the episodes to measure on, which are whole tasks, evenly spread."""
        tasks = by_task(episodes)
        least = _LEAST_TASKS_TO_STEER if self.target or self.measures_widely else 1
        count = min(len(tasks), max(least, len(tasks) // _MEASURED_SHARE))
        return sorted(index for number in range(count) for index in tasks[number * len(tasks) // count])

    def factor(self, episodes: Sequence[Episode], schedule: float) -> float:
        """Returns the factor on the policy's scheduled learning rate, for an update on these episodes.

        The schedule is undone here and applied by `settle`, since a warm-up's steps are too short to measure.
        """
        return self.scale * math.sqrt(_share_of_target(episodes)) / schedule if self.target else 1.0

    def settle(
        self, learner: Measurable, episodes: Sequence[Episode], schedule: float
    ) -> tuple[float | None, float]:
        """Corrects the update that was just made, and chooses the next one's scale.

        Returns the update's KL, and the factor by which it was lengthened or shortened.
        """
        kl = self._measure(learner)
        if not self.target:
            return kl, 1.0
        if kl is None:
            raise RunFailed("optimizer.update_kl: this policy's log-probabilities are only estimates")
        goal = self.target * _share_of_target(episodes)
        total, too_far = 1.0, math.inf
        for attempt in range(_MOST_CORRECTIONS):
            # Only the first update is ever lengthened. It finds the scale, so that `lr` hardly matters.
            may_lengthen = self.ceiling is None and attempt < _MOST_CORRECTIONS // 2
            if kl > _TOLERANCE * goal:
                too_far = total
            elif kl >= goal / _TOLERANCE or not may_lengthen:
                break
            correction = min(_bounded(_factor_to(goal, kl), _LARGEST_CORRECTION), math.sqrt(too_far / total))
            learner.rescale_update(correction)
            total *= correction
            kl = self._measure(learner) or 0.0
        self.scale *= total
        # Once a policy is sure of itself, even a large step barely moves it on its own batch.
        self.ceiling = self.ceiling or _HEADROOM * self.scale
        self.scale = min(self.ceiling, self.scale * _bounded(math.sqrt(_factor_to(goal, kl)), _MOST_GROWTH))
        if schedule != 1:
            learner.rescale_update(schedule)
        return kl * schedule**2, total * schedule

    def _measure(self, learner: Measurable) -> float | None:
        distance = learner.distance()
        if distance is None:
            return None
        if self.rounding is None or not self.samples_ahead:
            self.rounding = distance.sampler
        # In bfloat16, the rounding of a long episode's tokens can add up to more than the target.
        return max(0.0, distance.update - self.rounding) if math.isfinite(distance.update) else math.inf


def _share_of_target(episodes: Sequence[Episode]) -> float:
    """An update on only a few tasks aims lower, since its gradient is mostly noise."""
    return min(1.0, len(by_task(episodes)) / _TASKS_FOR_FULL_STEP)


def _factor_to(goal: float, kl: float) -> float:
    """The KL grows with the square of the step."""
    return math.sqrt(goal / kl) if kl else math.inf


def _bounded(factor: float, limit: float) -> float:
    return min(max(factor, 1 / limit), limit)
