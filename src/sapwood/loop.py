"""The training loop. Every algorithm, policy and machine runs through it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from sapwood.engines.base import Sampler
from sapwood.protocols import Batch, Learner, LearningRates, Metrics, Objective, Plan, Source
from sapwood.utils.stopwatch import Stopwatch


@dataclass(frozen=True)
class Stage:
    """What one stage of a run trains on, and how."""

    source: Source
    objective: Objective
    learning_rates: Callable[[int], LearningRates | float]


class Supervisor(Protocol):
    """Does everything around learning: records, evaluation, checkpoints, callbacks and stopping."""

    @property
    def step(self) -> int:
        """The number of steps that are done."""

    def should_continue(self) -> bool:
        """Evaluates and saves if that is due. Returning False ends the stage, and raising stops the run."""

    def before_update(self, batch: Batch) -> None:
        """Marks the start of an update. Until `record`, the weights are between steps and cannot be saved."""

    def emit(self, event: str, **details: Any) -> None:
        """Passes an event from within the step to the user's callbacks."""

    def record(self, batch: Batch, plan: Plan, metrics: Metrics) -> None:
        """Writes the step's records, and counts the step as done."""


def run_stage(stage: Stage, learner: Learner, sampler: Sampler, supervisor: Supervisor) -> None:
    while supervisor.should_continue():
        step = supervisor.step + 1
        with Stopwatch() as waiting:
            batch = stage.source.batch(step)
        supervisor.before_update(batch)

        with Stopwatch() as updating:
            plan = stage.objective.plan(batch.groups)
            rates = stage.learning_rates(step)
            metrics = learner.update(stage.objective, plan.targets, rates, supervisor.emit)
            plan = plan.with_advantages(metrics.pop("advantages", None))

        with Stopwatch() as sending:
            new_weights = learner.weights() if metrics["optimizer_steps"] else {}
            metrics |= sampler.load(new_weights, step) or {}

        stage.source.trained(step)
        metrics["seconds_idle"] = waiting.seconds
        metrics["seconds_update"] = updating.seconds
        metrics["seconds_weights"] = sending.seconds
        supervisor.record(batch, plan, metrics)
