"""What identifies a task in a run's manifest and in the held-out split: its row, taken literally.

Manifests on disk hold these hashes, so the rules here must not follow the readers as those learn more forms.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from datetime import date, time
from decimal import Decimal
from typing import Any, NamedTuple

from sapwood.data.columns import ANSWERS, MISSING, PROMPTS, SIDES, first_of, is_blank, lookup
from sapwood.data.evidence import COLUMNS, as_prompt, read_evidence
from sapwood.data.messages import ROLES
from sapwood.data.prompts import wrap
from sapwood.data.templates import fields, fill
from sapwood.episode import Message, Task
from sapwood.errors import BadInput


class Wording(NamedTuple):
    """The recipe's part in making a task of a row."""

    prompt: str | None
    answer: str | None
    system: str | None
    shots: list[Message]
    need_prompt: bool


def as_written(task: Task, row: Mapping[str, Any], wording: Wording) -> Task:
    """The task with nothing decoded, renamed or joined. A row that has no such reading is its own task."""
    if (prompt := _prompt(task.place, row, wording.prompt)) is None:
        if wording.need_prompt:
            return task
        prompt = ""
    if task.columns is row and isinstance(task.prompt, str) and task.prompt == prompt:
        return task
    answer = lookup(row, wording.answer) if wording.answer else first_of(row, ANSWERS)[1]
    if isinstance(prompt, list):
        if not (prompt := _messages(prompt)):
            return task
        if prompt[-1]["role"] == "assistant":
            reply = prompt.pop()["content"]
            answer = reply if is_blank(answer) else answer
    if wording.system is not None or wording.shots:
        prompt = wrap(prompt, wording.system, wording.shots, task.place)
    answer = task.answer if answer is MISSING else answer
    is_plain = isinstance(prompt, list) and all(len(message) == 2 for message in prompt)
    if is_plain and task.columns is row and answer is task.answer and prompt == task.prompt:
        return task
    return Task(task.place, prompt, answer, row)


def _prompt(place: str, row: Mapping[str, Any], template: str | None) -> str | list[Any] | None:
    try:
        if template is not None:
            value = fill(template, row, place) if fields(template) else lookup(row, template)
            if fields(template) and all(is_blank(lookup(row, path)) for path in fields(template)):
                return None
        elif (value := first_of(row, PROMPTS)[1]) is None:
            value = _shared_messages(row)
            if not value and any(lookup(row, name) is not MISSING for name in COLUMNS):
                value = as_prompt(read_evidence(place, row))
    except BadInput:
        return None
    if is_blank(value) or isinstance(value, bool):
        return None
    return value if isinstance(value, str | list) else str(value) if isinstance(value, int | float) else None


def _shared_messages(row: Mapping[str, Any]) -> list[Any]:
    chosen, rejected = (lookup(row, side) for side in SIDES)
    if not isinstance(chosen, list) or not isinstance(rejected, list) or not _messages(chosen + rejected):
        return []
    try:
        alike = [one == other for one, other in zip(chosen[:-1], rejected[:-1], strict=False)]
    except ValueError:  # they hold arrays
        return []
    shared = chosen[: [*alike, False].index(False)]
    while shared and lookup(shared[-1], "role") == "assistant":
        shared.pop()
    return [] if shared and lookup(shared[0], "role") == "assistant" else shared


def _messages(values: list[Any]) -> list[Message]:
    """Empty unless each has a standard `role`, and text as its `content`."""
    messages = []
    for value in values:
        if not isinstance(value, dict | Mapping):
            return []
        role, content = str(lookup(value, "role")).strip().lower(), lookup(value, "content")
        if isinstance(content, list):
            texts = [part.get("text") if isinstance(part, Mapping) else None for part in content]
            content = "".join(map(str, texts)) if all(isinstance(text, str) for text in texts) else None
        elif is_blank(content) and not is_blank(value.get("tool_calls")):
            content = ""
        if role not in ROLES or not isinstance(content, str):
            return []
        others = {key: one for key, one in value.items() if str(key).lower() not in ("role", "content")}
        messages.append({"role": role, "content": content, **others})
    return messages


def _plain(value: Any) -> Any:
    """Stands in for what JSON cannot hold, with nothing that changes between processes."""
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, bytes | Decimal | date | time):
        return str(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    return type(value).__name__ if " at 0x" in repr(value) else repr(value)


def fingerprint(tasks: Sequence[Task]) -> str:
    encode = json.JSONEncoder(default=_plain, skipkeys=True).encode
    digest = hashlib.sha256()
    for task in tasks:
        answer = repr(task.answer) if isinstance(task.answer, float) else task.answer
        digest.update(encode([task.prompt, answer, task.columns]).encode())
    return digest.hexdigest()
