"""Looks up values in a row of data, by a column's usual names or by a dotted path, in any letter case."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from sapwood.episode import Task

# The usual names of the prompt's column and of the answer's, in order of preference.
PROMPTS = (
    "prompt",
    "messages",
    "question",
    "problem",
    "instruction",
    "query",
    "input",
    "task",
    "text",
    "question_content",  # LiveCodeBench uses this name.
)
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
CONVERSATIONS = ("conversations", "conversation")  # These are ShareGPT's names for `messages`.
SIDES = ("chosen", "rejected")  # These columns hold the two sides of a preference pair.
# Other modules look these columns up by their exact names, so other spellings are renamed on reading.
EXACT_NAMES = ("completion", "completion_ids", "tests", "test_list", "test_setup_code", "triples", "tools")

# `lookup` returns this for a column that does not exist, because None is a value that a column can hold.
MISSING: Any = object()


@lru_cache(maxsize=4096, typed=True)
def normalise_name(name: Any) -> str:
    """Normalises a column name, so that `Final Answer ` and `final_answer` compare equal."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


@lru_cache(maxsize=1024)
def _spellings(names: tuple[Any, ...]) -> dict[str, Any]:
    """Maps each normalised name to its first spelling among `names`."""
    return {normalise_name(name): name for name in reversed(names)}


@lru_cache(maxsize=1024)
def _split_path(path: str) -> tuple[str, ...]:
    """Splits a path such as `a.b[0]` into ("a", "b", "0")."""
    return tuple(re.findall(r"[^.\[\]'\"]+", path))


def top_level_name(path: str) -> str:
    """Returns the column in which a path such as `a.b[0]` begins."""
    return next(iter(_split_path(path)), path)


def _member(container: Any, name: str) -> Any:
    """Returns a mapping's value under any spelling of `name`, a list's item at that index, or MISSING."""
    if isinstance(container, dict | Mapping):
        if name in container:
            return container[name]
        spelling = _spellings(tuple(container)).get(normalise_name(name), MISSING)
        return container.get(spelling, MISSING)
    if isinstance(container, list | tuple) and name.isdecimal() and int(name) < len(container):
        return container[int(name)]
    return MISSING


def lookup(row: Mapping[str, Any], path: str) -> Any:
    """Returns the row's value at a path such as `name`, `name.field` or `name[0]`, or else MISSING."""
    value = _member(row, path)
    if value is MISSING and len(names := _split_path(path)) > 1:
        value = row
        for name in names:
            value = _member(value, name)
    return value


@lru_cache(maxsize=1024)
def _present_columns(candidates: tuple[str, ...], row_names: tuple[Any, ...]) -> tuple[str, ...]:
    return tuple(path for path in candidates if _split_path(path)[0] in _spellings(row_names))


def present_columns(row: Mapping[str, Any], candidates: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the candidate columns that the row has, under any spelling."""
    return _present_columns(candidates, tuple(row))


def first_of(row: Mapping[str, Any], candidates: tuple[str, ...]) -> tuple[str | None, Any]:
    """Returns the name and value of the first candidate column that is not null, or else (None, None)."""
    for path in _present_columns(candidates, tuple(row)):
        value = lookup(row, path)
        if value is not MISSING and value is not None:
            return path, value
    return None, None


def prompt_column(row: Mapping[str, Any]) -> tuple[str | None, Any]:
    """Returns the name and value of the column that holds the prompt, or else (None, None).

    A ShareGPT conversation is preferred to `input`, `task` and `text`, which are seldom the prompt in a row
    that has both.
    """
    column, value = first_of(row, PROMPTS)
    if column in (None, "input", "task", "text"):
        conversation_column, messages = first_of(row, CONVERSATIONS)
        first_message = messages[0] if isinstance(messages, list) and messages else None
        if isinstance(first_message, Mapping) and present_columns(first_message, ("role", "from")):
            return conversation_column, messages
    return column, value


@lru_cache(maxsize=1024)
def _renames(names: tuple[Any, ...]) -> dict[Any, str]:
    return {
        name: normalise_name(name)
        for name in names
        if normalise_name(name) in EXACT_NAMES and normalise_name(name) not in names
    }


def with_exact_names(row: dict[str, Any]) -> dict[str, Any]:
    """Returns the row with other spellings of EXACT_NAMES corrected, such as `Test List` to `test_list`."""
    renames = _renames(tuple(row))
    if not renames:
        return row
    return {renames.get(name, name): value for name, value in row.items()}


def gold_ids(task: Task) -> list[str]:
    """Returns the ids of the passages that support the task's answer, from its `gold_ids` column."""
    ids = lookup(task.columns, "gold_ids")
    if hasattr(ids, "tolist"):
        ids = ids.tolist()
    if is_blank(ids):
        return []
    if not isinstance(ids, list | tuple):
        ids = [ids]
    return [str(passage_id).strip() for passage_id in ids]


def is_blank(value: Any) -> bool:
    """Returns whether a value is None, MISSING, NaN, white space or an empty container. Zero is not blank."""
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, list | tuple | dict):
        return not value
    return value is None or value is MISSING or (isinstance(value, float) and value != value)
