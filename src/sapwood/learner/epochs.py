"""The loop over the epochs of one update.

It runs in the launching process, even with learners on a cluster, so that callbacks hear of each epoch as it
happens.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

from sapwood.protocols import Emit, LearningRates, Metrics, Objective, Target

# These metrics add up over the epochs. Any other is reported as the last epoch measured it.
_SUMMED = ("update_passes", "optimizer_steps", "seconds_optimizer")


class BaseLearner(ABC):
    """A learner that splits an update into `begin`, which prepares it, and one call of `epoch` per epoch."""

    # A server that shares the learner's GPU replaces this, to sleep during each update.
    device_turn: Callable[[], AbstractContextManager[None]] = nullcontext

    @abstractmethod
    def begin(self, objective: Objective, targets: Sequence[Target], rates: LearningRates | float) -> Metrics:
        """Packs the episodes into micro-batches, and computes what stays the same in all epochs."""

    @abstractmethod
    def epoch(self, number: int) -> tuple[Metrics, list[str]]:
        """Makes one pass over the micro-batches, and at most one optimizer step.

        It returns its metrics, and which of the groups "policy" and "critic" it changed.
        """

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
        with self.device_turn() if targets else nullcontext():
            return self._update(objective, targets, rates, tell or (lambda *_, **__: None))

    def _update(
        self, objective: Objective, targets: Sequence[Target], rates: LearningRates | float, emit: Emit
    ) -> Metrics:
        metrics = self.begin(objective, targets, rates)
        if not targets:
            return metrics
        for number in range(objective.epochs):
            emit("epoch_start", epoch=number)
            epoch_metrics, changed_groups = self.epoch(number)
            totals = {key: metrics[key] + epoch_metrics[key] for key in _SUMMED}
            metrics |= epoch_metrics | totals
            for group in changed_groups:
                emit(f"{group}_update", epoch=number, metrics=epoch_metrics)
            emit("epoch_end", epoch=number, metrics=epoch_metrics)
            if not changed_groups:
                break
        return metrics
