"""`sapwood eval`, which scores a checkpoint of a run that is already on disk, or a recipe's own model."""

import shlex
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sapwood.config.reading import for_stage, read_last_stage, read_recipe
from sapwood.config.recipe import Recipe
from sapwood.config.record import hidden_keys, to_table, to_toml
from sapwood.data.splits import overlap_warnings
from sapwood.episode import Group
from sapwood.errors import BadInput
from sapwood.protocols import Metrics
from sapwood.recipes import bundled
from sapwood.runs import files
from sapwood.runs.checkpoints import Checkpoints
from sapwood.runs.folder import EVALUATION_OF, FORMAT, RunFolder, check_new_folder, read_manifest
from sapwood.runs.journal import MAIN_SET
from sapwood.runs.records import episode_records
from sapwood.runs.terminal import Terminal
from sapwood.settings import PYTHON_OBJECT
from sapwood.trainer.all_inputs import read_stage
from sapwood.trainer.changes import find_changes
from sapwood.trainer.evaluation import evaluate_sets
from sapwood.trainer.exporting import check_base_model, find_checkpoint
from sapwood.trainer.inputs import StageInputs
from sapwood.trainer.manifest import Manifest, for_one_stage, hashes_of
from sapwood.trainer.position import StagePosition
from sapwood.trainer.starting_model import SavedModel, starting_model
from sapwood.trainer.summary import summarise
from sapwood.trainer.task_sets import read_tasks
from sapwood.utils.text import redact


@dataclass(frozen=True)
class Subject:
    """The model that `sapwood eval` or `sapwood chat` is asked about, with the recipe of one stage."""

    recipe: Recipe
    manifest: Manifest | None = None  # None if it belongs to no run.
    step: int | None = None  # None evaluates the recipe's `model` as it is.
    stage_start: int = 0
    split: Mapping[str, Any] | None = None  # The settings by which the run held out part of data.train.
    stage: int = 0


def evaluate_saved(
    source: str, overrides: Sequence[str], checkpoint: str, out: Path | None = None
) -> Metrics:
    """Evaluates a run's checkpoint, or a recipe's model as it is. Only the folder `out` is written."""
    if out is not None:
        check_new_folder(out, "--out")
    terminal, run, overrides = Terminal(), Path(source), _with_evaluation_on(overrides)
    if (saved := SavedModel.at(source)) and saved.checkpoint != "latest":
        if checkpoint != "latest":
            raise BadInput(f"--checkpoint needs a run folder, and {source} is a checkpoint already")
        run, checkpoint = saved
    if (run / "manifest.json").exists() or (run.is_dir() and source not in bundled()):
        subject = subject_in_run(run, overrides, checkpoint, terminal)
        _check_nothing_is_missing(run, subject.recipe)
    elif checkpoint == "latest":
        subject = Subject(read_last_stage(source, overrides))
    else:
        raise BadInput(f"--checkpoint needs a run folder, and {source} is not one")

    # Evaluation makes no branches and no groups, so it takes a group size that every algorithm allows.
    recipe = subject.recipe.without_branches().with_settings(rollout={"group_size": 4})
    with ExitStack() as stack:
        stack.callback(terminal.close)
        inputs = read_stage(recipe, stack)
        if not inputs.tasks.held_out:
            raise BadInput("there are no held-out tasks: set data.eval, or a data.eval_fraction above 0")
        if subject.manifest:
            _compare_with_run(subject, subject.manifest, inputs, terminal)
        else:  # The model that is named now is wanted, and not a copy that a run in `out` has kept.
            model = starting_model(recipe.model_copy(update={"out": None}), terminal, stack, keep=False)
            inputs.set_model(model)
        inputs.set_step(subject.step - subject.stage_start if subject.step else 0)

        from sapwood.trainer.runtime import StageRuntime  # Only now, since torch takes seconds to import.

        runtime = StageRuntime(inputs, terminal, stack, samples_on_server=False)
        runtime.start_sampling(None if subject.step is None else Checkpoints(run).path(subject.step))
        for notice in (*inputs.warnings, *runtime.notices):
            terminal.warn(notice)
        sets = evaluate_sets(runtime, list(inputs.tasks.held_out), announce=True)
        results = {name: (groups, score) for name, groups, score in sets}
    if out is not None:
        _write_folder(out, source, subject, results)
        terminal.say(f"The episodes are in {out}. Read them with: sapwood view {shlex.quote(str(out))}")
    scores = {name: score for name, (_, score) in results.items()}
    return {"step": subject.step, **scores.pop(MAIN_SET), "extra_eval": scores}


def _with_evaluation_on(overrides: Sequence[str]) -> list[str]:
    """A file to evaluate on replaces any `eval_fraction`, even the 0 that turned evaluation off."""
    values = {key.strip(): value for key, _, value in (override.partition("=") for override in overrides)}
    replaces = values.get("data.eval", "none").lower() != "none" and "data.eval_fraction" not in values
    return [*overrides, "data.eval_fraction=none"] if replaces else list(overrides)


def subject_in_run(run: Path, overrides: Sequence[str], checkpoint: str, terminal: Terminal) -> Subject:
    manifest, recipe_file = read_manifest(run), run / "recipe.toml"
    step = find_checkpoint(run, checkpoint, terminal)
    stage_ends = RunFolder(run).lines("stages.jsonl")
    position = StagePosition.during(step or manifest.get("export_step", 0), stage_ends)
    whole_recipe = read_recipe(recipe_file, for_stage(recipe_file, overrides, position.stage))
    recipe = whole_recipe.each_stage()[position.stage].without_branches()
    if SavedModel.at(recipe.model):
        raise BadInput(
            f"{run} and model={recipe.model} both name trained weights. To score the second on the tasks of "
            f"the first: sapwood eval {shlex.join([str(recipe_file), f'model={recipe.model}'])}"
        )
    if step is not None:
        check_base_model(run, whole_recipe)
    elif (run / "model").is_dir():  # The checkpoints have been deleted, and only the export is left.
        recipe = recipe.model_copy(update={"model": str(run / "model"), "lora": None})
    else:
        raise BadInput(f"{run}: has no checkpoint yet")
    data = read_recipe(recipe_file).each_stage()[position.stage].data
    was_split = data.eval is None and data.eval_fraction > 0
    split = data.model_dump(include={"eval_fraction", "eval_limit", "split_by"}) if was_split else None
    stage = position.stage
    return Subject(recipe, for_one_stage(manifest, stage), step, position.start, split, stage)


def _compare_with_run(subject: Subject, manifest: Manifest, inputs: StageInputs, terminal: Terminal) -> None:
    """Warns of data and rewards that are not the run's."""
    tasks, data = inputs.tasks, subject.recipe.data
    hashes = hashes_of([inputs.entries], lambda entry: entry.tasks.fingerprint)
    rewards = hashes_of([inputs.entries], lambda entry: entry.fingerprint())
    if subject.split and not subject.recipe.mix and data.eval is not None and data.train is not None:
        # All of data.train now counts as training tasks, but the run never trained on the part it held out.
        as_in_run = {"eval": None, "extra_eval": {}, **subject.split}
        in_run = read_tasks(subject.recipe.with_settings(data=as_in_run))
        hashes = hashes | {"train": in_run.fingerprint["train"]}
        too_many = overlap_warnings(tasks.train, tasks.held_out, data.split_by)
        inputs.warnings = [warning for warning in inputs.warnings if warning not in too_many]
        inputs.warnings += overlap_warnings(in_run.train, tasks.held_out, data.split_by)
    for kind, change in find_changes(manifest, {"data": hashes, "rewards": rewards}).items():
        terminal.warn(f"This is not what the run used: {kind}: {change}.")


def _write_folder(
    out: Path, source: str, subject: Subject, results: Mapping[str, tuple[list[Group], Metrics]]
) -> None:
    """Writes the scores and the episodes as a run folder has them, so that the viewer can open it."""
    out.mkdir(parents=True, exist_ok=True)
    folder, step = RunFolder(out), subject.step or 0
    lines = [{"step": step, "stage": 0, "set": name, **score} for name, (_, score) in results.items()]
    for name, (groups, _) in results.items():
        folder.write_episodes(step, name, episode_records(step, groups))
    files.write_lines(out / "evals.jsonl", lines)
    files.write_whole(out / "recipe.toml", to_toml(subject.recipe))
    folder.write_json("summary.json", summarise("finished", None, step, lines if step else [], {}))
    model = subject.manifest["model"] if subject.manifest else {"name": subject.recipe.model}
    folder.write_json("manifest.json", {"format": FORMAT, EVALUATION_OF: redact(source), "model": model})


def _check_nothing_is_missing(run: Path, recipe: Recipe) -> None:
    """A run's recipe.toml holds neither Python objects nor secrets, and evaluation may need them."""
    table = to_table(recipe)
    keys = ("data", "rewards", "tools", "env", "env_options", "agent", "eval", "mix")
    if lost := [key for key in keys if PYTHON_OBJECT in str(table.get(key))]:
        raise BadInput(
            f"{run}: took its {' and '.join(lost)} from Python objects, which the folder does not hold. Name "
            """them in overrides, such as data.train=tasks.jsonl or 'rewards={"rewards.py:correct"=1}'"""
        )
    if hidden := hidden_keys(recipe):
        raise BadInput(f"{run}: keeps no secrets, so give {' and '.join(hidden)} again as KEY=VALUE")
