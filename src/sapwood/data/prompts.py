"""Builds prompts: checks messages, and adds the system message and examples."""

from collections.abc import Mapping, Sequence
from typing import Any

from sapwood.config import nearest
from sapwood.data.columns import is_blank, lookup
from sapwood.episode import Message, Task
from sapwood.errors import BadInput

_ROLES = ("system", "developer", "user", "assistant", "tool")


class WrappedText(list[Message]):
    """Messages that were built around a text prompt. Rewards are given the text."""


def own_prompt(task: Task) -> str | list[Message]:
    return task.prompt[-1]["content"] if isinstance(task.prompt, WrappedText) else task.prompt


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
