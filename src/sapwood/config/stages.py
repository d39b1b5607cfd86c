"""How a table of `[[stages]]` overrides the rest of the recipe."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from sapwood.algorithms.base import find_algorithm
from sapwood.errors import BadInput
from sapwood.settings import WHOLE_RUN, Config

if TYPE_CHECKING:
    from sapwood.config.recipe import Recipe

Table = dict[str, Any]


def merge(recipe: "Recipe", stage: Mapping[str, Any]) -> Table:
    """Returns the table of a stage's whole recipe. A section is merged key by key, and "none" removes."""
    table = _inherited(recipe, stage)
    for key, value in stage.items():
        if key == "name":
            continue
        if recipe.section_class(key) and isinstance(value, Mapping):
            section = table[key] = dict(table.get(key) or {})
            for inner_key, inner_value in value.items():
                _override(section, inner_key, inner_value)
        else:
            _override(table, key, value)
    return table


def changed_whole_run_keys(recipe: "Recipe", stage: "Recipe") -> list[str]:
    """Returns the keys within sections that hold for the whole run, and that the stage has changed."""
    changed = []
    for name in sorted({*dict(recipe), *dict(stage)}):
        if section_class := recipe.section_class(name):
            for key in section_class.keys_marked(WHOLE_RUN):
                default = section_class.model_fields[key].default
                if getattr(recipe.section(name), key, default) != getattr(stage.section(name), key, default):
                    changed.append(f"{name}.{key}")
    return changed


def _explicit_settings(config: Config) -> Table:
    """Returns the settings that were given, without the defaults."""
    values = {name: getattr(config, name) for name in config.model_fields_set}
    return {
        name: _explicit_settings(value) if isinstance(value, Config) else value
        for name, value in values.items()
    }


def _inherited(recipe: "Recipe", stage: Mapping[str, Any]) -> Table:
    """Returns the recipe's settings, less those that make no sense beside what the stage sets."""
    table = _explicit_settings(recipe)
    table.pop("stages", None)

    algorithm = stage.get("algorithm")
    name = algorithm.get("name") if isinstance(algorithm, Mapping) else None
    if name not in (None, recipe.algorithm.name):
        table.pop("algorithm", None)
    if not _needs_critic(name or recipe.algorithm.name):
        table.pop("critic", None)

    data = stage.get("data")
    if isinstance(data, Mapping) and "eval" in data and table.get("data", {}).get("eval_fraction"):
        del table["data"]["eval_fraction"]
    for key, alternative in (("steps", "epochs"), ("epochs", "steps")):
        if stage.get(key) not in (None, "none"):
            table.pop(alternative, None)
    if "env" in stage:
        table.pop("env_options", None)
    return table


def _needs_critic(algorithm_name: Any) -> bool:
    try:
        return find_algorithm(str(algorithm_name)).needs_critic
    except BadInput:  # Validating the stage reports the name, with its place.
        return False


def _override(table: Table, key: str, value: Any) -> None:
    # For sandbox.backend, "none" is a value of its own.
    if value is None or (isinstance(value, str) and value == "none" and key != "backend"):
        table.pop(key, None)
    else:
        table[key] = value
