"""The base class of every section of a recipe, and the marks with which a setting describes itself.

A setting is marked with `Annotated`, as in `timeout: Annotated[float, FREE_ON_RESUME] = 120.0`. A setting
with no mark may be set by a stage, is sent to a cluster's workers, and may not change on a resume.
"""

import difflib
import typing
from collections.abc import Iterable, Mapping
from enum import Enum, auto
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from sapwood.errors import BadInput

# A run's recipe.toml holds this, followed by a name, wherever the recipe held a Python object.
PYTHON_OBJECT = "<from Python>"


class Mark(Enum):
    WHOLE_RUN = auto()  # A stage may not set it.
    FREE_ON_RESUME = auto()  # A resume may change it without `accept_changes`.
    HASHED = auto()  # A resume compares a hash of what it names, so its value may change, as when files move.
    LAUNCHER_ONLY = auto()  # It is not sent to a cluster's learners. It may be large, or hold a secret.

    # The rest say that a setting may hold a path, which is relative to the recipe's file.
    FOLDER = auto()
    MODEL = auto()  # A folder, or a name on the Hugging Face Hub.
    CODE = auto()  # `file.py:name`, or a list of them.
    AGENT = auto()  # CODE, or a table whose command runs in the recipe's folder.
    ROWS = auto()  # A file, a list of files, `file.py:function`, or rows given from Python.
    NAMED_ROWS = auto()  # A table from names to ROWS.
    REWARDS = auto()  # A table from rewards to their options.


WHOLE_RUN = Mark.WHOLE_RUN
FREE_ON_RESUME = Mark.FREE_ON_RESUME
HASHED = Mark.HASHED
LAUNCHER_ONLY = Mark.LAUNCHER_ONLY


def nearest(word: str, choices: Iterable[str]) -> str:
    """Returns a hint to put after a message about an unknown name."""
    names = sorted(choices)
    close = difflib.get_close_matches(word, names, n=1, cutoff=0.6)
    return f"did you mean `{close[0]}`?" if close else f"choose from: {', '.join(names)}"


class Config(BaseModel):
    """A table of settings. It cannot be changed once it is made, and an unknown key is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    # Keys that people bring from other tools, each with the reason why it is not offered here.
    refused: ClassVar[Mapping[str, str]] = {}

    @classmethod
    def known_keys(cls) -> list[str]:
        return list(cls.model_fields)

    @classmethod
    def marks(cls, key: str) -> set[Mark]:
        """Returns the marks of one setting. An unknown key has none."""
        field = cls.model_fields.get(key)
        return {mark for mark in field.metadata if isinstance(mark, Mark)} if field else set()

    @classmethod
    def keys_marked(cls, mark: Mark) -> list[str]:
        return [key for key in cls.known_keys() if mark in cls.marks(key)]

    @classmethod
    def section_class(cls, key: str) -> "type[Config] | None":
        """Returns the class of the table that `key` holds, or None if it holds a plain value."""
        if key not in cls.model_fields:
            return None
        annotation = cls.model_fields[key].annotation
        is_list = typing.get_origin(annotation) is list
        for option in [] if is_list else [annotation, *typing.get_args(annotation)]:
            if isinstance(option, type) and issubclass(option, Config):
                return option
        return None

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, Mapping):
            for key in values:
                if key in cls.refused:
                    raise ValueError(f"`{key}` is not offered: {cls.refused[key]}")
                if key not in cls.known_keys():
                    raise ValueError(f"unknown key `{key}`; {nearest(str(key), cls.known_keys())}")
        return values


C = TypeVar("C", bound=Config)


def parse(config_class: type[C], values: Mapping[str, Any], place: str) -> C:
    """Validates `values`. Raises BadInput with a line for each problem, which names `place` and the key."""
    try:
        return config_class.model_validate(values)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            key = ".".join(str(part) for part in problem["loc"])
            message = problem["msg"].removeprefix("Value error, ")
            if problem["type"] not in ("value_error", "missing"):
                # A table is not quoted, because it may hold a secret.
                given = "a table" if isinstance(problem["input"], Mapping) else repr(problem["input"])
                message += f" (got {given:.60})"
            problems.append(": ".join(part for part in (place, key, message) if part))
        raise BadInput("\n".join(problems)) from None
