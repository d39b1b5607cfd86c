"""The one loop. Every algorithm, policy and machine runs through it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from sapwood.engines.base import Sampler
from sapwood.protocols import Batch, Learner, LearningRates, Metrics, Objective, Plan, Source
from sapwood.utils.stopwatch import Stopwatch


@dataclass(frozen=True)
class Stage:
    source: Source
    objective: Objective
    rates: Callable[[int], LearningRates | float]


class Supervisor(Protocol):
    """All that surrounds learning: records, evaluation, checkpoints, callbacks, and reasons to stop."""

    step: int  # how many are done

    def goes_on(self) -> bool:
        """Evaluates and saves if that is due. False ends the stage, and raising stops the run."""

    def before_update(self, batch: Batch) -> None:
        """From here until `record`, the weights belong to no step, and must not be saved."""

    def tell(self, what: str, **details: Any) -> None:
        """Of something that happens within the step."""

    def record(self, batch: Batch, plan: Plan, metrics: Metrics) -> None:
        """Counts a step as done."""


def run_stage(stage: Stage, learner: Learner, sampler: Sampler, supervisor: Supervisor) -> None:
    while supervisor.goes_on():
        step = supervisor.step + 1
        with Stopwatch() as idle:
            batch = stage.source.batch(step)
        supervisor.before_update(batch)
        with Stopwatch() as updating:
            plan = stage.objective.plan(batch.groups)
            metrics = learner.update(stage.objective, plan.targets, stage.rates(step), supervisor.tell)
            plan = plan.with_advantages(metrics.pop("advantages", None))
        with Stopwatch() as sending:
            metrics |= sampler.load(learner.weights() if metrics["optimizer_steps"] else {}, step) or {}
        stage.source.trained(step)
        times = {"idle": idle, "update": updating, "weights": sending}
        supervisor.record(batch, plan, metrics | {f"seconds_{name}": t.seconds for name, t in times.items()})
