"""Does the work around the loop: records each step, evaluates, saves, and stops a run that cannot go on."""

import json
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sapwood.errors import Diverged, RunFailed
from sapwood.protocols import NOT_FINITE, Batch, Metrics, Plan
from sapwood.runs.files import to_json
from sapwood.runs.journal import best_step, of_stage, why_unscored
from sapwood.runs.records import episode_records, step_metrics
from sapwood.trainer.callbacks import CallbackList
from sapwood.trainer.divergence import fail_if_diverged
from sapwood.trainer.evaluation import evaluate_sets, worst_cost
from sapwood.trainer.movement import MovementCheck
from sapwood.trainer.position import early_stop
from sapwood.trainer.runtime import StageRuntime
from sapwood.trainer.state import RunState
from sapwood.utils.seeds import keyed_seed, seed_global_generators

_PATIENCE = 3  # How many steps in a row must fail before the run is stopped.
_MARGIN = 1.5  # A factor on times that are estimated from earlier ones.
_WRITE_BYTES_PER_SECOND = 100e6


class StageSupervisor:
    """The loop's `Supervisor` for one stage, whose runtime has been started."""

    def __init__(
        self,
        run: RunState,
        runtime: StageRuntime,
        callbacks: CallbackList,
        source_state: Mapping[str, Any] | None,
    ) -> None:
        self._run, self._runtime, self.callbacks = run, runtime, callbacks
        self._inputs, self._recipe, self._ledger = runtime.inputs, runtime.recipe, runtime.inputs.ledger
        self._stage, self._start = run.position.stage, run.position.start
        self.stopped_by = "steps"
        self._charged_passes = 0
        self._movement = MovementCheck(runtime, self._start)
        self._last_step_ended = time.perf_counter()
        # The budget keeps enough back for the last evaluation.
        self._ledger.kept = worst_cost(self._inputs, runtime.player.longest_episode)
        checkpoint_and_export_bytes = 8 * runtime.facts["parameters"] + 12 * runtime.facts["trainable"]
        self._seconds_to_write = 1 + checkpoint_and_export_bytes / _WRITE_BYTES_PER_SECOND
        seed = keyed_seed(self._recipe.seed, "stage", self._stage) if self._stage else self._recipe.seed
        self.source = runtime.source(seed, source_state, self._start, self.check_stop)

    @property
    def step(self) -> int:
        return self._run.step

    def check_stop(self) -> None:
        """Raises after Ctrl-C, or when the time is nearly up. It is called often while the loop waits."""
        self._run.signals.check()
        self._run.clock.check()

    def should_continue(self) -> bool:
        if self.step >= self._start + self._recipe.steps:
            return False
        self._reserve_time_to_finish()
        self.check_stop()
        if self._is_due(self._recipe.eval.every) or self.step == self._start:
            started = time.perf_counter()
            self._evaluate()
            self._last_step_ended += time.perf_counter() - started  # A step's time leaves out evaluation.
            self._reserve_time_to_finish()
        if reason := self._reason_to_stop_early():
            self.stopped_by = reason
            return False
        is_due = self._is_due(self._recipe.checkpoint.every) or self.step == best_step(
            self._run.journal.evals
        )
        if is_due and not self._run.last_step_failed:
            self.save()
            self.prune_checkpoints()
        self.check_stop()
        self._prepare_user_code()
        self.emit("step_start")
        return True

    def emit(self, event: str, **details: Any) -> None:
        self.callbacks.emit(event, self.step + 1, **details)

    def before_update(self, batch: Batch) -> None:
        fail_if_diverged(batch.groups)
        if self._is_unscored(batch) and not self._run.last_step_failed:
            self.save()  # If the reward stays down, a retry begins here and uses up no steps.
        if self.callbacks.listens_to("episode") or self.callbacks.listens_to("reward"):
            for record in episode_records(self.step + 1, [*batch.groups, *batch.discarded]):
                episode = json.loads(to_json(record))
                self.emit("episode", episode=episode)
                if episode["reward"] is not None:
                    metrics = {"reward": episode["reward"], "parts": episode["parts"]}
                    self.emit("reward", episode=episode, metrics=metrics)
        self._run.can_save = False

    def record(self, batch: Batch, plan: Plan, metrics: Metrics) -> None:
        now = time.perf_counter()
        if teacher_scores := metrics.pop("teacher_scores", None):
            plan = replace(plan, marked_replies=self._runtime.mark_replies(plan.targets, teacher_scores))
            self._ledger.spend("step", {"teacher_passes": metrics["teacher_passes"]})
        line = step_metrics(self.step + 1, self._stage, batch) | plan.metrics | metrics
        line["seconds"] = now - self._last_step_ended
        self._last_step_ended = now
        self.charge("step", metrics["update_passes"], metrics["optimizer_steps"])
        if self.step == self._start:
            self._run.note_user_state()
        self._run.journal.write_step(line, batch, plan)
        self._warn_of_abandoned_calls()
        self._run.step += 1
        self._run.can_save = True
        self._run.last_step_failed = self._is_unscored(batch) or metrics["skipped"] == NOT_FINITE
        if metrics["optimizer_steps"] and metrics["skipped"] != NOT_FINITE:
            self._run.untested_since = self.step
            if self._run.saved_step == self.step - 1:  # That checkpoint's weights have now been trained on.
                self.prune_checkpoints()
        if metrics["skipped"] == NOT_FINITE:
            self._run.journal.warn(self.step, [("skipped", f"Step {self.step} was skipped: {NOT_FINITE}.")])
        self._run.journal.warn(self.step, self._movement.after_update(self.step, plan, metrics))
        self.callbacks.emit("step_end", self.step, metrics=line)
        self._fail_if_stuck(batch)

    def evaluate_last(self) -> None:
        """Evaluates at the end of the stage, with the part of the budget that was kept back for it."""
        self._inputs.background.cancel_all()
        self._ledger.kept = {}
        self._run.clock.seconds_to_finish = self._seconds_to_write
        self._evaluate()

    def charge(self, purpose: str, update_passes: int = 0, optimizer_steps: int = 0) -> None:
        """Enters in the ledger the forward passes and the time since the last charge."""
        sampled_so_far = self._runtime.forward_passes
        passes = sampled_so_far - self._charged_passes + update_passes
        self._charged_passes = sampled_so_far
        counts = {"forward_passes": passes, "optimizer_steps": optimizer_steps}
        self._ledger.spend(purpose, counts | self._run.clock.take_unrecorded())

    def save(self) -> None:
        """Writes a checkpoint, unless this step has one."""
        if self.step == self._run.saved_step:
            return
        self._run.note_user_state()
        self._run.folder.flush()
        state = {
            "source": self.source.state(),
            "stopping": self.callbacks.wants_stop,
            "step_size": self._runtime.step_size.state(),
            "critic": self._recipe.critic_name,
        }
        self._run.checkpoints.save(self.step, self._runtime.learner.save, state)
        self._run.saved_step = self.step

    def prune_checkpoints(self) -> None:
        """Keeps the latest checkpoints, the best one, and the one with which the stage began.

        Until the latest weights have proved usable, it also keeps the last checkpoint from before them.
        """
        checkpoints, untested_since = self._run.checkpoints, self._run.untested_since
        saved = [step for step in checkpoints.steps() if step <= self._run.saved_step]
        latest = saved[-self._recipe.checkpoint.keep :]
        fallback = max((step for step in saved if step < (untested_since or 0)), default=None)
        checkpoints.keep_only({*latest, fallback, self._start, best_step(self._run.journal.evals)})

    def _reason_to_stop_early(self) -> str | None:
        if self.callbacks.wants_stop:
            return "callback"
        return early_stop(self._recipe.eval, self._run.journal.scores(), self._start)

    def _prepare_user_code(self) -> None:
        """Seeds the global generators by the step, so that rewards which use them repeat after a resume."""
        self._inputs.set_step(self.step - self._start)
        seed_global_generators(keyed_seed(self._recipe.seed, "global", self.step))

    def _is_due(self, every: int) -> bool:
        return every > 0 and (self.step - self._start) % every == 0

    def _reserve_time_to_finish(self) -> None:
        """Tells the clock how long one more update, the last evaluation and the export would take."""
        journal = self._run.journal
        evaluating = sum({score["set"]: score["seconds"] for score in journal.evals}.values())
        updating = max((step["seconds_update"] for step in journal.recent), default=0)
        self._run.clock.seconds_to_finish = _MARGIN * (evaluating + updating + self._seconds_to_write)

    def _evaluate(self) -> None:
        """Evaluates each held-out set that has no score yet at this step."""
        journal = self._run.journal
        done = {
            (score["step"], score["set"], score["basis"]) for score in of_stage(journal.evals, self._stage)
        }
        due = [
            name
            for name in self._inputs.tasks.held_out
            if (self.step, name, self._inputs.basis(name)) not in done
        ]
        sets = evaluate_sets(self._runtime, due, self.check_stop, before_each=self._prepare_user_code)
        for name, groups, score in sets:
            line = journal.write_eval(self.step, name, groups, score, self._inputs.rows_by_value[name])
            self.callbacks.emit("evaluation", self.step, metrics=line)

    def _warn_of_abandoned_calls(self) -> None:
        if names := self._inputs.background.leftovers.unstoppable():
            message = (
                f"{len(names)} calls of `{names[0]}` ran out of time and cannot be stopped. If they are "
                "still computing, they slow the run down. Give that code a time limit of its own."
            )
            self._run.journal.warn(self.step + 1, [("abandoned", message)])

    def _fail_if_stuck(self, batch: Batch) -> None:
        recent = list(self._run.journal.recent)[-_PATIENCE:]
        if len(recent) == _PATIENCE and all(step["skipped"] == NOT_FINITE for step in recent):
            raise Diverged(f"{NOT_FINITE} for {_PATIENCE} steps in a row")
        none_scored = recent[-1]["unscored"] and all(step["reward"] is None for step in recent)
        if none_scored and len(recent) >= min(_PATIENCE, self._recipe.steps):
            raise RunFailed(
                f"no episode could be scored for {len(recent)} steps in a row. {why_unscored(batch.groups)}"
            )

    def _is_unscored(self, batch: Batch) -> bool:
        """Whether the rewards or the environment failed on every episode. A demonstration needs no score."""
        rewards = [episode.reward for group in batch.groups for episode in group.episodes]
        return not self._inputs.data.origin.is_offline and all(reward is None for reward in rewards)
