"""`sapwood export`, which writes a checkpoint of a run that is already on disk as an ordinary model."""

from collections.abc import Sequence
from pathlib import Path

from sapwood.config.reading import read_recipe
from sapwood.config.recipe import Recipe
from sapwood.errors import BadInput
from sapwood.policies.base import make_spec
from sapwood.runs.checkpoints import Checkpoints, whole_folder
from sapwood.runs.folder import RunFolder, read_manifest
from sapwood.runs.journal import best_step
from sapwood.runs.terminal import Terminal
from sapwood.trainer.changes import find_changes
from sapwood.trainer.manifest import model_identity
from sapwood.trainer.model_card import add_card_and_deployment_files
from sapwood.trainer.position import StagePosition


def export_saved(
    run: Path, target: Path, overrides: Sequence[str], checkpoint: str, adapter: bool, bfloat16: bool = False
) -> str:
    """Exports a run's checkpoint into the new folder `target`, and returns what to tell the user."""
    read_manifest(run)  # This refuses a folder that holds no run.
    recipe = read_recipe(run / "recipe.toml", overrides)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise BadInput(f"{target}: already exists; name a new or empty folder")
    if adapter and recipe.lora is None:
        raise BadInput(f"{run}: trained all the weights, so it has no adapter to export")
    if bfloat16 and (adapter or recipe.policy != "causal"):
        raise BadInput('--bfloat16 is for a whole model of policy = "causal", and not for an adapter')
    step = find_checkpoint(run, checkpoint, Terminal())
    if step is None:
        raise BadInput(f"{run}: has no checkpoint yet")
    check_base_model(run, recipe)

    from sapwood.policies.learners import load_policy  # This imports torch.

    folder = RunFolder(run)
    stage = StagePosition.during(step, folder.lines("stages.jsonl")).stage
    on_cpu = {"device": "cpu", "precision": "float32", "freeze": []}
    spec = make_spec(recipe.each_stage()[stage].model_copy(update=on_cpu))
    policy = load_policy(spec, Checkpoints(run).path(step))
    with whole_folder(target.absolute()) as export:
        if bfloat16:
            policy.export(export, prove=False, bfloat16=True)
            proof = _describe_rounding(*policy.rounding_effect(export))
        else:
            policy.export(export, adapter)
            unquantized = " with the original layers" if recipe.lora and recipe.lora.quantize else ""
            proof = f"Loaded again, it gives the policy's logits{unquantized}."
        add_card_and_deployment_files(export, spec, recipe, folder, stage, step, adapter)
        if bfloat16:
            with (export / "README.md").open("a", encoding="utf-8") as card:
                card.write(f"\n## Precision\n\n{proof}\n")
    return f"Wrote step {step} to {target}. {proof}"


def _describe_rounding(rounding: float, training: float) -> str:
    text = (
        f"Rounding to bfloat16 moved the logits by {rounding:.2g} on average, and training by {training:.2g}."
    )
    is_large = rounding > training / 4
    return text + (" Much of the training may be lost, so evaluate this export." if is_large else "")


def find_checkpoint(run: Path, which: str, terminal: Terminal) -> int | None:
    """Returns the step that "latest", "best" or a number stands for, or None if there is no latest."""
    checkpoints = Checkpoints(run)
    if which == "latest":
        latest, exported = checkpoints.latest(terminal.warn), read_manifest(run).get("export_step", 0)
        if latest is not None and latest < exported:
            terminal.warn(
                f"The latest checkpoint is from step {latest}, but {run / 'model'} is from step {exported}."
            )
        return latest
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


def check_base_model(run: Path, recipe: Recipe) -> None:
    """A checkpoint holds only the weights that were trained, so the rest must be as they were."""
    manifest = read_manifest(run)
    manifest["model"].pop("teacher_sha256", None)  # The student loads without its teacher, which may be gone.
    if changes := find_changes(manifest, {"model": model_identity(recipe, with_teacher=False)}):
        raise BadInput(f"{run}: {changes['model']}. If the model has moved, give model=FOLDER")
