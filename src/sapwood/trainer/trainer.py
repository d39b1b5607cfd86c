"""Runs a recipe from start to end: checks the input, starts or resumes, trains each stage, and exports."""

import contextlib
import shlex
import time
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from sapwood.config.recipe import Recipe
from sapwood.config.record import to_toml
from sapwood.errors import BadInput, BudgetReached, Diverged, RunFailed
from sapwood.loop import Stage, run_stage
from sapwood.protocols import NOT_FINITE, Metrics
from sapwood.runs import files
from sapwood.runs.checkpoints import Checkpoints, whole_folder
from sapwood.runs.folder import RunFolder
from sapwood.runs.hashes import hash_files
from sapwood.runs.health import Watcher
from sapwood.runs.journal import Journal, best_step
from sapwood.runs.sinks import check_sinks, open_sinks
from sapwood.runs.terminal import Terminal
from sapwood.settings import nearest
from sapwood.trainer.callbacks import CallbackList
from sapwood.trainer.changes import change_kinds
from sapwood.trainer.divergence import discard_diverged
from sapwood.trainer.inputs import naming_stage
from sapwood.trainer.model_card import add_card_and_deployment_files
from sapwood.trainer.position import StagePosition
from sapwood.trainer.resume import FolderAction, FolderState, decide
from sapwood.trainer.resume_notices import freely_changed_settings, resume_warnings
from sapwood.trainer.stages import Stages
from sapwood.trainer.state import RunState
from sapwood.trainer.stopping import Clock, Signals
from sapwood.trainer.summary import Run, result_lines, summarise
from sapwood.trainer.watchdog import watched
from sapwood.utils.output import forgiving_output

if TYPE_CHECKING:
    from sapwood.trainer.runtime import StageRuntime
    from sapwood.trainer.supervisor import StageSupervisor


def train_recipe(recipe: Recipe) -> Run:
    with forgiving_output("stdout", "stderr"), watched(recipe.budget.minutes), ExitStack() as stack:
        return Trainer(recipe, stack).train()


def check_output(recipe: Recipe) -> RunFolder:
    """Checks the settings that say where a run is written, and returns its folder. It writes nothing."""
    assert recipe.out is not None
    for kind in recipe.accept_changes:
        if kind not in change_kinds():
            raise BadInput(f"accept_changes: unknown kind `{kind}`; {nearest(kind, change_kinds())}")
    check_sinks(recipe.log)
    folder = RunFolder(Path(recipe.out))
    folder.look()  # This refuses a folder that holds something other than a run.
    return folder


class Trainer:
    """Owns one run. It carries out what `resume.decide` returns, and ends the run well however it stops."""

    _run: RunState
    _supervisor: "StageSupervisor"

    def __init__(self, recipe: Recipe, stack: ExitStack) -> None:
        """Refuses bad input, with the cheapest checks first. It writes nothing, and loads no weights."""
        self._started, self._stack = time.monotonic(), stack
        self._terminal = Terminal()
        stack.callback(self._terminal.close)
        self._folder = check_output(recipe)
        self._checkpoints = Checkpoints(self._folder.path)
        stack.callback(self._folder.unlock)
        if is_taken := self._folder.look() is not None:
            self._folder.lock()

        self._stages = Stages(recipe, self._terminal, stack)
        self._recipe = self._stages.recipe
        self._background, self._ledger = self._stages.inputs[0].background, self._stages.inputs[0].ledger
        path = self._folder.path
        self._found = FolderState.read(self._folder, self._terminal.warn) if is_taken else FolderState(path)
        self._plan = self._stages.plan(self._found.manifest)
        self._manifest = dict(self._plan.manifest)
        self._decision = decide(self._found, self._plan)

    @property
    def _runtime(self) -> "StageRuntime":
        return self._stages.runtimes[self._run.position.stage]

    def train(self) -> Run:
        if self._decision.action is FolderAction.REPORT:
            assert self._found.summary is not None
            self._terminal.say(self._decision.message)
            return self._report(self._found.summary)

        # The model loads before anything is written, so a model that cannot load leaves no folder behind.
        self._start_runtime(self._decision.position, self._found.step)
        if self._found.manifest is None:
            self._folder.lock()
            if self._folder.look() is not None:
                raise BadInput(f"out: another process has started a run in {self._folder.path}")
        with Signals() as signals:
            self._run = self._open_run(signals)
            self._enter_stage()
            try:
                return self._finish(self._train_stages())
            except Diverged as cause:
                error = discard_diverged(self._run, cause)
                self._abort(error)
                raise error from None
            except BaseException as other_error:
                self._abort(other_error)
                raise

    def _start_runtime(self, position: StagePosition, step: int) -> None:
        """Loads the model of the stage at `position`, with the weights and the optimizer of `step`."""
        runtime, start, checkpoints = self._stages.runtimes[position.stage], position.start, self._checkpoints
        if start and (problems := checkpoints.damage(start)):
            raise BadInput(f"{checkpoints.path(start)}: this stage began with it, but {'; '.join(problems)}")
        with naming_stage(self._recipe, position.stage):
            runtime.start(checkpoints.path(start) if start else None)
        for number, inputs in enumerate(self._stages.inputs):
            with naming_stage(self._recipe, number):
                runtime.check_freeze(inputs.recipe)
        if step > start:
            runtime.learner.load(checkpoints.path(step))
        if step:
            runtime.sampler.load(runtime.learner.weights(), step)

    def _open_run(self, signals: Signals) -> RunState:
        """Drops any records that come after the checkpoint, and writes the manifest and the recipe."""
        folder, position, step = self._folder, self._decision.position, self._found.step
        if (earlier := self._found.manifest) is not None:
            self._manifest |= {key: earlier[key] for key in ("export", "export_step") if key in earlier}
            self._manifest["accepted_changes"] = earlier["accepted_changes"] + [
                {"step": step, "kind": kind, "change": change}
                for kind, change in self._decision.accepted_changes.items()
            ]
            folder.rewind(-1 if self._decision.action is FolderAction.START else step, position.stage)
            files.write_lines(folder.path / "stages.jsonl", position.ends)
        self._manifest["hardware"] = self._stages.runtimes[position.stage].facts
        folder.write_json("manifest.json", self._manifest)
        changed_settings = freely_changed_settings(self._found, self._recipe) if step else []
        files.write_whole(folder.path / "recipe.toml", to_toml(self._recipe))
        self._ledger.open(folder.path / "ledger.jsonl")
        sinks = open_sinks(self._recipe.log, folder.path, step)
        for sink in sinks:
            self._stack.callback(sink.close)
        journal, clock = Journal(folder, self._terminal, sinks), Clock(self._ledger, self._started)
        if changed_settings:
            self._terminal.say(f"Since the run last trained, {', '.join(changed_settings)}.")
        warnings = [
            *resume_warnings(self._found, self._manifest, self._stages.runtimes[position.stage].recipe)
        ]
        warnings += [
            f"{change} since the run last trained." for change in self._plan.changed_data_of_files if step
        ]
        if warnings:
            journal.warn(step, [("resume", " ".join(warnings))], always=True)
        return RunState(
            folder,
            self._checkpoints,
            journal,
            signals,
            clock,
            self._note_user_state,
            position,
            step,
            saved_step=step,
        )

    def _note_user_state(self) -> None:
        record = self._stages.user_data.record()
        if record != self._manifest["user_data"]:
            self._manifest["user_data"] = record
            self._folder.write_json("manifest.json", self._manifest)

    def _enter_stage(self) -> None:
        from sapwood.trainer.supervisor import StageSupervisor  # This imports torch.

        run, runtime = self._run, self._runtime
        stage, start, inputs = run.position.stage, run.position.start, runtime.inputs
        branchers = [inputs.brancher] if inputs.brancher else []
        watchers: list[Watcher] = [*branchers, runtime.algorithm, *inputs.scorer.rewards.values()]
        run.journal.begin_stage(stage, start + sum(self._plan.stage_steps[stage:]), watchers)

        saved = self._checkpoints.state(run.step) if run.step > start else {}
        runtime.step_size.restore(saved.get("step_size", {}))
        callbacks = CallbackList(self._stages.callbacks[stage], self._folder.path, stage)
        # A callback's wish to stop outlasts an interruption, unless the user has changed `steps` since.
        earlier = self._found.manifest
        same_steps = earlier is not None and earlier["steps"] == self._manifest["steps"]
        callbacks.wants_stop = bool(saved.get("stopping")) and same_steps
        self._supervisor = StageSupervisor(run, runtime, callbacks, saved.get("source"))

        self._write_summary("running", None)
        self._terminal.say(self._opening_line())
        # Later stages' warnings are given now too, such as of a held-out task that this one will train on.
        warnings = [warning for stage_inputs in self._stages.inputs for warning in stage_inputs.warnings]
        distinct = dict.fromkeys([*warnings, *runtime.notices])
        run.journal.warn(run.step, [(f"setup_{number}", text) for number, text in enumerate(distinct)])

    def _opening_line(self) -> str:
        run, runtime = self._run, self._runtime
        stage, facts, data = run.position.stage, runtime.facts, runtime.inputs.data
        opening = f"Resuming at step {run.step}" if run.step > run.position.start else "Training"
        if self._recipe.stages:
            opening += (
                f" (stage {self._recipe.stage_names[stage] or stage}, {self._manifest['algorithms'][stage]})"
            )
        critic = " and a critic" if runtime.algorithm.needs_critic else ""
        return (
            f"{opening}: {self._manifest['model']['name']} on {facts['device']} in {facts['precision']}, "
            f"{facts['trainable']:,} trainable weights{critic}, {len(data.tasks.train):,} tasks and "
            f"{len(data.held_out_tasks):,} held out. "
            f"Watch it with: sapwood view {shlex.quote(str(self._folder.path))}"
        )

    def _train_stages(self) -> str | None:
        """Trains this stage and all later ones. Returns the budget's cap that cut them short, if one did."""
        while (cap := self._train_stage()) is None:
            if self._run.position.stage == len(self._plan.stage_steps) - 1:
                return None
            # The next stage loads the model afresh, from the checkpoint with which this one has ended.
            self._supervisor.charge("stage")
            self._runtime.close()
            self._run.position = StagePosition(self._folder.lines("stages.jsonl"))
            self._start_runtime(self._run.position, self._run.step)
            self._enter_stage()
        return cap

    def _train_stage(self) -> str | None:
        """Runs the loop, and then saves and evaluates. Returns the cap that cut the stage short, if any."""
        run, runtime, supervisor = self._run, self._runtime, self._supervisor
        start, cap = run.position.start, None
        stage = Stage(supervisor.source, runtime.algorithm, lambda step: runtime.learning_rates(step - start))
        supervisor.callbacks.emit("stage_start", run.step)
        try:
            run_stage(stage, runtime.learner, runtime.sampler, supervisor)
        except BudgetReached as reached:
            cap = str(reached)
        self._background.cancel_all()
        supervisor.save()
        try:
            supervisor.evaluate_last()
        except BudgetReached as reached:
            cap = cap or str(reached)
            self._terminal.warn(f"The last evaluation did not fit the budget: {reached}.")
        supervisor.prune_checkpoints()
        if cap is None:
            self._folder.append("stages.jsonl", {"step": run.step, "stopped_by": supervisor.stopped_by})
            if supervisor.stopped_by != "steps":
                self._terminal.say(f"The stage stopped early, at step {run.step}: {supervisor.stopped_by}.")
        summary = self._summary("budget" if cap else "finished", cap)
        supervisor.callbacks.emit("stage_end", run.step, metrics=summary["stages"][run.position.stage])
        return cap

    def _finish(self, cap: str | None) -> Run:
        """Exports the model, and writes the summary."""
        run, runtime = self._run, self._runtime
        with whole_folder(self._folder.path / "model") as export:
            runtime.learner.export(export)
            add_card_and_deployment_files(
                export, runtime.spec, self._recipe, self._folder, run.position.stage, run.step
            )
            hashes = hash_files(export)
        self._manifest |= {
            "export": hashes,
            "export_step": run.step,
            "user_data": self._stages.user_data.record(),
        }
        self._folder.write_json("manifest.json", self._manifest)
        run.untested_since = None  # The export has been loaded again and gave finite logits.
        self._supervisor.prune_checkpoints()
        self._warn_of_skipped_steps()
        self._supervisor.charge("finish")
        if self._ledger.account.open:
            raise RunFailed(f"the run ended with {len(self._ledger.account.open)} reservations still open")
        summary = self._write_summary("budget" if cap else "finished", cap)
        callbacks = CallbackList(self._stages.all_callbacks, self._folder.path, run.position.stage)
        callbacks.emit("train_end", run.step, metrics=summary)
        return self._report(summary)

    def _warn_of_skipped_steps(self) -> None:
        """Keeps a run that made few updates or none from looking like a success."""
        steps = self._folder.lines("metrics.jsonl")
        skipped = [step for step in steps if not step["optimizer_steps"]]
        failed = sum(step["reward"] is None or step["skipped"] == NOT_FINITE for step in skipped)
        if len(skipped) == len(steps) > 0:
            message = f"None of the {len(steps)} steps made an update, so the model is as it was."
        elif failed:
            message = (
                f"{failed} of {len(steps)} steps were skipped, since nothing was scored or {NOT_FINITE}."
            )
        else:
            return
        self._run.journal.warn(self._run.step, [("skipped", message)], always=True)

    def _abort(self, error: BaseException) -> None:
        """Saves what it can of a run that has stopped. A full disk here must not hide the first error."""
        self._background.cancel_all()
        status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
        with contextlib.suppress(OSError, RunFailed):
            # A retry must repeat the steps that failed, and must not begin with diverged weights.
            is_worth_saving = status == "interrupted" or not self._run.last_step_failed
            if self._run.can_save and is_worth_saving and not isinstance(error, OSError | Diverged):
                self._supervisor.save()
                if status == "interrupted":  # After a failure, the latest weights may be its cause.
                    self._run.untested_since = None
                    self._supervisor.prune_checkpoints()
        with contextlib.suppress(OSError):
            self._note_user_state()
        with contextlib.suppress(RunFailed):
            self._supervisor.charge(status)
        with contextlib.suppress(OSError):
            self._write_summary(status, f"{type(error).__name__}: {error}" if status == "failed" else None)
        self._terminal.close()
        if saved := self._checkpoints.steps():
            command = "That" if isinstance(error, Diverged) else "The same command"
            self._terminal.say(f"{command} resumes from step {saved[-1]}.")

    def _summary(self, status: str, reason: str | None) -> Metrics:
        evals, ends = self._run.journal.evals, self._folder.lines("stages.jsonl")
        spent, names = self._ledger.account.spent, self._recipe.stage_names
        summary = summarise(status, reason, self._run.step, evals, spent, ends, names)
        return summary | {"best_step": best_step(evals)}

    def _write_summary(self, status: str, reason: str | None) -> Metrics:
        summary = self._summary(status, reason)
        self._folder.write_json("summary.json", summary)
        return summary

    def _report(self, summary: Metrics) -> Run:
        """Prints the results, and returns the run."""
        self._terminal.close()
        run = Run(self._folder.path, summary)
        ending = "Finished" if run.status == "finished" else f"Stopped at a cap ({summary['reason']})"
        steps = "1 step" if summary["steps"] == 1 else f"{summary['steps']} steps"
        self._terminal.say(f"{ending} after {steps}. The model is in {run.model_path}", "bold")
        for line in result_lines(summary, self._folder.lines("evals.jsonl")):
            self._terminal.say(line)
        return run
