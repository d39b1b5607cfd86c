"""Works on a run that is already on disk: evaluates or exports one of its checkpoints."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from sapwood.config.reading import PYTHON_OBJECT, for_stage, read_last_stage, read_recipe
from sapwood.config.recipe import Recipe
from sapwood.config.record import hidden_keys, to_table
from sapwood.errors import BadInput
from sapwood.protocols import Metrics
from sapwood.recipes import bundled
from sapwood.runs.checkpoints import Checkpoints, whole_folder
from sapwood.runs.folder import RunFolder, read_manifest
from sapwood.runs.journal import best_step, recorded_tools
from sapwood.runs.terminal import Terminal
from sapwood.trainer import provenance
from sapwood.trainer.evaluation import evaluate
from sapwood.trainer.inputs import StageInputs
from sapwood.trainer.position import making
from sapwood.trainer.summary import model_card


def _pick(run: Path, which: str, terminal: Terminal) -> int | None:
    """The step of a whole checkpoint, or None where `latest` is asked of a run that has none."""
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


def _check_base(run: Path, recipe: Recipe) -> None:
    found = provenance.changes(read_manifest(run), {"model": provenance.model_identity(recipe)})
    if found:
        raise BadInput(f"{run}: {found['model']}. If the model has moved, give model=FOLDER")


def _refuse_gaps(run: Path, recipe: Recipe) -> None:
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


def evaluate_saved(source: str, overrides: Sequence[str], which: str) -> Metrics:
    """Of a run's checkpoint, or of a recipe's model as it is. Nothing is written."""
    terminal, run, step, manifest = Terminal(), Path(source), None, None
    start = 0
    if (run / "manifest.json").exists() or (run.is_dir() and source not in bundled()):
        manifest = read_manifest(run)
        step = _pick(run, which, terminal)
        made = making(RunFolder(run), step or manifest.get("export_step", 0))
        whole = read_recipe(run / "recipe.toml", for_stage(run / "recipe.toml", overrides, made.stage))
        recipe, manifest = whole.each_stage()[made.stage], provenance.of_stage(manifest, made.stage)
        recipe, start = recipe.model_copy(update={"teacher": None}), made.start
        _refuse_gaps(run, recipe)
        if step is not None:
            _check_base(run, whole)
        elif (run / "model").is_dir():
            recipe = recipe.model_copy(update={"model": str(run / "model"), "lora": None})
        else:
            raise BadInput(f"{run}: has no checkpoint yet")
    elif which != "latest":
        raise BadInput(f"--checkpoint needs a run folder, and {source} is not one")
    else:
        recipe = read_last_stage(source, overrides)
    with ExitStack() as stack:
        rollout = recipe.rollout.model_copy(update={"group_size": 2})  # unused here, and right for any recipe
        inputs = StageInputs(recipe.model_copy(update={"teacher": None, "rollout": rollout}), stack)
        if not inputs.tasks.held_out:
            raise BadInput("there are no held-out tasks: set data.eval, or a data.eval_fraction above 0")
        now = {"data": inputs.tasks.fingerprint, "rewards": inputs.fingerprint()}
        for kind, change in provenance.changes(manifest, now).items() if manifest else ():
            terminal.warn(f"This is not what the run used: {kind}: {change}.")
        inputs.set_step((step or start) - start)

        from sapwood.trainer.runtime import StageRuntime

        machine = StageRuntime(inputs, terminal, stack)
        machine.start_sampling(None if step is None else Checkpoints(run).path(step))
        for notice in (*inputs.warnings, *machine.notices):
            terminal.warn(notice)
        scores = {name: evaluate(inputs, machine, name)[1] for name in inputs.tasks.held_out}
    return {"step": step, **scores.pop("held_out"), "extra_eval": scores}


def export_saved(run: Path, target: Path, overrides: Sequence[str], which: str, adapter: bool) -> int:
    manifest = read_manifest(run)
    recipe = read_recipe(run / "recipe.toml", overrides)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise BadInput(f"{target}: already exists; name a new or empty folder")
    if adapter and recipe.lora is None:
        raise BadInput(f"{run}: trained all the weights, so it has no adapter to export")
    if (step := _pick(run, which, Terminal())) is None:
        raise BadInput(f"{run}: has no checkpoint yet")
    _check_base(run, recipe)

    from sapwood.policies.causal import kind_of

    records = RunFolder(run)
    number = making(records, step).stage
    stage = recipe.each_stage()[number]  # an export may say how to sample from it
    kind = kind_of(stage.model_copy(update={"device": "cpu", "precision": "float32", "freeze": []}))
    policy = kind.load(Checkpoints(run).path(step))
    with whole_folder(target.absolute()) as folder:
        policy.export(folder, adapter)
        usage = kind.complete_export(folder, recorded_tools(records, number))
        card = model_card(manifest, stage.data, step, records.lines("evals.jsonl"), usage, adapter)
        (folder / "README.md").write_text(card, encoding="utf-8")
    return step
