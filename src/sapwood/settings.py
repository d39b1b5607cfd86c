"""The base of every section of a recipe: unknown keys fail, and errors name their key."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from sapwood.errors import BadInput


def nearest(word: str, choices: Iterable[str]) -> str:
    """A hint to put after a message about an unknown name."""
    names = sorted(choices)
    close = difflib.get_close_matches(word, names, n=1, cutoff=0.6)
    return f"did you mean `{close[0]}`?" if close else f"choose from: {', '.join(names)}"


class Config(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    # Keys that people bring from other tools, each with the reason why it is not offered here.
    refused: ClassVar[Mapping[str, str]] = {}

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, Mapping) else ():
            if key in cls.refused:
                raise ValueError(f"`{key}` is not offered: {cls.refused[key]}")
            if key not in cls.model_fields:
                raise ValueError(f"unknown key `{key}`; {nearest(str(key), cls.model_fields)}")
        return values


C = TypeVar("C", bound=Config)


def parse(kind: type[C], values: Mapping[str, Any], place: str) -> C:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            key = ".".join(str(part) for part in problem["loc"])
            message = problem["msg"].removeprefix("Value error, ")
            if problem["type"] not in ("value_error", "missing"):
                given = problem["input"]  # a table may hold a secret
                message += f" (got {'a table' if isinstance(given, Mapping) else repr(given):.60})"
            problems.append(": ".join(part for part in (place, key, message) if part))
        raise BadInput("\n".join(problems)) from None
