"""Decides what `train` does with the folder `out`: start, resume or extend a run, report it, or refuse.

`FolderState.read` gathers the facts, and `decide` is a pure function of them and of the recipe.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from pathlib import Path
from typing import Any

from sapwood.config.sections import EvalConfig
from sapwood.errors import BadInput
from sapwood.protocols import Metrics
from sapwood.runs.checkpoints import Checkpoints
from sapwood.runs.files import read_json
from sapwood.runs.folder import RunFolder
from sapwood.runs.hashes import additions, differences
from sapwood.runs.journal import MAIN_SET, of_stage
from sapwood.trainer.changes import find_changes
from sapwood.trainer.manifest import Manifest, upgraded
from sapwood.trainer.position import StagePosition, early_stop


@dataclass(frozen=True)
class FolderState:
    """What a run folder holds. The defaults describe an empty one."""

    path: Path
    manifest: Manifest | None = None
    step: int = 0  # The step of the latest checkpoint that is not damaged, or 0.
    checkpoint_steps: Sequence[int] = ()
    has_metrics: bool = False
    stage_ends: Sequence[Metrics] = ()
    evals: Sequence[Metrics] = ()
    summary: Metrics | None = None
    export_is_current: bool = False  # `model/` is undamaged, and neither it nor the summary is behind `step`.
    added_to_export: Sequence[str] = ()  # Files that the user has put in `model/`.

    @classmethod
    def read(cls, folder: RunFolder, warn: Callable[[str], None]) -> "FolderState":
        path, manifest = folder.path, folder.look()
        if manifest is None:
            return cls(path)
        checkpoints = Checkpoints(path)
        step = checkpoints.latest(warn) or 0
        summary = read_json(path / "summary.json") if (path / "summary.json").exists() else None
        exported = manifest.get("export", {})
        summary_is_current = summary is not None and summary["steps"] == max(
            step, manifest.get("export_step", 0)
        )
        return cls(
            path=path,
            manifest=upgraded(manifest, path),
            step=step,
            checkpoint_steps=checkpoints.steps(),
            has_metrics=bool(folder.lines("metrics.jsonl")),
            stage_ends=folder.lines("stages.jsonl"),
            evals=folder.lines("evals.jsonl"),
            summary=summary,
            export_is_current=summary_is_current and not differences(path / "model", exported),
            added_to_export=additions(path / "model", exported) if exported else (),
        )


@dataclass(frozen=True)
class RunPlan:
    """What the recipe asks for."""

    manifest: Manifest
    stage_steps: Sequence[int]
    last_eval: EvalConfig = field(default_factory=EvalConfig)  # That of the last stage.
    accept_changes: Sequence[str] = ()
    has_stages: bool = False  # The recipe has [[stages]], so messages name the stage.
    changed_data: Sequence[str] = ()  # Why the hashes of functions from Python differ, if their data does.
    changed_data_of_files: Sequence[str] = ()  # The same for named functions, whose hashes do not show it.


class FolderAction(Enum):
    START = auto()  # Train from step 0, and forget any records in the folder.
    RESUME = auto()  # Go on from the folder's latest checkpoint. This also extends a finished run.
    REPORT = auto()  # There is nothing left to do, so only show the results again.


@dataclass(frozen=True)
class Decision:
    action: FolderAction
    position: StagePosition = field(default_factory=StagePosition)
    accepted_changes: Mapping[str, str] = field(default_factory=dict)
    message: str = ""  # For REPORT, why nothing is trained.


def decide(folder: FolderState, plan: RunPlan) -> Decision:
    """Raises BadInput if the recipe must not train into this folder."""
    if folder.manifest is None:
        return Decision(FolderAction.START)
    if not folder.step and folder.manifest.get("export_step"):
        raise BadInput(
            f"out: {folder.path} holds a trained model, and no checkpoint to go on from. "
            f"Set another `out`; to train it further, also set model={folder.path / 'model'}"
        )
    changes = find_changes(folder.manifest, plan.manifest)
    accepted = {}
    # A run that failed before its first checkpoint has nothing to lose, so it may be mended and run again.
    has_failed = folder.summary is not None and folder.summary["status"] == "failed"
    if folder.step or (folder.has_metrics and not has_failed):
        check_changes(folder, plan, StagePosition.during(folder.step, folder.stage_ends).stage)
        accepted = changes

    if changes and not folder.step:  # With no checkpoint, the records hold only if nothing has changed.
        decision = Decision(FolderAction.START, accepted_changes=accepted)
    else:
        # The run has got as far as its export, even if the checkpoint of that step has since been lost.
        reached = replace(folder, step=max(folder.step, folder.manifest.get("export_step", 0)))
        position = _find_position(reached, plan.stage_steps)
        if not changes and (message := _why_nothing_is_left(reached, plan, position)):
            return Decision(FolderAction.REPORT, position, message=message)
        decision = Decision(FolderAction.RESUME, _find_position(folder, plan.stage_steps), accepted)
    if folder.added_to_export:
        added = folder.path / "model" / folder.added_to_export[0]
        raise BadInput(f"{added}: the next export would remove it; move it elsewhere first")
    return decision


def check_changes(folder: FolderState, plan: RunPlan, stage: int) -> None:
    """Raises BadInput if the recipe differs from the run in a way that the user has not accepted."""
    assert folder.manifest is not None
    before, now = folder.manifest, plan.manifest
    changes = find_changes(before, now)
    had_stage = stage < before["settings"].get("stages", {}).get("count", 1)
    if "lora" in changes or (had_stage and _checkpoint_shape(before, stage) != _checkpoint_shape(now, stage)):
        kind = next(kind for kind in ("lora", "optimizer", "algorithm", "stages") if kind in changes)
        raise BadInput(
            f"{folder.path} holds another run, whose checkpoint cannot fit: {kind}: {changes[kind]}. "
            "Set another `out`"
        )
    if refused := [kind for kind in changes if kind not in plan.accept_changes]:
        raise BadInput(
            f"{folder.path} holds a run that differs from this recipe:\n"
            + "".join(f"  {kind}: {changes[kind]}\n" for kind in refused)
            + "".join(f"  ({reason})\n" for reason in plan.changed_data)
            + f"Set another `out` to start afresh, or accept_changes={','.join(changes)} "
            "to go on from its checkpoint."
        )


def _checkpoint_shape(manifest: Mapping[str, Any], stage: int) -> tuple[str, bool]:
    """Returns the stage's optimizer and whether it has a critic, which decide what its checkpoints hold."""
    settings = manifest["settings"]
    optimizer = settings.get("stages", {}).get(f"{stage}.optimizer.name", settings["optimizer"]["name"])
    return optimizer, any(manifest["critics"][stage : stage + 1])


def _find_position(folder: FolderState, planned: Sequence[int]) -> StagePosition:
    """Returns the stage in which to go on. Raises BadInput if the planned steps contradict what was done."""
    step = folder.step
    position = StagePosition([end for end in folder.stage_ends if end["step"] <= step])
    if position.stage > len(planned) or (position.stage == len(planned) and position.start < step):
        raise BadInput(f"stages: {folder.path} has gone beyond the recipe's last; set another `out`")

    # A stage that has just ended is entered again if it is the last, or if its `steps` have been raised.
    if position.ends and position.start == step:
        ended = StagePosition(position.ends[:-1])
        was_raised = position.ends[-1]["stopped_by"] == "steps" and ended.start + planned[ended.stage] > step
        has_first_checkpoint = ended.start in (0, *folder.checkpoint_steps)
        if (was_raised and has_first_checkpoint) or position.stage == len(planned):
            position = ended

    for stage, end in enumerate(position.ends):
        done = end["step"] - StagePosition(position.ends[:stage]).start
        if end["stopped_by"] == "steps" and done != planned[stage]:
            raise BadInput(
                f"stages.{stage}.steps: that stage of {folder.path} is over, after {done} steps. "
                f"Leave it at that, and raise stages.{len(planned) - 1}.steps, or set another `out`"
            )
    if position.start + planned[position.stage] < step:
        key = f"stages.{position.stage}.steps" if len(planned) > 1 else "steps"
        raise BadInput(
            f"{key}: {folder.path} has already done {step - position.start}; "
            "raise `steps`, or set another `out`"
        )
    return position


def _why_nothing_is_left(folder: FolderState, plan: RunPlan, position: StagePosition) -> str | None:
    """Returns a message if the run has ended, and the unchanged recipe asks for no more."""
    if folder.manifest is None or folder.summary is None or not folder.export_is_current:
        return None
    same_steps = folder.manifest["steps"] == plan.manifest["steps"]
    same_budget = folder.manifest["budget"] == plan.manifest["budget"]
    if folder.summary["status"] == "budget" and same_steps and same_budget:
        return f"{folder.path} has already stopped at a cap. Raise it to train further."
    if folder.summary["status"] != "finished" or position.stage < len(plan.stage_steps) - 1:
        return None

    stopped_by = folder.summary["stages"][-1].get("stopped_by")
    scores = [score for score in of_stage(folder.evals, position.stage) if score["set"] == MAIN_SET]
    is_over = (
        folder.step == position.start + plan.stage_steps[-1]
        or early_stop(plan.last_eval, scores, position.start)
        or (stopped_by == "callback" and same_steps)
    )
    if not is_over:
        return None
    key = f"stages.{position.stage}.steps" if plan.has_stages else "`steps`"
    advice = "Loosen its early stop" if stopped_by in ("threshold", "plateau") else f"Raise {key}"
    return f"{folder.path} has already finished. {advice} to train further."
