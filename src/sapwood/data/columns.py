"""Finds a value in a row: by its usual name, by a dotted path, in any letter case."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from sapwood.episode import Task

PROMPTS = (
    *("prompt", "messages", "question", "problem", "instruction", "query", "input", "task", "text"),
    "question_content",  # LiveCodeBench's
)
CONVERSATIONS = ("conversations", "conversation")  # ShareGPT's names for `messages`
SIDES = ("chosen", "rejected")
ANSWERS = (
    "reward_model.ground_truth",
    "answer",
    "answers",
    "golden_answers",
    "ground_truth",
    "final_answer",
    "expected_answer",
    "solution",
    "target",
    "label",
    "output",
)
# Other parts look these up by their exact names, so they are respelt when a row is read.
FIXED = ("completion", "completion_ids", "tests", "test_list", "test_setup_code", "triples", "tools")

MISSING: Any = object()


@lru_cache(maxsize=4096, typed=True)
def fold(name: Any) -> str:
    """The form in which `Final Answer ` and `final_answer` are the same name."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


@lru_cache(maxsize=1024)
def _spellings(names: tuple[Any, ...]) -> dict[str, Any]:
    return {fold(name): name for name in reversed(names)}


@lru_cache(maxsize=1024)
def _steps(path: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^.\[\]'\"]+", path))


def _step(value: Any, name: str) -> Any:
    if isinstance(value, dict | Mapping):
        if name in value:
            return value[name]
        return value.get(_spellings(tuple(value)).get(fold(name), MISSING), MISSING)
    if isinstance(value, list | tuple) and name.isdecimal() and int(name) < len(value):
        return value[int(name)]
    return MISSING


def lookup(row: Mapping[str, Any], path: str) -> Any:
    """The value at `name`, `name.field` or `name[0]`, or MISSING."""
    value = _step(row, path)
    if value is MISSING and len(steps := _steps(path)) > 1:
        value = row
        for name in steps:
            value = _step(value, name)
    return value


@lru_cache(maxsize=1024)
def _present(usual: tuple[str, ...], names: tuple[Any, ...]) -> tuple[str, ...]:
    return tuple(path for path in usual if _steps(path)[0] in _spellings(names))


def present(row: Mapping[str, Any], usual: tuple[str, ...]) -> tuple[str, ...]:
    """Those of the usual columns that the row has."""
    return _present(usual, tuple(row))


def first_of(row: Mapping[str, Any], usual: tuple[str, ...]) -> tuple[str | None, Any]:
    """The first of the usual columns that holds a value, and that value."""
    for path in _present(usual, tuple(row)):
        value = lookup(row, path)
        if value is not MISSING and value is not None:
            return path, value
    return None, None


def prompt_column(row: Mapping[str, Any]) -> tuple[str | None, Any]:
    """A conversation comes before the vaguest names: beside one, `task` or `text` is seldom the prompt."""
    column, value = first_of(row, PROMPTS)
    if column in (None, "input", "task", "text"):
        name, listed = first_of(row, CONVERSATIONS)
        first = listed[0] if isinstance(listed, list) and listed else None
        if isinstance(first, Mapping) and present(first, ("role", "from")):
            return name, listed
    return column, value


@lru_cache(maxsize=1024)
def _respelt(names: tuple[Any, ...]) -> dict[Any, str]:
    return {name: fold(name) for name in names if fold(name) in FIXED and fold(name) not in names}


def with_fixed_names(row: dict[str, Any]) -> dict[str, Any]:
    changes = _respelt(tuple(row))
    return {changes.get(name, name): value for name, value in row.items()} if changes else row


def gold_ids(task: Task) -> list[str]:
    """Of the passages that support the answer."""
    given = lookup(task.columns, "gold_ids")
    if is_blank(given := given.tolist() if hasattr(given, "tolist") else given):
        return []
    return [str(one).strip() for one in (given if isinstance(given, list | tuple) else [given])]


def is_blank(value: Any) -> bool:
    """True of None, NaN, white space and empty lists. Zero and False are values."""
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, list | tuple | dict):
        return not value
    return value is None or value is MISSING or (isinstance(value, float) and value != value)
