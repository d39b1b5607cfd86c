"""Builds prompts: fills templates, checks messages, and adds the system message and examples."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from sapwood.config import nearest
from sapwood.data.columns import MISSING, is_blank, lookup
from sapwood.episode import Message, Task
from sapwood.errors import BadInput

_PATH = r"[^\W\d][\w -]*+(?:\.\w++|\[[\w'\"]++\])*+"
_PIECE = re.compile(
    rf"(?P<command>\\[A-Za-z]+|[\^_}}])?(?:\{{\{{(?P<escaped>[^{{}}]*)\}}\}}|\{{(?P<path>{_PATH})\}})"
)
_ROLES = ("system", "developer", "user", "assistant", "tool")


class WrappedText(list[Message]):
    """Messages that were built around a text prompt. Rewards are given the text."""


def own_prompt(task: Task) -> str | list[Message]:
    return task.prompt[-1]["content"] if isinstance(task.prompt, WrappedText) else task.prompt


@lru_cache(maxsize=64)
def _pieces(template: str) -> list[tuple[str, str | None, bool]]:
    """Literal text, the field that follows it, and whether that field may be LaTeX's own argument."""
    pieces: list[tuple[str, str | None, bool]] = []
    end = 0
    for match in _PIECE.finditer(template):
        before = template[end : match.start()] + (match["command"] or "")
        if match["path"] is None:
            pieces.append((f"{before}{{{match['escaped']}}}", None, False))
        else:
            pieces.append((before, match["path"], bool(match["command"])))
        end = match.end()
    return [*pieces, (template[end:], None, False)]


def fields(template: str) -> list[str]:
    return [path for _, path, _ in _pieces(template) if path]


def fill(template: str, row: Mapping[str, Any], place: str) -> str:
    text = []
    for literal, path, after_command in _pieces(template):
        text.append(literal)
        if path is None:
            continue
        # \boxed{answer} is an instruction to the model. Filling it in would give the answer away.
        if after_command and not literal.endswith(("}", "_", "\\n")):
            text.append(f"{{{path}}}")
            continue
        value = lookup(row, path)
        if value is MISSING and after_command and literal.endswith(("}", "_")):  # \frac{a}{b}, x_{n}
            text.append(f"{{{path}}}")
        elif value is MISSING:
            raise BadInput(
                f"{place}: data.prompt uses {{{path}}}, but the row has no such column; "
                f"{nearest(path, map(str, row))} (for literal braces, write {{{{{path}}}}})"
            )
        elif value is None or (isinstance(value, float) and is_blank(value)):
            raise BadInput(f"{place}: data.prompt uses {{{path}}}, which has no value in this row")
        else:
            text.append(as_text(value))
    return "".join(text)


def as_text(value: Any) -> str:
    """Text as it is, and anything else as JSON in which numbers keep their spelling."""
    if isinstance(value, bool) or value is None:
        return json.dumps(value)
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_quoted(key)}: {_quoted(member)}" for key, member in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_quoted, value)) + "]"
    return str(value)


def _quoted(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else as_text(value)


def checked_messages(values: Sequence[Any], place: str) -> list[Message]:
    messages = []
    for number, message in enumerate(values, 1):
        where = f"{place}: message {number}"
        if not isinstance(message, Mapping) or is_blank(lookup(message, "role")):
            raise BadInput(f"{where} must be an object with `role` and `content` (got {message!r:.60})")
        role, content = str(lookup(message, "role")).strip().lower(), lookup(message, "content")
        if role not in _ROLES:
            raise BadInput(f"{where} has the role `{role}`; {nearest(role, _ROLES)}")
        if isinstance(content, list):
            if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
                raise BadInput(f"{where} has content other than text, which is not supported")
            content = "".join(part["text"] for part in content)
        elif is_blank(content) and message.get("tool_calls"):
            content = ""
        elif not isinstance(content, str):
            raise BadInput(f"{where} needs text as its `content`")
        others = {key: value for key, value in message.items() if str(key).lower() not in ("role", "content")}
        messages.append({"role": role, "content": content, **others})
    return messages


def wrap(prompt: str | list[Message], system: str | None, shots: list[Message], place: str) -> list[Message]:
    opening = [] if system is None else [{"role": "system", "content": system}]
    if isinstance(prompt, str):
        return WrappedText([*opening, *shots, {"role": "user", "content": prompt}])
    if prompt[0]["role"] not in ("system", "developer"):
        return [*opening, *shots, *prompt]
    if system is not None:
        raise BadInput(f"{place}: the row has its own system message, and data.system gives another")
    return [prompt[0], *shots, *prompt[1:]]
