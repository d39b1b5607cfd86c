"""Around the loop: records each step, evaluates, saves, and stops a run that cannot go on."""

import json
import time
from collections.abc import Callable
from typing import Any

from sapwood.errors import RunFailed
from sapwood.learner.local import NOT_FINITE
from sapwood.policies.learners import critic_name
from sapwood.protocols import Batch, Metrics, Plan, Source
from sapwood.runs.checkpoints import Checkpoints
from sapwood.runs.files import to_json
from sapwood.runs.folder import RunFolder
from sapwood.runs.journal import Journal, best_step, of_stage, why_unscored
from sapwood.runs.records import episode_records, step_metrics
from sapwood.trainer.callbacks import CallbackList
from sapwood.trainer.evaluation import evaluate, worst_cost
from sapwood.trainer.inputs import StageInputs
from sapwood.trainer.position import StagePosition, early_stop
from sapwood.trainer.runtime import StageRuntime
from sapwood.trainer.stopping import Clock, Signals
from sapwood.utils.seeds import keyed_seed, seed_global_generators

_PATIENCE = 3  # steps in a row
_MARGIN = 1.5  # on times that are estimated from earlier ones


class RunSupervisor:
    source: Source

    def __init__(
        self,
        inputs: StageInputs,
        machine: StageRuntime,
        folder: RunFolder,
        journal: Journal,
        signals: Signals,
        clock: Clock,
        audience: CallbackList,
        progress: StagePosition,
        step: int,
    ) -> None:
        self._inputs, self._machine, self._folder, self._journal = inputs, machine, folder, journal
        self._signals, self._clock, self._ledger = signals, clock, inputs.ledger
        self._recipe, self._checkpoints = machine.recipe, Checkpoints(folder.path)
        self.audience, self._stage, self._start = audience, progress.stage, progress.start
        self.last_step = progress.start + self._recipe.steps
        self.stopped_by = "steps"
        self.step = self._saved = step
        self.can_save = True  # the weights, the source and the records are all those of `step`
        self.seconds_to_write = 0.0  # a checkpoint and the export
        self._passes = 0
        self._step_ended = time.perf_counter()
        self._ledger.kept = worst_cost(inputs, machine.player.longest_episode)

    def check(self) -> None:
        """Called all the while that the loop waits."""
        self._signals.check()
        self._clock.check()

    def goes_on(self) -> bool:
        if self.step >= self.last_step:
            return False
        self._plan_time()
        self.check()
        if self._is_due(self._recipe.eval.every) or self.step == self._start:
            started = time.perf_counter()
            self._evaluate(self.check)
            self._step_ended += time.perf_counter() - started
            self._plan_time()
        if (
            reason := "callback"
            if self.audience.wants_stop
            else early_stop(self._recipe.eval, self._journal.scores(), self._start)
        ):
            self.stopped_by = reason
            return False
        if self._is_due(self._recipe.checkpoint.every) or self.step == best_step(self._journal.evals):
            self.save()
            self.prune()
        self.check()
        self._prepare_user_code()
        self.tell("step_start")
        return True

    def tell(self, what: str, **details: Any) -> None:
        self.audience.tell(what, self.step + 1, **details)

    def _prepare_user_code(self) -> None:
        self._inputs.set_step(self.step - self._start)
        seed_global_generators(keyed_seed(self._recipe.seed, "global", self.step))

    def _is_due(self, every: int) -> bool:
        return every > 0 and (self.step - self._start) % every == 0

    def _plan_time(self) -> None:
        evaluation = {score["set"]: score["seconds"] for score in self._journal.evals}
        update = max((step["seconds_update"] for step in self._journal.recent), default=0)
        self._clock.seconds_to_finish = _MARGIN * (sum(evaluation.values()) + update + self.seconds_to_write)

    def _evaluate(self, check: Callable[[], None]) -> None:
        for name in self._inputs.tasks.held_out:
            done = {
                (one["step"], one["set"], one["basis"]) for one in of_stage(self._journal.evals, self._stage)
            }
            if (self.step, name, self._inputs.basis(name)) not in done:
                self._prepare_user_code()
                line = self._journal.write_eval(
                    self.step, name, *evaluate(self._inputs, self._machine, name, check)
                )
                self.audience.tell("evaluation", self.step, metrics=line)

    def evaluate_last(self) -> None:
        self._inputs.background.cancel_all()
        self._ledger.kept, self._clock.seconds_to_finish = {}, self.seconds_to_write
        self._evaluate(self.check)

    def before_update(self, batch: Batch) -> None:
        if self.audience.hears("episode") or self.audience.hears("reward"):
            for record in episode_records(self.step + 1, [*batch.groups, *batch.discarded]):
                episode = json.loads(to_json(record))
                self.tell("episode", episode=episode)
                if episode["reward"] is not None:
                    self.tell(
                        "reward", episode=episode, metrics={key: episode[key] for key in ("reward", "parts")}
                    )
        self.can_save = False

    def record(self, batch: Batch, plan: Plan, metrics: Metrics) -> None:
        now = time.perf_counter()
        line = step_metrics(self.step + 1, self._stage, batch) | plan.metrics | metrics
        line["seconds"] = now - self._step_ended
        self._step_ended = now
        self.charge("step", metrics["update_passes"], metrics["optimizer_steps"])
        self._journal.write_step(line, batch, plan)
        self.step, self.can_save = self.step + 1, True
        self.audience.tell("step_end", self.step, metrics=line)
        recent = list(self._journal.recent)[-_PATIENCE:]
        if len(recent) == _PATIENCE and all(step["skipped"] == NOT_FINITE for step in recent):
            raise RunFailed(
                f"{NOT_FINITE} for {_PATIENCE} steps in a row. Lower optimizer.lr, or check the rewards' size"
            )
        if (
            line["unscored"]
            and all(step["reward"] is None for step in recent)
            and len(recent) >= min(_PATIENCE, self._recipe.steps)
        ):
            raise RunFailed(
                f"no episode could be scored for {len(recent)} steps in a row. {why_unscored(batch.groups)}"
            )

    def charge(self, what: str, update_passes: int = 0, optimizer_steps: int = 0) -> None:
        sampling_passes, self._passes = (
            self._machine.forward_passes - self._passes,
            self._machine.forward_passes,
        )
        counts = {"forward_passes": sampling_passes + update_passes, "optimizer_steps": optimizer_steps}
        self._ledger.spend(what, counts | self._clock.unrecorded())

    def save(self) -> None:
        if self.step != self._saved:
            self._folder.flush()
            state: dict[str, Any] = {"source": self.source.state(), "stopping": self.audience.wants_stop}
            state["critic"] = critic_name(self._recipe)
            self._checkpoints.save(self.step, self._machine.learner.save, state)
            self._saved = self.step

    def prune(self) -> None:
        whole = [step for step in self._checkpoints.steps() if step <= self._saved]
        latest = whole[-self._recipe.checkpoint.keep :]
        self._checkpoints.keep_only({*latest, self._start, best_step(self._journal.evals)})
