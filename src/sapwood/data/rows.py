"""Decodes the columns that hold lists or objects, whichever format or library the row came through."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from sapwood.data.columns import CONVERSATIONS, SIDES, is_blank, normalise_name
from sapwood.data.messages import is_message, written_role
from sapwood.data.nested import decode_nested, parse, without_arrays, without_nulls
from sapwood.episode import Task
from sapwood.errors import BadInput

# A decoder returns the very object that it was given if there is nothing to decode.
_Decoder = Callable[[Any], Any]

_LIST_COLUMNS = ("interactions", "completion_ids", "gold_ids", "triples", "tripleset", "evidence")
# If one of these columns came as text, the user's rewards and environments are given that text.
_KEPT_AS_TEXT = (
    *_LIST_COLUMNS,
    *CONVERSATIONS,
    "answers",
    "golden_answers",
    "history",
    "tools",
    "extra_info",
)
# This matches the start of an encoded object or list of objects, however often its quotes were escaped.
_ENCODED_OBJECTS = re.compile(r"""[\s"\\]*+(\[[\s"\\]*+)?\{[\s\\]*+["']""")


class RestoredRow(dict[str, Any]):
    """A row with decoded columns. `texts` keeps the original text of those that user code gets undecoded."""

    texts: dict[str, str]


def decoded_row(place: str, row: Mapping[str, Any], prompt: str | None = None) -> Mapping[str, Any]:
    """Returns the row with its encoded lists and objects decoded, or the row itself if it has none.

    `prompt` is the recipe's `data.prompt`, which may name a further column that holds messages.
    """
    changes = {}
    for name, decode in _decoders(tuple(row), prompt):
        try:
            value = decode(row[name])
        except (ValueError, RecursionError) as error:
            raise BadInput(
                f"{place}: `{name}` cannot be read as JSON: {error} (got {row[name]!r:.60})"
            ) from None
        if value is not row[name]:
            changes[name] = value
    if not changes:
        return row
    restored = RestoredRow({**row, **changes})
    texts = {
        name: row[name]
        for name in changes
        if isinstance(row[name], str) and normalise_name(name) in _KEPT_AS_TEXT
    }
    restored.texts = getattr(row, "texts", {}) | texts
    return restored


def with_original_text(task: Task) -> Task:
    """Returns the task with its decoded columns back as the text that the data held.

    This is what the user's rewards and environments get, since code written for TRL decodes such text itself.
    """
    texts = getattr(task.columns, "texts", None)
    if not texts:
        return task
    answer = next((text for name, text in texts.items() if task.columns[name] is task.answer), task.answer)
    return replace(task, answer=answer, columns={**task.columns, **texts})


@lru_cache(maxsize=1024)
def _decoders(names: tuple[Any, ...], prompt: str | None) -> list[tuple[Any, _Decoder]]:
    """Pairs each of a row's column names with the function that decodes its values."""
    decoders: dict[str, _Decoder] = {
        **dict.fromkeys(("prompt", normalise_name(prompt or "prompt")), _decode_prompt),
        **dict.fromkeys(("completion", *SIDES), _decode_completion),
        **dict.fromkeys(("messages", *CONVERSATIONS), _decode_conversation),
        **dict.fromkeys(_LIST_COLUMNS, _decode_list),
        **dict.fromkeys(("answers", "golden_answers"), _decode_answers),
        **dict.fromkeys(("extra_info", "reward_model"), _decode_object),
        "history": _decode_history,
        "tools": _decode_tools,
    }
    return [(name, decoders.get(normalise_name(name), _decode_other)) for name in names]


def _decode_other(value: Any) -> Any:
    """Turns an array of strings or objects into a list, in a column that Sapwood gives no meaning."""
    return without_arrays(value, numbers=False) if isinstance(value, np.ndarray) else value


def _decode_list(value: Any) -> Any:
    decoded = decode_nested(value)
    return decoded if isinstance(decoded, list) else value


def _decode_history(value: Any) -> Any:
    decoded = decode_nested(value)
    if isinstance(decoded, list) and all(isinstance(turn, list | tuple | dict) for turn in decoded):
        return decoded
    return _decode_other(value)  # The column holds no turns, so its name is a coincidence.


def _decode_answers(value: Any) -> Any:
    """Decodes a list of answers, or the object in which SQuAD (`text`) or Search-R1 (`target`) keeps them."""
    decoded = decode_nested(value)
    is_answer_object = isinstance(decoded, dict) and ("text" in decoded or "target" in decoded)
    return decoded if isinstance(decoded, list) or is_answer_object else value


def _decode_object(value: Any) -> Any:
    if isinstance(value, str):
        return None if value == "null" else _decode_strictly(value)
    if isinstance(value, float) and is_blank(value):  # pandas marks a missing value with NaN.
        return None
    return without_arrays(value, numbers=False)


def _decode_strictly(value: Any) -> Any:
    """Decodes a value that should hold objects. Broken JSON raises ValueError and does not pass as text."""
    if isinstance(value, str) and _ENCODED_OBJECTS.match(value):
        return parse(value)
    return decode_nested(value)


def _decode_conversation(value: Any) -> Any:
    """Decodes a list of messages. What is nested inside a message is decoded when that message is read."""
    if isinstance(value, str) and not _ENCODED_OBJECTS.match(value):
        return [] if value.strip() == "[]" else value
    if not isinstance(value, list):
        value = _decode_strictly(value)
    if isinstance(value, dict) and value and all(isinstance(field, list) for field in value.values()):
        # `datasets` stores a Sequence of objects as an object of lists.
        return [dict(zip(value, fields, strict=True)) for fields in zip(*value.values(), strict=True)]
    if isinstance(value, tuple) or (isinstance(value, list) and any(isinstance(item, str) for item in value)):
        return [decode_nested(item) for item in value]
    return value


def _decode_prompt(value: Any) -> Any:
    """Decodes a list of messages. Text stays text unless the whole of it spells such a list."""
    if isinstance(value, str) and not _ENCODED_OBJECTS.match(value):
        return value
    try:
        decoded = _decode_conversation(value)
    except ValueError:
        return value
    if isinstance(decoded, list) and decoded and all(map(is_message, decoded)):
        return decoded
    return value if isinstance(value, str) else without_arrays(value, numbers=False)


def _decode_completion(value: Any) -> Any:
    """Decodes a list of messages, or a single message of the assistant's. Other text stays text."""
    if isinstance(value, str) and not _ENCODED_OBJECTS.match(value):
        return value
    decoded = decode_nested(value)
    if is_message(decoded) and written_role(decoded) not in ("user", "human", "system"):
        return decoded
    return _decode_prompt(value)


def _decode_tools(value: Any) -> Any:
    """Decodes one tool schema, or several, into a list of schemas without Arrow's null padding."""
    decoded = _decode_strictly(value)
    if is_blank(decoded) or decoded == "null":
        return value if isinstance(value, list) else []
    if not isinstance(decoded, list | tuple | dict):
        return value
    schemas = [decoded] if isinstance(decoded, dict) else decoded
    tools = [_decode_schema(schema) for schema in schemas]
    # `"default": null` is deliberate, unless other nulls show that the schemas were padded.
    if without_nulls(tools, keep=("default", "const")) != tools:
        tools = without_nulls(tools)
    is_unchanged = isinstance(value, list) and decoded is value and tools == value
    return value if is_unchanged else tools


def _decode_schema(value: Any) -> Any:
    """Decodes a tool schema, whose `function` and `parameters` may each be encoded again."""
    schema = _decode_strictly(value)
    if not isinstance(schema, dict):
        return schema
    if schema.get("function") is not None:
        return {**schema, "function": _decode_schema(schema["function"])}
    if "parameters" in schema:
        return {**schema, "parameters": _decode_strictly(schema["parameters"])}
    return schema
