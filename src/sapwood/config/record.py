"""The recipe as a run records it: plain values, with no rows, Python objects or secrets."""

import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w

from sapwood.config.recipe import Recipe
from sapwood.data.file_lists import is_file_list, may_be_source
from sapwood.data.tasks import DataConfig
from sapwood.envs.catalog import source_options
from sapwood.settings import PYTHON_OBJECT, Config, Mark
from sapwood.utils.text import redact

Table = dict[str, Any]

_SECRET_KEY = re.compile(r"(^|[_-]|(?<=[a-z])(?=[A-Z]))(?i:(api)?(key|secret|password|token|authorization))$")
_HIDDEN = re.compile(r"^\*\*\*$|://\*\*\*@|://\S*\?\*\*\*")
# These are kept to the letter, because `sapwood eval` reads them back and shows them to a model.
_PROMPT_KEYS = ("prompt", "system", "user", "assistant", "rubric", "hint", "teacher_system")


def to_table(recipe: Recipe) -> Table:
    """Returns the recipe as plain values. Secrets are hidden, and a Python object is only named."""
    with_rows = {"data": dict(recipe.data), "env_options": recipe.env_options, "mix": recipe.mix}
    changes = _without_rows(with_rows, recipe.env)
    stages = [_without_rows(stage, stage.get("env", recipe.env)) for stage in recipe.stages]
    table = plain(recipe.model_copy(update=changes | {"stages": _spell_none(stages)}))
    if recipe.epochs:
        del table["steps"]
    if not recipe.mix:
        del table["mix"]
    del table["accept_changes"]  # It is a choice for one resume, and the next must not inherit it.
    return table


def to_toml(recipe: Recipe) -> str:
    return tomli_w.dumps(to_table(recipe), multiline_strings=True)


def closest_to_record(recipes: Sequence[Recipe], record: Path) -> Recipe:
    """Returns the recipe that differs in the fewest settings from a run's own copy, or the first of those."""
    try:
        recorded = tomllib.loads(record.read_text(encoding="utf-8"))
    except (OSError, ValueError):  # The resume reports a folder that it cannot use.
        return recipes[0]
    return min(recipes, key=lambda recipe: _count_differences(to_table(recipe), recorded))


def _count_differences(value: Any, recorded: Any) -> int:
    if isinstance(value, dict) and isinstance(recorded, dict):  # A record lacks the keys of later releases.
        return sum(_count_differences(value.get(key), member) for key, member in recorded.items())
    return int(value != recorded)


def hidden_keys(section: Any, path: str = "") -> list[str]:
    """Returns the dotted keys of a recorded recipe from which a secret was removed when it was written."""
    if isinstance(section, Config | Mapping):
        members = dict(section).items()
        return [key for name, member in members for key in hidden_keys(member, f"{path}{name}.")]
    values = section if isinstance(section, list) else [section]
    return [path[:-1]] if any(isinstance(value, str) and _HIDDEN.search(value) for value in values) else []


def plain(value: Any, key: str = "") -> Any:
    """Returns a setting as TOML can hold it. `key` is its name, which may say that it is a secret."""
    if isinstance(value, Config):
        value = dict(value)
    if isinstance(value, Mapping):
        return {plain(name): plain(member, str(name)) for name, member in value.items() if member is not None}
    if isinstance(value, list | tuple):
        return [plain(member, key) for member in value]
    if isinstance(value, str):
        if _SECRET_KEY.search(key):
            return "***"
        return value if key in _PROMPT_KEYS else redact(value)
    if isinstance(value, bool | int | float):
        return value
    return f"{PYTHON_OBJECT} {getattr(value, '__name__', type(value).__name__)}"


def _spell_none(value: Any) -> Any:
    """Replaces None with "none". In a stage either removes a key, and TOML has only the word."""
    if isinstance(value, dict):
        return {key: "none" if member is None else _spell_none(member) for key, member in value.items()}
    return [_spell_none(member) for member in value] if isinstance(value, list) else value


def _without_rows(settings: Table, env: Any) -> Table:
    """Returns the settings with a name in place of any rows that were given from Python."""
    settings = dict(settings)
    if isinstance(settings.get("data"), dict):
        data = settings["data"] = dict(settings["data"])
        for key, value in data.items():
            if Mark.ROWS in DataConfig.marks(key):
                data[key] = _name_of_rows(value)
            elif Mark.NAMED_ROWS in DataConfig.marks(key) and isinstance(value, dict):
                data[key] = {name: _name_of_rows(rows) for name, rows in value.items()}
    if isinstance(options := settings.get("env_options"), dict):
        sources = source_options(env)
        settings["env_options"] = {
            key: _name_of_rows(value) if key in sources else value for key, value in options.items()
        }
    if isinstance(mix := settings.get("mix"), list):
        settings["mix"] = [_spell_none(_without_rows(entry, entry.get("env", env))) for entry in mix]
    return settings


def _name_of_rows(source: Any) -> Any:
    if is_file_list(source) and all(map(may_be_source, source)):
        return [os.fspath(file) for file in source]
    return source if isinstance(source, str | None) else PYTHON_OBJECT
