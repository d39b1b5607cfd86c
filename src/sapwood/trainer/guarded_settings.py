"""The settings that a resume may not change. A setting is one of them unless its marks say otherwise."""

from typing import Any

from sapwood.config.recipe import Recipe
from sapwood.config.record import to_table
from sapwood.data.tasks import DataConfig
from sapwood.rewards.code_hash import hash_code
from sapwood.rollout.config import RolloutConfig
from sapwood.settings import FREE_ON_RESUME, HASHED, Config, Mark
from sapwood.utils.usercode import split_reference


def is_guarded(config_class: type[Config], key: str) -> bool:
    """Whether a resume compares this key by its value. A section is guarded if any of its keys is."""
    if config_class.marks(key) & {FREE_ON_RESUME, HASHED}:
        return False
    section_class = config_class.section_class(key)
    return section_class is None or any(is_guarded(section_class, key) for key in section_class.known_keys())


def guarded_keys() -> list[str]:
    """Returns the guarded keys at the top of a recipe."""
    return [key for key in Recipe.known_keys() if is_guarded(Recipe, key)]


def guarded_settings(recipe: Recipe) -> dict[str, Any]:
    """Returns the guarded settings as JSON. Under `stages` is what each stage sets, by dotted key."""
    table = to_table(recipe)
    keys = [key for key in guarded_keys() if key != "stages"]
    settings = {key: _guarded_part(table.get(key), recipe.section(key)) for key in keys}

    stage_recipes = recipe.each_stage()
    stages: dict[str, Any] = {"count": len(stage_recipes)}
    for number, written in enumerate(table["stages"]):
        for key in (key for key in keys if key in written):
            value = _guarded_part(written[key], stage_recipes[number].section(key))
            if isinstance(value, dict):
                stages |= {f"{number}.{key}.{inner_key}": member for inner_key, member in value.items()}
            else:
                stages[f"{number}.{key}"] = value
    return settings | {"stages": stages}


def _guarded_mix(entries: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns what the entries of a mix set, by dotted key. Their data and their code are hashed instead."""
    settings = {"entries": ", ".join(entry["name"] for entry in entries)}
    for entry in entries:
        settings[f"{entry['name']}.weight"] = entry.get("weight", 1)
        for section, section_class in (("data", DataConfig), ("rollout", RolloutConfig)):
            table = entry.get(section)
            for key, value in table.items() if isinstance(table, dict) else ():
                if is_guarded(section_class, key):
                    settings[f"{entry['name']}.{section}.{key}"] = value
    return settings


def _guarded_part(recorded: Any, section: Any) -> Any:
    """Returns a recorded section without its unguarded keys, and with a hash in place of the user's code."""
    if isinstance(recorded, list) and recorded and all(isinstance(entry, dict) for entry in recorded):
        return _guarded_mix(recorded)
    if not isinstance(recorded, dict) or not isinstance(section, Config):
        return recorded
    guarded = {key: value for key, value in recorded.items() if is_guarded(type(section), key)}
    for key in guarded.keys() & section.keys_marked(Mark.CODE):
        code = getattr(section, key)
        if callable(code) or (isinstance(code, str) and split_reference(code)):
            guarded[key] = f"code with hash {hash_code(code)[:16]}"
    return guarded
