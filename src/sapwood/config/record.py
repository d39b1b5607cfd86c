"""The recipe as a run records it: plain values, with no rows, Python objects or secrets."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import tomli_w

from sapwood.config.reading import PYTHON_OBJECT, Table, converted
from sapwood.config.recipe import Recipe
from sapwood.data.file_lists import is_file_list, may_be_source
from sapwood.envs.catalog import source_options
from sapwood.settings import Config
from sapwood.utils.text import redact

_SECRET_KEY = re.compile(r"(^|[_-]|(?<=[a-z])(?=[A-Z]))(?i:(api)?(key|secret|password|token|authorization))$")
_HIDDEN = re.compile(r"^\*\*\*$|://\*\*\*@|://\S*\?\*\*\*")


def to_table(recipe: Recipe) -> Table:
    """Plain values, with no secrets. What came as a Python object is only named."""

    def options(env: Any) -> Callable[[Any], Any]:
        return lambda given: converted(given, **dict.fromkeys(source_options(env), _named))

    stages = [
        converted(stage, data=_without_rows, env_options=options(stage.get("env", recipe.env)))
        for stage in recipe.stages
    ]
    changes = {
        "data": _without_rows(dict(recipe.data)),
        "env_options": options(recipe.env)(recipe.env_options),
    }
    table = _plain(recipe.model_copy(update=changes | {"stages": _spelt(stages)}))
    if recipe.epochs:
        del table["steps"]
    del table["accept_changes"]  # a choice for one resume, which must not be inherited
    return table


def _spelt(value: Any) -> Any:
    """In a stage, None removes a key, and TOML has only the word for it."""
    if isinstance(value, dict):
        return {key: "none" if member is None else _spelt(member) for key, member in value.items()}
    return [_spelt(member) for member in value] if isinstance(value, list) else value


def _named(source: Any) -> Any:
    if is_file_list(source) and all(map(may_be_source, source)):
        return [os.fspath(one) for one in source]
    return source if isinstance(source, str | None) else PYTHON_OBJECT


def _without_rows(data: Table) -> Table:
    def each(sources: Any) -> Any:
        return {name: _named(one) for name, one in sources.items()} if isinstance(sources, dict) else sources

    return converted(data, train=_named, eval=_named, extra_eval=each)


def _plain(value: Any, key: str = "") -> Any:
    if isinstance(value, Config):
        value = dict(value)
    if isinstance(value, Mapping):
        return {
            _plain(name): _plain(member, str(name)) for name, member in value.items() if member is not None
        }
    if isinstance(value, list | tuple):
        return [_plain(member, key) for member in value]
    if isinstance(value, str):
        if _SECRET_KEY.search(key):
            return "***"
        # Prompts are kept to the letter, since evaluation reads them back.
        return value if key in ("prompt", "system", "user", "assistant", "rubric") else redact(value)
    if isinstance(value, bool | int | float):
        return value
    return f"{PYTHON_OBJECT} {getattr(value, '__name__', type(value).__name__)}"


def hidden_keys(section: Any, path: str = "") -> list[str]:
    """The keys of a recipe that was read back, whose secrets were taken out when it was written."""
    if isinstance(section, Config | Mapping):
        members = dict(section).items()
        return [key for name, member in members for key in hidden_keys(member, f"{path}{name}.")]
    values = section if isinstance(section, list) else [section]
    return [path[:-1]] if any(isinstance(one, str) and _HIDDEN.search(one) for one in values) else []


def to_toml(recipe: Recipe) -> str:
    return tomli_w.dumps(to_table(recipe), multiline_strings=True)
