"""The one loop. Every algorithm, policy and machine runs through it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from sapwood.engines.base import Sampler
from sapwood.seams import Batch, Learner, Metrics, Objective, Plan, Source
from sapwood.stopwatch import Stopwatch


@dataclass(frozen=True)
class Stage:
    source: Source
    objective: Objective
    steps: int
    rate_factor: Callable[[int], float]


class Supervisor(Protocol):
    """All that surrounds learning: records, evaluation, checkpoints, and reasons to stop."""

    step: int  # how many are done

    def between_steps(self) -> None:
        """Evaluates and saves if that is due. Raises to stop the run."""

    def before_update(self) -> None:
        """From here until `record`, the weights belong to no step, and must not be saved."""

    def record(self, batch: Batch, plan: Plan, metrics: Metrics) -> None:
        """Counts a step as done."""


def run_stage(stage: Stage, learner: Learner, sampler: Sampler, supervisor: Supervisor) -> None:
    while supervisor.step < stage.steps:
        supervisor.between_steps()
        step = supervisor.step + 1
        with Stopwatch() as idle:
            batch = stage.source.batch(step)
        supervisor.before_update()
        with Stopwatch() as updating:
            plan = stage.objective.plan(batch.groups)
            metrics = learner.update(stage.objective, plan.targets, stage.rate_factor(step))
        with Stopwatch() as sending:
            metrics |= sampler.load(learner.weights() if metrics["optimizer_steps"] else {}, step) or {}
        stage.source.trained(step)
        times = {"idle": idle, "update": updating, "weights": sending}
        supervisor.record(batch, plan, metrics | {f"seconds_{name}": t.seconds for name, t in times.items()})
