"""Identifies tasks by a literal reading of their rows, for a run's manifest and for the held-out split.

Manifests on disk hold hashes of this reading. It therefore repeats a little of the other readers on purpose,
and must stay as it is when they learn new formats.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from datetime import date, time
from decimal import Decimal
from typing import Any, NamedTuple

from sapwood.data.columns import ANSWERS, MISSING, PROMPTS, SIDES, first_of, is_blank, lookup
from sapwood.data.evidence import COLUMNS as EVIDENCE_COLUMNS
from sapwood.data.evidence import as_prompt, read_evidence
from sapwood.data.messages import ROLES
from sapwood.data.prompts import wrap
from sapwood.data.templates import fields, fill
from sapwood.episode import Message, Task
from sapwood.errors import BadInput


class PromptSettings(NamedTuple):
    """The settings of `[data]` that decide how a row becomes a task."""

    prompt: str | None
    answer: str | None
    system: str | None
    shots: list[Message]
    need_prompt: bool


def as_written(task: Task, row: Mapping[str, Any], wording: PromptSettings) -> Task:
    """Returns the task as its row literally spells it, with no column decoded, renamed or joined.

    `task` itself is returned if the literal reading is the same, or if the row has no literal reading.
    """
    prompt = _literal_prompt(task.place, row, wording.prompt)
    if prompt is None:
        if wording.need_prompt:
            return task
        prompt = ""
    if task.columns is row and isinstance(task.prompt, str) and task.prompt == prompt:
        return task
    answer = lookup(row, wording.answer) if wording.answer else first_of(row, ANSWERS)[1]
    if isinstance(prompt, list):
        prompt = _literal_messages(prompt)
        if not prompt:
            return task
        if prompt[-1]["role"] == "assistant":
            reply = prompt.pop()["content"]
            if is_blank(answer):
                answer = reply
    if wording.system is not None or wording.shots:
        prompt = wrap(prompt, wording.system, wording.shots, task.place)
    if answer is MISSING:
        answer = task.answer
    # Messages with further keys can compare equal and still hash differently, since key order counts.
    has_plain_messages = isinstance(prompt, list) and all(len(message) == 2 for message in prompt)
    if has_plain_messages and task.columns is row and answer is task.answer and prompt == task.prompt:
        return task
    return Task(task.place, prompt, answer, row)


def _literal_prompt(place: str, row: Mapping[str, Any], template: str | None) -> str | list[Any] | None:
    """Returns the row's prompt as text or as an unchecked list, or None if it has no usable one."""
    try:
        if template is None:
            value = _default_prompt(place, row)
        elif fields(template):
            value = fill(template, row, place)
            if all(is_blank(lookup(row, path)) for path in fields(template)):
                return None
        else:
            value = lookup(row, template)
    except BadInput:
        return None
    if is_blank(value) or isinstance(value, bool):
        return None
    if isinstance(value, int | float):
        return str(value)
    return value if isinstance(value, str | list) else None


def _default_prompt(place: str, row: Mapping[str, Any]) -> Any:
    """Returns the usual prompt column, or else the shared start of a preference pair, or the evidence."""
    value = first_of(row, PROMPTS)[1]
    if value is not None:
        return value
    shared = _shared_messages(row)
    if not shared and any(lookup(row, name) is not MISSING for name in EVIDENCE_COLUMNS):
        return as_prompt(read_evidence(place, row))
    return shared


def _shared_messages(row: Mapping[str, Any]) -> list[Any]:
    """Returns the messages with which both `chosen` and `rejected` begin, without trailing replies."""
    chosen, rejected = (lookup(row, side) for side in SIDES)
    if not isinstance(chosen, list) or not isinstance(rejected, list):
        return []
    if not _literal_messages(chosen + rejected):
        return []
    try:
        matches = [left == right for left, right in zip(chosen[:-1], rejected[:-1], strict=False)]
    except ValueError:  # Messages that hold arrays cannot be compared.
        return []
    shared_count = matches.index(False) if False in matches else len(matches)
    shared = chosen[:shared_count]
    while shared and lookup(shared[-1], "role") == "assistant":
        shared.pop()
    if shared and lookup(shared[0], "role") == "assistant":
        return []
    return shared


def _literal_messages(values: list[Any]) -> list[Message]:
    """Returns the values as messages, or an empty list unless each has a standard role and text content."""
    messages = []
    for value in values:
        if not isinstance(value, dict | Mapping):
            return []
        role = str(lookup(value, "role")).strip().lower()
        content = lookup(value, "content")
        if isinstance(content, list):
            texts = [part.get("text") if isinstance(part, Mapping) else None for part in content]
            content = "".join(map(str, texts)) if all(isinstance(text, str) for text in texts) else None
        elif is_blank(content) and not is_blank(value.get("tool_calls")):
            content = ""
        if role not in ROLES or not isinstance(content, str):
            return []
        extras = {key: item for key, item in value.items() if str(key).lower() not in ("role", "content")}
        messages.append({"role": role, "content": content, **extras})
    return messages


def _json_stand_in(value: Any) -> Any:
    """Returns a stand-in for a value that JSON cannot hold. It is the same in every process."""
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, bytes | Decimal | date | time):
        return str(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    return type(value).__name__ if " at 0x" in repr(value) else repr(value)


def fingerprint(tasks: Sequence[Task]) -> str:
    """Returns a SHA-256 hash of the tasks' prompts, answers and columns, in order."""
    encode = json.JSONEncoder(default=_json_stand_in, skipkeys=True).encode
    digest = hashlib.sha256()
    for task in tasks:
        answer = repr(task.answer) if isinstance(task.answer, float) else task.answer
        digest.update(encode([task.prompt, answer, task.columns]).encode())
    return digest.hexdigest()
