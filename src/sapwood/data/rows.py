"""Restores the columns that hold lists or objects, whichever format or library the row came through."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from sapwood.data.columns import CONVERSATIONS, SIDES, fold, is_blank
from sapwood.data.messages import is_message, speaker
from sapwood.data.nested import parse, restored, without_arrays, without_nulls
from sapwood.episode import Task
from sapwood.errors import BadInput

_LISTS = ("interactions", "completion_ids", "gold_ids", "triples", "tripleset", "evidence")
_LIKE_OBJECTS = re.compile(r"""[\s"\\]*+(\[[\s"\\]*+)?\{[\s\\]*+["']""")
_USERS_OWN = (*_LISTS, *CONVERSATIONS, "answers", "golden_answers", "history", "tools", "extra_info")


class RestoredRow(dict[str, Any]):
    texts: dict[str, str]  # the columns that came as text, as they came


def restored_row(place: str, row: Mapping[str, Any], prompt: str | None = None) -> Mapping[str, Any]:
    """The row itself if it needs nothing. `prompt` names a further column that may hold messages."""
    changes = {}
    for name, reader in _readers(tuple(row), prompt):
        try:
            if (value := reader(row[name])) is not row[name]:
                changes[name] = value
        except (ValueError, RecursionError) as error:
            raise BadInput(
                f"{place}: `{name}` cannot be read as JSON: {error} (got {row[name]!r:.60})"
            ) from None
    if not changes:
        return row
    restored = RestoredRow({**row, **changes})
    own = {name: row[name] for name in changes if isinstance(row[name], str) and fold(name) in _USERS_OWN}
    restored.texts = getattr(row, "texts", {}) | own
    return restored


def as_given(task: Task) -> Task:
    """The task for a user's own code, which may decode a column's text itself, as it would in TRL."""
    if not (texts := getattr(task.columns, "texts", None)):
        return task
    answer = next((text for name, text in texts.items() if task.columns[name] is task.answer), task.answer)
    return replace(task, answer=answer, columns={**task.columns, **texts})


@lru_cache(maxsize=1024)
def _readers(names: tuple[Any, ...], prompt: str | None) -> list[tuple[Any, Any]]:
    known = {
        **dict.fromkeys(("prompt", fold(prompt or "prompt")), _text_or_messages),
        **dict.fromkeys(("completion", *SIDES), _reply),
        **dict.fromkeys(("messages", *CONVERSATIONS), _conversation),
        **dict.fromkeys(_LISTS, _list),
        **dict.fromkeys(("answers", "golden_answers"), _answers),
        **dict.fromkeys(("extra_info", "reward_model"), _object),
        "history": _history,
        "tools": _tools,
    }
    return [(name, known.get(fold(name), _other)) for name in names]


def _other(value: Any) -> Any:
    return without_arrays(value, numbers=False) if isinstance(value, np.ndarray) else value


def _list(value: Any) -> Any:
    return found if isinstance(found := restored(value), list) else value


def _history(value: Any) -> Any:
    found = restored(value)
    if isinstance(found, list) and all(isinstance(one, list | tuple | dict) for one in found):
        return found
    return _other(value)  # it holds no turns, so it is the user's own


def _answers(value: Any) -> Any:
    found = restored(value)
    is_squad = isinstance(found, dict) and ("text" in found or "target" in found)
    return found if isinstance(found, list) or is_squad else value


def _object(value: Any) -> Any:
    if not isinstance(value, str):
        is_missing = isinstance(value, float) and is_blank(value)  # as pandas marks it
        return None if is_missing else without_arrays(value, numbers=False)
    return None if value == "null" else _declared(value)


def _declared(value: Any) -> Any:
    """Where objects are expected, broken JSON must not be taken for text."""
    return parse(value) if isinstance(value, str) and _LIKE_OBJECTS.match(value) else restored(value)


def _conversation(value: Any) -> Any:
    if isinstance(value, str) and not _LIKE_OBJECTS.match(value):
        return [] if value.strip() == "[]" else value
    if not isinstance(value, list):  # what is nested in a message is restored when it is read
        value = _declared(value)
    if isinstance(value, dict) and value and all(isinstance(one, list) for one in value.values()):
        # `datasets` stores a Sequence of objects as an object of lists.
        return [dict(zip(value, fields, strict=True)) for fields in zip(*value.values(), strict=True)]
    if isinstance(value, tuple) or (isinstance(value, list) and any(isinstance(one, str) for one in value)):
        return [restored(one) for one in value]
    return value


def _text_or_messages(value: Any) -> Any:
    """Text stays text unless it is, from end to end, a list of messages."""
    if isinstance(value, str) and not _LIKE_OBJECTS.match(value):
        return value
    try:
        found = _conversation(value)
    except ValueError:
        return value
    if isinstance(found, list) and found and all(map(is_message, found)):
        return found
    return value if isinstance(value, str) else without_arrays(value, numbers=False)


def _reply(value: Any) -> Any:
    """A reply may also be one message of the assistant's."""
    if isinstance(value, str) and not _LIKE_OBJECTS.match(value):
        return value
    if is_message(found := restored(value)) and speaker(found) not in ("user", "human", "system"):
        return found
    return _text_or_messages(value)


def _tools(value: Any) -> Any:
    if is_blank(found := _declared(value)) or found == "null":
        return value if isinstance(value, list) else []
    if not isinstance(found, list | tuple | dict):
        return value
    tools = [_schema(one) for one in ([found] if isinstance(found, dict) else found)]
    # `"default": null` is meant, unless other nulls show that the schemas were padded.
    if without_nulls(tools, keep=("default", "const")) != tools:
        tools = without_nulls(tools)
    return value if isinstance(value, list) and found is value and tools == value else tools


def _schema(value: Any) -> Any:
    if not isinstance(value := _declared(value), dict):
        return value
    if value.get("function") is not None:
        return {**value, "function": _schema(value["function"])}
    return {**value, "parameters": _declared(value["parameters"])} if "parameters" in value else value
