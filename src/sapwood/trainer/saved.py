"""`sapwood eval` and `sapwood export`, which work on a checkpoint of a run that is already on disk."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from sapwood.config.reading import for_stage, read_last_stage, read_recipe
from sapwood.config.recipe import Recipe
from sapwood.config.record import hidden_keys, to_table
from sapwood.errors import BadInput
from sapwood.policies.base import make_spec
from sapwood.protocols import Metrics
from sapwood.recipes import bundled
from sapwood.runs.checkpoints import Checkpoints, whole_folder
from sapwood.runs.folder import RunFolder, read_manifest
from sapwood.runs.journal import best_step
from sapwood.runs.terminal import Terminal
from sapwood.settings import PYTHON_OBJECT
from sapwood.trainer.changes import find_changes
from sapwood.trainer.evaluation import evaluate
from sapwood.trainer.inputs import StageInputs
from sapwood.trainer.manifest import Manifest, for_one_stage, model_identity
from sapwood.trainer.model_card import add_card_and_deployment_files
from sapwood.trainer.position import StagePosition


@dataclass(frozen=True)
class _Subject:
    """The model that `sapwood eval` is asked about, with the recipe of one stage."""

    recipe: Recipe
    manifest: Manifest | None = None  # None if it belongs to no run.
    step: int | None = None  # None evaluates the recipe's `model` as it is.
    stage_start: int = 0


def evaluate_saved(source: str, overrides: Sequence[str], checkpoint: str) -> Metrics:
    """Evaluates a run's checkpoint, or a recipe's model as it is. Nothing is written."""
    terminal, run = Terminal(), Path(source)
    if (run / "manifest.json").exists() or (run.is_dir() and source not in bundled()):
        subject = _subject_in_run(run, overrides, checkpoint, terminal)
    elif checkpoint == "latest":
        subject = _Subject(read_last_stage(source, overrides))
    else:
        raise BadInput(f"--checkpoint needs a run folder, and {source} is not one")

    # Evaluation makes no branches and no groups, so it takes a group size that every algorithm allows.
    recipe = subject.recipe.without_branches().with_settings(rollout={"group_size": 2})
    with ExitStack() as stack:
        inputs = StageInputs(recipe, stack)
        if not inputs.tasks.held_out:
            raise BadInput("there are no held-out tasks: set data.eval, or a data.eval_fraction above 0")
        if subject.manifest:
            now = {"data": inputs.tasks.fingerprint, "rewards": inputs.fingerprint()}
            for kind, change in find_changes(subject.manifest, now).items():
                terminal.warn(f"This is not what the run used: {kind}: {change}.")
        inputs.set_step(subject.step - subject.stage_start if subject.step else 0)

        from sapwood.trainer.runtime import StageRuntime  # Only now, since torch takes seconds to import.

        runtime = StageRuntime(inputs, terminal, stack)
        runtime.start_sampling(None if subject.step is None else Checkpoints(run).path(subject.step))
        for notice in (*inputs.warnings, *runtime.notices):
            terminal.warn(notice)
        scores = {name: evaluate(runtime, name)[1] for name in inputs.tasks.held_out}
    return {"step": subject.step, **scores.pop("held_out"), "extra_eval": scores}


def export_saved(run: Path, target: Path, overrides: Sequence[str], checkpoint: str, adapter: bool) -> int:
    """Exports a run's checkpoint into the new folder `target`, and returns its step."""
    read_manifest(run)  # This refuses a folder that holds no run.
    recipe = read_recipe(run / "recipe.toml", overrides)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise BadInput(f"{target}: already exists; name a new or empty folder")
    if adapter and recipe.lora is None:
        raise BadInput(f"{run}: trained all the weights, so it has no adapter to export")
    step = _find_checkpoint(run, checkpoint, Terminal())
    if step is None:
        raise BadInput(f"{run}: has no checkpoint yet")
    _check_base_model(run, recipe)

    from sapwood.policies.learners import load_policy  # This imports torch.

    folder = RunFolder(run)
    stage = StagePosition.during(step, folder.lines("stages.jsonl")).stage
    on_cpu = {"device": "cpu", "precision": "float32", "freeze": []}
    spec = make_spec(recipe.each_stage()[stage].model_copy(update=on_cpu))
    policy = load_policy(spec, Checkpoints(run).path(step))
    with whole_folder(target.absolute()) as export:
        policy.export(export, adapter)
        add_card_and_deployment_files(export, spec, recipe, folder, stage, step, adapter)
    return step


def _subject_in_run(run: Path, overrides: Sequence[str], checkpoint: str, terminal: Terminal) -> _Subject:
    manifest, recipe_file = read_manifest(run), run / "recipe.toml"
    step = _find_checkpoint(run, checkpoint, terminal)
    stage_ends = RunFolder(run).lines("stages.jsonl")
    position = StagePosition.during(step or manifest.get("export_step", 0), stage_ends)
    whole_recipe = read_recipe(recipe_file, for_stage(recipe_file, overrides, position.stage))
    recipe = whole_recipe.each_stage()[position.stage].without_branches()
    _check_nothing_is_missing(run, recipe)
    if step is not None:
        _check_base_model(run, whole_recipe)
    elif (run / "model").is_dir():  # The checkpoints have been deleted, and only the export is left.
        recipe = recipe.model_copy(update={"model": str(run / "model"), "lora": None})
    else:
        raise BadInput(f"{run}: has no checkpoint yet")
    return _Subject(recipe, for_one_stage(manifest, position.stage), step, position.start)


def _find_checkpoint(run: Path, which: str, terminal: Terminal) -> int | None:
    """Returns the step that "latest", "best" or a number stands for, or None if there is no latest."""
    checkpoints = Checkpoints(run)
    if which == "latest":
        return checkpoints.latest(terminal.warn)
    step = int(which) if which.isdecimal() else None
    if which == "best":
        step = best_step(RunFolder(run).lines("evals.jsonl"))
    if step is None or step not in checkpoints.steps():
        raise BadInput(
            f"{run}: has no checkpoint `{which}`; choose latest, best or a step of {checkpoints.steps()}"
        )
    if problems := checkpoints.damage(step):
        raise BadInput(f"{checkpoints.path(step)}: damaged: {'; '.join(problems)}")
    return step


def _check_base_model(run: Path, recipe: Recipe) -> None:
    """A checkpoint holds only the weights that were trained, so the rest must be as they were."""
    if changes := find_changes(read_manifest(run), {"model": model_identity(recipe)}):
        raise BadInput(f"{run}: {changes['model']}. If the model has moved, give model=FOLDER")


def _check_nothing_is_missing(run: Path, recipe: Recipe) -> None:
    """A run's recipe.toml holds neither Python objects nor secrets, and evaluation may need them."""
    table = to_table(recipe)
    keys = ("data", "rewards", "tools", "env", "env_options", "eval")
    if lost := [key for key in keys if PYTHON_OBJECT in str(table.get(key))]:
        raise BadInput(
            f"{run}: took its {' and '.join(lost)} from Python objects, which the folder does not hold. Name "
            """them in overrides, such as data.train=tasks.jsonl or 'rewards={"rewards.py:correct"=1}'"""
        )
    if hidden := hidden_keys(recipe):
        raise BadInput(f"{run}: keeps no secrets, so give {' and '.join(hidden)} again as KEY=VALUE")
