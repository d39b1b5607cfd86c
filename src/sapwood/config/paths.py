"""Makes the paths in a recipe absolute. A setting's marks say whether it may hold one, and of what kind.

This runs before validation, so a value of the wrong type is left as it is, for the recipe to refuse.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sapwood import registry
from sapwood.algorithms.base import DEFAULT_ALGORITHM, Algorithm, find_algorithm
from sapwood.config.recipe import Recipe
from sapwood.data.file_lists import is_file_list, may_be_source
from sapwood.envs.catalog import source_options
from sapwood.errors import BadInput
from sapwood.settings import PYTHON_OBJECT, Config, Mark
from sapwood.utils.text import is_url
from sapwood.utils.usercode import split_reference

Table = dict[str, Any]


def make_absolute(table: Table, base: Path) -> Table:
    """Returns the recipe's table with each relative path, also within stages, taken as relative to `base`."""
    paths = _Paths(base)
    resolved = paths.in_recipe(table, {})
    stages = table.get("stages")
    if isinstance(stages, list | tuple) and all(isinstance(stage, dict) for stage in stages):
        resolved["stages"] = [paths.in_recipe(with_data_table(stage), resolved) for stage in stages]
    return resolved


def with_data_table(settings: Mapping[str, Any]) -> Table:
    """From Python, `data` may be the training rows themselves. This puts them under `data.train`."""
    if "data" in settings and not isinstance(settings["data"], dict):
        return {**settings, "data": {"train": settings["data"]}}
    return dict(settings)


class _Paths:
    def __init__(self, base: Path) -> None:
        self._base = base

    def in_recipe(self, table: Table, above: Table) -> Table:
        """`above` is the rest of the recipe if `table` is a stage, which may inherit a name from there."""
        resolved = self._in_section(table, Recipe)
        if isinstance(algorithm := resolved.get("algorithm"), dict):
            resolved["algorithm"] = self._in_section(algorithm, _algorithm_class(algorithm, above))
        if isinstance(options := table.get("env_options"), dict):
            sources = source_options(table.get("env", above.get("env")))
            resolved["env_options"] = {
                key: self._rows(value) if key in sources else value for key, value in options.items()
            }
        mix = table.get("mix")
        if isinstance(mix, list | tuple) and all(isinstance(entry, dict) for entry in mix):
            resolved["mix"] = [self.in_recipe(with_data_table(entry), above | resolved) for entry in mix]
        return resolved

    def _in_section(self, table: Any, config_class: type[Config]) -> Any:
        if not isinstance(table, dict):
            return table
        return {key: self._in_setting(key, value, config_class) for key, value in table.items()}

    def _in_setting(self, key: str, value: Any, config_class: type[Config]) -> Any:
        if section_class := config_class.section_class(key):
            return self._in_section(value, section_class)
        resolvers = {
            Mark.FOLDER: self._path,
            Mark.MODEL: self._model,
            Mark.CODE: self._code,
            Mark.AGENT: self._agent,
            Mark.ROWS: self._rows,
            Mark.NAMED_ROWS: self._named_rows,
            Mark.REWARDS: self._rewards,
        }
        for mark in config_class.marks(key) & resolvers.keys():
            value = resolvers[mark](value)
        return value

    def _path(self, value: Any) -> Any:
        if not isinstance(value, str | os.PathLike) or (isinstance(value, str) and _is_no_path(value)):
            return value
        return os.path.normpath(self._base / Path(value).expanduser())

    def _code(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._code(member) for member in value]
        return self._path(value) if isinstance(value, str) and split_reference(value) else value

    def _agent(self, value: Any) -> Any:
        if isinstance(value, dict):
            command = value.get("command")
            if isinstance(command, list | tuple):
                words = [os.fspath(word) if isinstance(word, os.PathLike) else word for word in command]
                value = value | {"command": words}
            return value | {"folder": self._path(value.get("folder", "."))}
        return self._code(value)

    def _model(self, value: Any) -> Any:
        """A name is a folder if it begins like one or exists. Otherwise it is a name on the Hub."""
        is_folder = isinstance(value, str) and value and (value[0] in ".~" or (self._base / value).exists())
        return self._path(value) if is_folder or isinstance(value, os.PathLike) else self._code(value)

    def _rows(self, value: Any) -> Any:
        if not is_file_list(value, self._base):
            return self._path(value)
        return [self._listed_file(member) for member in value]

    def _listed_file(self, value: Any) -> Any:
        if isinstance(value, os.PathLike):  # It stays a Path, which may be all that tells it from a prompt.
            return Path(self._path(value))
        return self._path(value) if may_be_source(value, self._base) else value

    def _named_rows(self, table: Any) -> Any:
        return {name: self._rows(rows) for name, rows in table.items()} if isinstance(table, dict) else table

    def _rewards(self, rewards: Any) -> Any:
        if not isinstance(rewards, dict):
            return self._code(rewards)
        resolved = {}
        for key, options in rewards.items():
            if isinstance(options, dict) and key in registry.names("reward"):
                options = self._in_section(options, registry.load("reward", key).config_class)
            resolved[self._code(key)] = options
        return resolved


def _algorithm_class(table: Table, above: Table) -> type[Algorithm]:
    inherited = above["algorithm"] if isinstance(above.get("algorithm"), dict) else {}
    try:
        return find_algorithm(str((inherited | table).get("name", DEFAULT_ALGORITHM)))
    except BadInput:  # Validation reports the name, unless an override replaces it first.
        return find_algorithm(DEFAULT_ALGORITHM)


def _is_no_path(text: str) -> bool:
    reference = split_reference(text)
    is_module = reference is not None and not reference[0].endswith(".py")
    return text == "none" or text.startswith(("hub:", PYTHON_OBJECT)) or is_url(text) or is_module
