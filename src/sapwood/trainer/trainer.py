"""A run from start to end: check the input, start or resume, loop, and finish however it stopped."""

import contextlib
import time
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sapwood.config.recipe import Recipe
from sapwood.config.record import to_toml
from sapwood.errors import BadInput, BudgetReached, RunFailed
from sapwood.loop import Stage, run_stage
from sapwood.runs import files
from sapwood.runs.checkpoints import Checkpoints, whole_folder
from sapwood.runs.folder import RunFolder
from sapwood.runs.hashes import additions, differences, hash_files
from sapwood.runs.journal import MAIN_SET, Journal, best_step, of_stage, recorded_tools
from sapwood.runs.sinks import check_sinks, open_sinks
from sapwood.runs.terminal import Terminal
from sapwood.settings import nearest
from sapwood.trainer import provenance
from sapwood.trainer.callbacks import CallbackList
from sapwood.trainer.inputs import naming_stage
from sapwood.trainer.position import StagePosition, early_stop, making
from sapwood.trainer.stages import Stages
from sapwood.trainer.stopping import Clock, Signals
from sapwood.trainer.summary import Run, model_card, results, summarise
from sapwood.utils.seeds import keyed_seed

if TYPE_CHECKING:
    from sapwood.trainer.runtime import StageRuntime

_WRITE_BYTES_PER_SECOND = 100e6


def train_recipe(recipe: Recipe) -> Run:
    with ExitStack() as stack:
        return _Training(recipe, stack).run()


def check_folder(recipe: Recipe) -> RunFolder:
    assert recipe.out is not None
    for kind in recipe.accept_changes:
        if kind not in provenance.KINDS:
            raise BadInput(f"accept_changes: unknown kind `{kind}`; {nearest(kind, provenance.KINDS)}")
    check_sinks(recipe.log)
    folder = RunFolder(Path(recipe.out))
    folder.look()
    return folder


class _Training:
    def __init__(self, recipe: Recipe, stack: ExitStack) -> None:
        """Refuses bad input, the cheapest checks first. It writes nothing."""
        self.started, self.stack = time.monotonic(), stack
        self.terminal = Terminal()
        stack.callback(self.terminal.close)
        self.folder = check_folder(recipe)
        stack.callback(self.folder.unlock)
        self.earlier = self._claim() if self.folder.look() else None
        self.stages = Stages(recipe, self.terminal, stack)
        self.recipe, self.manifest = self.stages.recipe, self.stages.manifest()
        self.background, self.ledger = self.stages.inputs[0].background, self.stages.inputs[0].ledger
        self.checkpoints = Checkpoints(self.folder.path)
        self.step = self.checkpoints.latest(self.terminal.warn) or 0
        if self.earlier and not self.step and self.earlier.get("export_step"):
            raise BadInput(
                f"out: {self.folder.path} holds a trained model, and no checkpoint to go on from. "
                f"Set another `out`; to train it further, also set model={self.folder.path / 'model'}"
            )
        self.changes: dict[str, str] = {}
        if self.earlier and (self.step or self.folder.lines("metrics.jsonl")):
            stage = making(self.folder, self.step).stage
            self.changes = provenance.check_resume(self.earlier, self.manifest, self.recipe, stage)
        # With no checkpoint to go on from, what is on record holds only if nothing has changed.
        self.afresh = not self.step and (
            not self.earlier or bool(provenance.changes(self.earlier, self.manifest))
        )
        self.progress = (
            StagePosition([])
            if self.afresh
            else StagePosition.read(self.folder, self.step, self.stages.steps)
        )

    @property
    def machine(self) -> "StageRuntime":
        return self.stages.machines[self.progress.stage]

    def _claim(self) -> dict[str, Any] | None:
        self.folder.lock()
        return self.folder.look()

    def run(self) -> Run:
        if (ended := self._already_ended()) is not None:
            return ended
        self._protect_additions()
        self._start_machine()
        if self.earlier is None and self._claim() is not None:
            raise BadInput(f"out: another process has started a run in {self.folder.path}")
        with Signals() as self.signals:
            self._open()
            self._enter_stage()
            try:
                return self._finish(*self._train())
            except BaseException as error:
                self._abort(error)
                raise

    def _start_machine(self) -> None:
        machine, start = self.machine, self.progress.start
        if start and (problems := self.checkpoints.damage(start)):
            raise BadInput(
                f"{self.checkpoints.path(start)}: this stage began with it, but {'; '.join(problems)}"
            )
        with naming_stage(self.recipe, self.progress.stage):
            machine.start(self.checkpoints.path(start) if start else None)
        for number, inputs in enumerate(self.stages.inputs):
            with naming_stage(self.recipe, number):
                machine.check_freeze(inputs.recipe)
        if self.step > start:
            machine.learner.load(self.checkpoints.path(self.step))
        if self.step:
            machine.sampler.load(machine.learner.weights(), self.step)

    def _protect_additions(self) -> None:
        export, expected = self.folder.path / "model", (self.earlier or {}).get("export")
        if expected and (added := additions(export, expected)):
            raise BadInput(f"{export / added[0]}: the next export would remove it; move it elsewhere first")

    def _already_ended(self) -> Run | None:
        path, earlier = self.folder.path, self.earlier
        if not earlier or provenance.changes(earlier, self.manifest) or not (path / "summary.json").exists():
            return None
        summary = files.read_json(path / "summary.json")
        if summary["steps"] != self.step or differences(path / "model", earlier.get("export", {})):
            return None
        same_plan = all(earlier[key] == self.manifest[key] for key in ("budget", "steps"))
        if summary["status"] == "finished" and self._is_over(summary["stages"][-1].get("stopped_by")):
            key = f"stages.{self.progress.stage}.steps" if self.recipe.stages else "`steps`"
            early = summary["stages"][-1].get("stopped_by") in ("threshold", "plateau")
            advice = "Loosen its early stop" if early else f"Raise {key}"
            self.terminal.say(f"{path} has already finished. {advice} to train further.")
        elif summary["status"] == "budget" and same_plan:  # trying again would itself spend minutes
            self.terminal.say(f"{path} has already stopped at a cap. Raise it to train further.")
        else:
            return None
        return self._report(summary, self.folder.lines("evals.jsonl"))

    def _is_over(self, stopped_by: str | None) -> bool:
        recipe, evals = self.machine.recipe, of_stage(self.folder.lines("evals.jsonl"), self.progress.stage)
        return self.progress.stage == len(self.stages.steps) - 1 and bool(
            self.step == self.progress.start + recipe.steps
            or early_stop(
                recipe.eval, [score for score in evals if score["set"] == MAIN_SET], self.progress.start
            )
            or (stopped_by == "callback" and self._has_same_steps())
        )

    def _has_same_steps(self) -> bool:
        return self.earlier is not None and self.earlier["steps"] == self.manifest["steps"]

    def _open(self) -> None:
        folder = self.folder
        if self.earlier:
            self.manifest |= {
                key: self.earlier[key] for key in ("export", "export_step") if key in self.earlier
            }
            accepted = [
                {"step": self.step, "kind": kind, "change": text} for kind, text in self.changes.items()
            ]
            self.manifest["accepted_changes"] = self.earlier["accepted_changes"] + accepted
            folder.rewind(-1 if self.afresh else self.step, self.progress.stage)
            files.write_lines(folder.path / "stages.jsonl", self.progress.ends)
        self.manifest["hardware"] = self.machine.facts
        folder.write_json("manifest.json", self.manifest)
        files.write_whole(folder.path / "recipe.toml", to_toml(self.recipe))
        self.ledger.open(folder.path / "ledger.jsonl")
        sinks = open_sinks(self.recipe.log, folder.path, self.step)
        for sink in sinks:
            self.stack.callback(sink.close)
        self.journal = Journal(folder, self.terminal, sinks)
        self.clock = Clock(self.ledger, self.started)

    def _enter_stage(self) -> None:
        from sapwood.trainer.supervisor import RunSupervisor

        stage, start, machine = self.progress.stage, self.progress.start, self.machine
        inputs, state = (
            self.stages.inputs[stage],
            self.checkpoints.state(self.step) if self.step > start else {},
        )
        self.journal.begin_stage(stage, start + sum(self.stages.steps[stage:]))
        audience = CallbackList(self.stages.callbacks[stage], self.folder.path, stage)
        audience.wants_stop = bool(state.get("stopping")) and self._has_same_steps()
        self.supervisor = supervisor = RunSupervisor(
            inputs,
            machine,
            self.folder,
            self.journal,
            self.signals,
            self.clock,
            audience,
            self.progress,
            self.step,
        )
        seed = keyed_seed(self.recipe.seed, "stage", stage) if stage else self.recipe.seed
        supervisor.source = machine.source(seed, state.get("source"), supervisor.last_step, supervisor.check)
        sizes: Any = machine.facts
        supervisor.seconds_to_write = (
            1 + (8 * sizes["parameters"] + 12 * sizes["trainable"]) / _WRITE_BYTES_PER_SECOND
        )
        self._write_summary("running", None)
        opening = f"Resuming at step {self.step}" if self.step > start else "Training"
        critic = " and a critic" * machine.objective.needs_values
        if self.recipe.stages:
            opening += f" (stage {self.recipe.stage_names[stage] or stage}, {machine.recipe.algorithm.name})"
        self.terminal.say(
            f"{opening}: {self.manifest['model']['name']} on {sizes['device']} in {sizes['precision']}, "
            f"{sizes['trainable']:,} trainable weights{critic}, {len(inputs.tasks.train):,} tasks and "
            f"{sum(map(len, inputs.tasks.held_out.values())):,} held out. "
            f"Watch it with: sapwood view {self.folder.path}"
        )
        # Those of later stages too, such as a held-out task that this one is about to train on.
        notices = dict.fromkeys(
            [*(one for own in self.stages.inputs for one in own.warnings), *machine.notices]
        )
        self.journal.warn(self.step, [(f"setup_{number}", notice) for number, notice in enumerate(notices)])

    def _train(self) -> tuple[str, str | None]:
        """Each stage has a machine of its own, and takes the weights from the last one's checkpoint."""
        while (cap := self._run_stage()) is None:
            if self.progress.stage == len(self.stages.steps) - 1:
                return "finished", None
            self.supervisor.charge("stage")
            self.machine.close()
            self.progress, self.step = StagePosition(self.folder.lines("stages.jsonl")), self.supervisor.step
            self._start_machine()
            self._enter_stage()
        return "budget", cap

    def _run_stage(self) -> str | None:
        """Gives the cap that cut it short, if one did."""
        machine, supervisor, start, cap = self.machine, self.supervisor, self.progress.start, None
        stage = Stage(supervisor.source, machine.objective, lambda step: machine.rates(step - start))
        supervisor.audience.tell("stage_start", supervisor.step)
        try:
            run_stage(stage, machine.learner, machine.sampler, supervisor)
        except BudgetReached as reached:
            cap = str(reached)
        self.background.cancel_all()
        supervisor.save()
        try:
            supervisor.evaluate_last()
        except BudgetReached as reached:
            cap = cap or str(reached)
            self.terminal.warn(f"The last evaluation did not fit the budget: {reached}.")
        supervisor.prune()
        if cap is None:
            self.folder.append("stages.jsonl", {"step": supervisor.step, "stopped_by": supervisor.stopped_by})
            if supervisor.stopped_by != "steps":
                self.terminal.say(
                    f"The stage stopped early, at step {supervisor.step}: {supervisor.stopped_by}."
                )
        entry = self._summary("budget" if cap else "finished", cap)["stages"][self.progress.stage]
        supervisor.audience.tell("stage_end", supervisor.step, metrics=entry)
        return cap

    def _finish(self, status: str, reason: str | None) -> Run:
        supervisor = self.supervisor
        with whole_folder(self.folder.path / "model") as folder:
            self.machine.learner.export(folder)
            usage = self.machine.kind.complete_export(
                folder, recorded_tools(self.folder, self.progress.stage)
            )
            card = model_card(
                self.manifest, self.machine.recipe.data, supervisor.step, self.journal.evals, usage
            )
            (folder / "README.md").write_text(card, encoding="utf-8")
            exported = hash_files(folder)
        self.folder.write_json(
            "manifest.json", self.manifest | {"export": exported, "export_step": supervisor.step}
        )
        supervisor.charge("finish")
        if self.ledger.account.open:
            raise RunFailed(f"the run ended with {len(self.ledger.account.open)} reservations still open")
        summary = self._write_summary(status, reason)
        CallbackList(self.stages.all_callbacks, self.folder.path, self.progress.stage).tell(
            "train_end", supervisor.step, metrics=summary
        )
        return self._report(summary, self.journal.evals)

    def _abort(self, error: BaseException) -> None:
        """Keeps what it can. The disk may be full, and that must not hide the first error."""
        self.background.cancel_all()
        status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
        with contextlib.suppress(OSError, RunFailed):
            if self.supervisor.can_save and not isinstance(error, OSError):
                self.supervisor.save()
                if status == "interrupted":  # the weights of a run that failed may be the cause
                    self.supervisor.prune()
        with contextlib.suppress(RunFailed):
            self.supervisor.charge(status)
        with contextlib.suppress(OSError):
            self._write_summary(status, f"{type(error).__name__}: {error}" if status == "failed" else None)
        self.terminal.close()
        if saved := self.checkpoints.steps():
            self.terminal.say(f"The same command resumes from step {saved[-1]}.")

    def _summary(self, status: str, reason: str | None) -> dict[str, Any]:
        evals, ends = self.journal.evals, self.folder.lines("stages.jsonl")
        spent, names = self.ledger.account.spent, self.recipe.stage_names
        return summarise(status, reason, self.supervisor.step, evals, spent, ends, names) | {
            "best_step": best_step(evals)
        }

    def _write_summary(self, status: str, reason: str | None) -> dict[str, Any]:
        self.folder.write_json("summary.json", summary := self._summary(status, reason))
        return summary

    def _report(self, summary: dict[str, Any], evals: list[dict[str, Any]]) -> Run:
        self.terminal.close()
        run = Run(self.folder.path, summary)
        ending = "Finished" if run.status == "finished" else f"Stopped at a cap ({summary['reason']})"
        steps = f"{summary['steps']} step{'s' * (summary['steps'] != 1)}"
        self.terminal.say(f"{ending} after {steps}. The model is in {run.model_path}", "bold")
        for line in results(summary, evals):
            self.terminal.say(line)
        return run
