"""The epochs of one update. The launcher drives them, so that callbacks hear of each as it happens."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from sapwood.protocols import Emit, LearningRates, Metrics, Objective, Target

_SUMMED = ("update_passes", "optimizer_steps", "seconds_optimizer")


class BaseLearner(ABC):
    @abstractmethod
    def begin(self, objective: Objective, targets: Sequence[Target], rates: LearningRates | float) -> Metrics:
        """Packs the episodes, and computes whatever stays the same for all epochs."""

    @abstractmethod
    def epoch(self, number: int) -> tuple[Metrics, list[str]]:
        """One pass and at most one optimizer step. Gives its metrics, and the groups that it changed."""

    def update(
        self,
        objective: Objective,
        targets: Sequence[Target],
        rates: LearningRates | float,
        tell: Emit | None = None,
    ) -> Metrics:
        tell = tell or (lambda *_, **__: None)
        metrics = self.begin(objective, targets, rates)
        for number in range(objective.epochs if targets else 0):
            tell("epoch_start", epoch=number)
            measured, changed = self.epoch(number)
            counts = {key: metrics[key] + measured[key] for key in _SUMMED}
            metrics |= measured | counts
            for group in changed:
                tell(f"{group}_update", epoch=number, metrics=measured)
            tell("epoch_end", epoch=number, metrics=measured)
            if not changed:
                break
        return metrics
