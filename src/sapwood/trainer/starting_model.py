"""Lets a recipe's `model` name a run folder or one of its checkpoints, by turning that into a model folder.

A new run keeps the result in its own folder, since the other run may go on, prune its checkpoints, or be
deleted. The other run is only read.
"""

import contextlib
import os
import shlex
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from sapwood.config.recipe import Recipe
from sapwood.errors import BadInput
from sapwood.runs.checkpoints import whole_folder
from sapwood.runs.files import read_json, to_json, write_whole
from sapwood.runs.folder import read_manifest
from sapwood.runs.hashes import differences, hash_value
from sapwood.runs.terminal import Terminal
from sapwood.trainer.exporting import export_saved, find_checkpoint

_KEPT = ".base"  # It is hidden, so that `out` still counts as empty until the run has begun.
_SOURCE = "source.json"  # Beside a kept model, it holds the value of `model` that it was made from.


class SavedModel(NamedTuple):
    run: Path
    checkpoint: str  # "latest", or a step.

    @classmethod
    def at(cls, name: str | None) -> "SavedModel | None":
        """Returns None unless `name` is a run folder, or a checkpoint inside one."""
        if not name or (Path(name) / "config.json").exists():
            return None
        path = Path(os.path.normpath(Path(name).absolute()))
        if (path / "manifest.json").is_file():
            return cls(path, "latest")
        step, run = path.name.removeprefix("step-"), path.parent.parent
        if step.isdecimal() and path.parent.name == "checkpoints" and (run / "manifest.json").is_file():
            return cls(run, str(int(step)))
        return None


def starting_model(recipe: Recipe, terminal: Terminal, stack: ExitStack, keep: bool) -> str | None:
    """Returns what to load for the recipe's `model`. With `keep`, what has to be written goes into `out`."""
    if recipe.model is None:
        return None
    out = Path(recipe.out) if recipe.out else None
    if out and (kept := _kept_model(out)) and _stands_for(kept, recipe.model):
        return str(kept)
    saved = SavedModel.at(recipe.model)
    if saved is None:
        if (Path(recipe.model) / "weights-0000.safetensors").exists():
            raise BadInput(
                f"model: {recipe.model} is a checkpoint outside its run folder, and holds only the weights "
                "that were trained. Name it inside that folder, as RUN/checkpoints/step-STEP"
            )
        return recipe.model
    if out and out.resolve().is_relative_to(saved.run.resolve()):
        raise BadInput(
            f"out: {out} would write into {saved.run}, which `model` names. Set another `out`, or to go on "
            f"with that run itself: sapwood train {shlex.quote(str(saved.run / 'recipe.toml'))} steps=MORE"
        )
    manifest = read_manifest(saved.run)
    _check_fits(recipe, saved.run, manifest["model"])

    step = find_checkpoint(saved.run, saved.checkpoint, terminal)
    export, hashes = saved.run / "model", manifest.get("export")
    has_export = bool(hashes) and step in (None, manifest.get("export_step"))
    has_export = has_export and not differences(export, manifest["export"])
    if step is None and not has_export:
        raise BadInput(f"model: {saved.run} has no checkpoint yet, and no whole export")
    step = manifest["export_step"] if step is None else step
    terminal.say(f"The model is step {step} of {saved.run}.")
    if keep and out:
        shelf = out / _KEPT / hash_value(recipe.model)[:8]
        stack.callback(_remove_unless_used, out, shelf, out.exists())
        shelf.mkdir(parents=True, exist_ok=True)
        write_whole(shelf / _SOURCE, to_json(recipe.model))
    elif has_export:
        return str(export)
    else:
        shelf = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="sapwood-model-")))

    target = shelf / f"{saved.run.name}-step-{step}"
    shutil.rmtree(target, ignore_errors=True)  # A start that was killed may have left it.
    if has_export:
        _copy(export, target, manifest["export"])
        return str(target)
    try:
        export_saved(saved.run, target, (), str(step), adapter=False)
    except BadInput as error:
        raise BadInput(
            f"model: step {step} of {saved.run} cannot be loaded: {error}\nMend that with overrides to "
            f"`sapwood export {shlex.quote(str(saved.run))} DIR --checkpoint {step}`, and then set model=DIR"
        ) from None
    return str(target)


def _kept_model(out: Path) -> Path | None:
    """Returns the copy that the run in `out` began with, if it has one. The run may have moved since."""
    if not (out / _KEPT).is_dir() or not (out / "manifest.json").is_file():
        return None
    last_parts = Path(read_json(out / "manifest.json")["model"]["name"]).parts[-3:]
    kept = out.joinpath(*last_parts)
    return kept if last_parts[0] == _KEPT and kept.is_dir() else None


def _stands_for(kept: Path, model: str) -> bool:
    """Whether `model` names what the copy was made from, or the copy itself before its run was moved."""
    parts, source = Path(model).parts, Path(read_json(kept.parent / _SOURCE))
    # A recipe's path stays relative once its folder is gone, so only the ends are compared.
    return bool(parts) and (source.parts[-len(parts) :] == parts or parts[-3:] == kept.parts[-3:])


def _remove_unless_used(out: Path, shelf: Path, out_existed: bool) -> None:
    """Leaves `out` as it was found if the run was refused, or never began."""
    if (kept := _kept_model(out)) and kept.parent == shelf:
        return
    shutil.rmtree(shelf, ignore_errors=True)
    with contextlib.suppress(OSError):  # Only an empty folder can be removed.
        shelf.parent.rmdir()
        if not out_existed:
            out.rmdir()


def _check_fits(recipe: Recipe, run: Path, identity: dict[str, str]) -> None:
    """Refuses a recipe that would lose part of what the run learned, or would apply part of it twice."""
    policy = identity.get("policy", "causal")
    is_same = policy == recipe.policy.rpartition(":")[2]
    if not is_same and (policy != "causal" or recipe.policy != "memory"):  # A memory can be added.
        raise BadInput(
            f'model: {run} trained policy = "{policy}", and this recipe has "{recipe.policy}". '
            f"Set policy={policy}, or to take only its exported files, model={run / 'model'}"
        )
    if recipe.lora and recipe.lora.adapter and "adapter_sha256" in identity:
        raise BadInput(f"lora.adapter: the weights of {run} already include one. Set lora.adapter=none")


def _copy(export: Path, target: Path, names: dict[str, str]) -> None:
    with whole_folder(target) as folder:
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(export / name, folder / name)
