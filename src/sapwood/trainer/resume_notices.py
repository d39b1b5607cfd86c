"""Tells the user what a resume does differently from before, where that needs no `accept_changes`."""

import tomllib
from collections.abc import Iterator, Mapping
from typing import Any

from sapwood.config.recipe import Recipe
from sapwood.config.record import to_toml
from sapwood.settings import FREE_ON_RESUME
from sapwood.trainer.manifest import Manifest
from sapwood.trainer.resume import FolderState

_EVIDENT = ("out", "steps", "epochs")


def freely_changed_settings(folder: FolderState, recipe: Recipe) -> list[str]:
    """Describes each setting that a resume may change, and that differs from the run's last recipe."""
    try:
        old = _free_settings(tomllib.loads((folder.path / "recipe.toml").read_text(encoding="utf-8")))
    except (OSError, ValueError):  # It is about to be written again.
        return []
    new = _free_settings(tomllib.loads(to_toml(recipe)))
    # A key that only the new recipe has is either newly set, or newer than the run and at its default.
    defaults = _free_settings(tomllib.loads(to_toml(Recipe.model_validate({}))))
    old, new = defaults | old, defaults | new
    return [
        f"{key} was {old.get(key, 'unset')} and is now {new.get(key, 'unset')}"
        for key in sorted(old.keys() | new.keys())
        if old.get(key) != new.get(key)
    ]


def _free_settings(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    free: dict[str, Any] = {}
    for key, value in table.items():
        is_free = FREE_ON_RESUME in Recipe.marks(key) and key not in _EVIDENT
        if key == "stages":
            for number, stage in enumerate(value):
                free |= _free_settings(stage, f"stages.{number}.")
        elif (section_class := Recipe.section_class(key)) and isinstance(value, dict):
            names = [name for name in value if is_free or FREE_ON_RESUME in section_class.marks(name)]
            free |= {f"{prefix}{key}.{name}": value[name] for name in names}
        elif is_free:
            free[prefix + key] = value
    return free


def resume_warnings(folder: FolderState, manifest: Manifest, stage: Recipe) -> Iterator[str]:
    """Yields a warning for each difference that changes what is learned, or that replaces a later model."""
    earlier = folder.manifest
    if earlier is None or not folder.step:
        return
    if (exported := earlier.get("export_step", 0)) > folder.step:
        yield (
            f"{folder.path / 'model'} is from step {exported}, but the latest whole checkpoint is from step "
            f"{folder.step}. The steps after that are trained again, and that model is then replaced. To "
            "keep it, stop now and copy it."
        )
    if earlier["steps"] != manifest["steps"] and stage.optimizer.schedule != "constant":
        yield (
            f"The run now has {manifest['steps']} steps and not {earlier['steps']}, so its "
            f"{stage.optimizer.schedule} schedule is stretched to fit, and the learning rate jumps."
        )
    old, new = (one.get("hardware", {}).get("precision") for one in (earlier, manifest))
    if old not in (None, new):
        yield f"The run was trained in {old}, and goes on in {new}."
