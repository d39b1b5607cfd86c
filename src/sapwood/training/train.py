"""A run from start to end: check the input, start or resume, loop, and finish however it stopped."""

import contextlib
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from sapwood.config import nearest
from sapwood.errors import BadInput, BudgetReached, RunFailed
from sapwood.loop import Stage, run_stage
from sapwood.recipe import Recipe
from sapwood.recipe_files import to_toml
from sapwood.rollout.order import TaskOrder
from sapwood.rollout.source import RolloutSource
from sapwood.runs import files
from sapwood.runs.checkpoints import Checkpoints, whole_folder
from sapwood.runs.folder import RunFolder
from sapwood.runs.hashes import additions, differences, hash_files
from sapwood.runs.journal import Journal, best_step
from sapwood.runs.sinks import check_sinks, open_sinks
from sapwood.runs.terminal import Terminal
from sapwood.training import provenance
from sapwood.training.inputs import Inputs
from sapwood.training.stopping import Clock, Signals
from sapwood.training.summary import Run, model_card, results, summarise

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
        self.inputs = Inputs(recipe, stack)

        from sapwood.training.machine import Machine  # only now, since torch takes seconds to import

        self.machine = Machine(self.inputs, self.terminal, stack)
        self.recipe = self.machine.recipe
        self.checkpoints = Checkpoints(self.folder.path)
        self.manifest = provenance.new_manifest(self.inputs, self.recipe)
        self.step = self.checkpoints.latest(self.terminal.warn) or 0
        if self.earlier and not self.step and self.earlier.get("export_step"):
            raise BadInput(
                f"out: {self.folder.path} holds a trained model, and no checkpoint to go on from. "
                f"Set another `out`; to train it further, also set model={self.folder.path / 'model'}"
            )
        self.changes: dict[str, str] = {}
        if self.earlier and (self.step or self.folder.lines("metrics.jsonl")):
            self.changes = provenance.check_resume(self.earlier, self.manifest, self.recipe)
        if self.recipe.steps < self.step:
            raise BadInput(
                f"steps: {self.folder.path} has already done {self.step}; raise `steps`, or set another `out`"
            )

    def _claim(self) -> dict[str, Any] | None:
        self.folder.lock()
        return self.folder.look()

    def run(self) -> Run:
        if (ended := self._already_ended()) is not None:
            return ended
        self._protect_additions()
        machine = self.machine
        machine.start()
        if self.step:
            machine.learner.load(self.checkpoints.path(self.step))
            machine.sampler.load(machine.learner.weights(), self.step)
        if self.earlier is None and self._claim() is not None:
            raise BadInput(f"out: another process has started a run in {self.folder.path}")
        with Signals() as signals:
            self._open(signals)
            try:
                return self._finish(*self._train())
            except BaseException as error:
                self._abort(error)
                raise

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
        if summary["status"] == "finished" and self.step == self.recipe.steps:
            self.terminal.say(f"{path} has already finished. Raise `steps` to train further.")
        elif summary["status"] == "budget" and same_plan:  # trying again would itself spend minutes
            self.terminal.say(f"{path} has already stopped at a cap. Raise it to train further.")
        else:
            return None
        return self._report(summary, self.folder.lines("evals.jsonl"))

    def _open(self, signals: Signals) -> None:
        from sapwood.training.supervisor import RunSupervisor

        folder, recipe, inputs, machine = self.folder, self.recipe, self.inputs, self.machine
        if self.earlier:
            self.manifest |= {
                key: self.earlier[key] for key in ("export", "export_step") if key in self.earlier
            }
            accepted = [
                {"step": self.step, "kind": kind, "change": text} for kind, text in self.changes.items()
            ]
            self.manifest["accepted_changes"] = self.earlier["accepted_changes"] + accepted
            # With no checkpoint to go on from, the first evaluation holds only if nothing has changed.
            folder.rewind(
                self.step if self.step or not provenance.changes(self.earlier, self.manifest) else -1
            )
        self.manifest["hardware"] = machine.facts
        folder.write_json("manifest.json", self.manifest)
        files.write_whole(folder.path / "recipe.toml", to_toml(recipe))
        inputs.ledger.open(folder.path / "ledger.jsonl")
        sinks = open_sinks(recipe.log, folder.path, self.step)
        for sink in sinks:
            self.stack.callback(sink.close)
        self.journal = Journal(folder, self.terminal, sinks, recipe.steps)
        clock = Clock(inputs.ledger, self.started)
        self.supervisor = RunSupervisor(inputs, machine, folder, self.journal, signals, clock, self.step)
        sizes: Any = machine.facts
        self.supervisor.seconds_to_write = (
            1 + (8 * sizes["parameters"] + 12 * sizes["trainable"]) / _WRITE_BYTES_PER_SECOND
        )
        self._write_summary("running", None)
        held_out = sum(map(len, inputs.tasks.held_out.values()))
        self.terminal.say(
            f"{f'Resuming at step {self.step}' if self.step else 'Training'}: "
            f"{recipe.model} on {sizes['device']} in {sizes['precision']}, "
            f"{sizes['trainable']:,} trainable weights, {len(inputs.tasks.train):,} tasks and "
            f"{held_out:,} held out. Watch it with: sapwood view {folder.path}"
        )
        notices = [*inputs.warnings, *machine.notices]
        self.journal.warn(self.step, [(f"setup_{number}", notice) for number, notice in enumerate(notices)])

    def _train(self) -> tuple[str, str | None]:
        recipe, inputs, machine, supervisor = self.recipe, self.inputs, self.machine, self.supervisor
        order = TaskOrder(
            inputs.tasks.train,
            recipe.seed,
            self.checkpoints.state(self.step)["source"] if self.step else None,
        )
        supervisor.source = RolloutSource(
            recipe.rollout,
            order,
            machine.player,
            inputs.scorer,
            inputs.background,
            recipe.steps,
            supervisor.check,
        )
        stage = Stage(
            supervisor.source,
            machine.objective,
            recipe.steps,
            partial(recipe.optimizer.rate_factor, steps=recipe.steps),
        )
        try:
            run_stage(stage, machine.learner, machine.sampler, supervisor)
        except BudgetReached as cap:
            return "budget", str(cap)
        return "finished", None

    def _finish(self, status: str, reason: str | None) -> Run:
        supervisor = self.supervisor
        self.inputs.background.cancel_all()
        supervisor.save()
        try:
            supervisor.evaluate_last()
        except BudgetReached as cap:
            status, reason = "budget", reason or str(cap)
            self.terminal.warn(f"The last evaluation did not fit the budget: {cap}.")
        supervisor.prune()
        with whole_folder(self.folder.path / "model") as folder:
            self.machine.learner.export(folder)
            card = model_card(self.manifest, supervisor.step, self.journal.evals)
            (folder / "README.md").write_text(card, encoding="utf-8")
            exported = hash_files(folder)
        self.folder.write_json(
            "manifest.json", self.manifest | {"export": exported, "export_step": supervisor.step}
        )
        supervisor.charge("finish")
        if self.inputs.ledger.account.open:
            raise RunFailed(
                f"the run ended with {len(self.inputs.ledger.account.open)} reservations still open"
            )
        return self._report(self._write_summary(status, reason), self.journal.evals)

    def _abort(self, error: BaseException) -> None:
        """Keeps what it can. The disk may be full, and that must not hide the first error."""
        self.inputs.background.cancel_all()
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

    def _write_summary(self, status: str, reason: str | None) -> dict[str, Any]:
        summary = summarise(
            status, reason, self.supervisor.step, self.journal.evals, self.inputs.ledger.account.spent
        )
        summary["best_step"] = best_step(self.journal.evals)
        self.folder.write_json("summary.json", summary)
        return summary

    def _report(self, summary: dict[str, Any], evals: list[dict[str, Any]]) -> Run:
        self.terminal.close()
        run = Run(self.folder.path, summary)
        ending = "Finished" if run.status == "finished" else f"Stopped at a cap ({summary['reason']})"
        self.terminal.say(
            f"{ending} after {summary['steps']} steps. The model is in {run.model_path}", "bold"
        )
        for line in results(summary, evals):
            self.terminal.say(line)
        return run
