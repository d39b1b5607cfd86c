"""The loop over the epochs and mini-batches of one update.

It runs in the launching process, even with learners on a cluster, so that callbacks hear of each optimizer
step as it happens.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

from sapwood.learner import minibatches
from sapwood.learner.step_size import Distance, StepSize
from sapwood.protocols import NOT_FINITE, Emit, LearningRates, Metrics, Objective, Target

# These metrics add up over the epochs. Any other is reported as the last epoch measured it.
_SUMMED = ("update_passes", "optimizer_steps", "seconds_optimizer")


@dataclass(frozen=True)
class Update:
    """Everything that a learner is told about one update."""

    objective: Objective
    targets: Sequence[Target]
    rates: LearningRates
    minibatches: Sequence[list[int]]  # The indices of each one's targets.
    probe: Sequence[int] = ()  # The targets on which `distance` is measured.
    may_be_rescaled: bool = False


class StepResult(NamedTuple):
    metrics: Metrics
    changed_groups: list[str]  # Which of "policy" and "critic" the optimizer changed.
    ends_update: bool  # The policy is past `target_kl`, or the loss is not finite.


class BaseLearner(ABC):
    """A learner that splits an update into `begin`, a `step` for each mini-batch and epoch, and `finish`."""

    # A server that shares the learner's GPU replaces this, to sleep during each update.
    device_turn: Callable[[], AbstractContextManager[None]] = nullcontext
    step_size: StepSize | None = None  # Without one, updates are not measured.

    @abstractmethod
    def begin(self, update: Update) -> Metrics:
        """Packs the episodes into micro-batches, and computes what stays the same in all epochs."""

    @abstractmethod
    def step(self, epoch: int, minibatch: int) -> StepResult:
        """Makes one pass over a mini-batch, and at most one optimizer step."""

    @abstractmethod
    def distance(self) -> Distance | None:
        """Returns how far the policy has moved since `begin`, or None if its scores are only estimates."""

    @abstractmethod
    def rescale_update(self, factor: float) -> None:
        """Multiplies the change in the policy's weights since `begin`, as another learning rate would."""

    @abstractmethod
    def finish(self) -> Metrics:
        """Frees what the update held. Returns the metrics that are known only at its end."""

    def update(
        self,
        objective: Objective,
        targets: Sequence[Target],
        rates: LearningRates | float,
        tell: Emit | None = None,
    ) -> Metrics:
        """Trains on the targets for the objective's epochs, and returns the update's metrics.

        It stops early after an epoch that changed no weight. `tell` passes events on to the callbacks.
        """
        episodes = [target.episode for target in targets]
        rates = rates if isinstance(rates, LearningRates) else LearningRates(rates)
        update = Update(objective, targets, rates, minibatches.split(episodes, objective.minibatch_count))
        if size := self.step_size:
            rates = replace(rates, policy_scale=size.factor(episodes, rates.factor))
            update = replace(
                update, rates=rates, probe=size.probe(episodes), may_be_rescaled=bool(size.target)
            )
        with self.device_turn() if targets else nullcontext():
            return self._update(update, tell or (lambda *_, **__: None))

    def _update(self, update: Update, emit: Emit) -> Metrics:
        metrics = self.begin(update)
        if not update.targets:
            return metrics
        changed_groups: set[str] = set()
        for epoch in range(update.objective.epochs):
            emit("epoch_start", epoch=epoch)
            results = self._epoch(epoch, len(update.minibatches), emit)
            epoch_metrics = _combined([result.metrics for result in results])
            metrics |= epoch_metrics | {key: metrics[key] + epoch_metrics[key] for key in _SUMMED}
            emit("epoch_end", epoch=epoch, metrics=epoch_metrics)
            changed_groups.update(*(result.changed_groups for result in results))
            if results[-1].ends_update or not epoch_metrics["optimizer_steps"]:
                break
        if self.step_size and "policy" in changed_groups:
            episodes = [target.episode for target in update.targets]
            metrics["update_kl"], correction = self.step_size.settle(self, episodes, update.rates.factor)
            metrics["lr"] *= correction
        closing = self.finish()
        return metrics | closing | {"update_passes": metrics["update_passes"] + closing["update_passes"]}

    def _epoch(self, epoch: int, count: int, emit: Emit) -> list[StepResult]:
        results = []
        for minibatch in range(count):
            results.append(result := self.step(epoch, minibatch))
            for group in result.changed_groups:
                emit(f"{group}_update", epoch=epoch, metrics=result.metrics)
            if result.ends_update:
                break
        return results


def _combined(by_minibatch: Sequence[Metrics]) -> Metrics:
    """Returns an epoch's metrics: the sums of its mini-batches' counts, and the means of the rest."""
    combined: Metrics = {}
    for key in dict.fromkeys(key for metrics in by_minibatch for key in metrics):
        values = [metrics[key] for metrics in by_minibatch if key in metrics]
        if key in (*_SUMMED, "tokens_trained"):
            combined[key] = sum(values)
        else:
            combined[key] = values[-1] if key == "skipped" or len(values) == 1 else fmean(values)
    if combined["optimizer_steps"] and combined.get("skipped") != NOT_FINITE:
        combined.pop("skipped", None)
    return combined
