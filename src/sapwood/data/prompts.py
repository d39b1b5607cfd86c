"""Builds prompts: checks messages, and adds the system message and examples."""

from collections.abc import Sequence
from typing import Any

from sapwood.data.messages import CALLERS, read_message, speaker
from sapwood.data.nested import without_nulls
from sapwood.episode import Message, Task
from sapwood.errors import BadInput


class WrappedText(list[Message]):
    """Messages that were built around a text prompt. Rewards are given the text."""


def own_prompt(task: Task) -> str | list[Message]:
    return task.prompt[-1]["content"] if isinstance(task.prompt, WrappedText) else task.prompt


def checked_messages(values: Sequence[Any], place: str) -> list[Message]:
    if any(map(_is_padded, values)):  # then so are the calls' arguments, in which a null is otherwise meant
        values = without_nulls(list(values))
    messages: list[Message] = []
    for number, value in enumerate(values, 1):
        message = read_message(value, f"{place}: message {number}")
        follows_reply = bool(messages) and messages[-1]["role"] == "assistant"
        if follows_reply and "tool_calls" in message and speaker(value) in CALLERS:
            # ShareGPT gives a reply's text and each of its calls a turn of their own.
            earlier = messages.pop()
            calls = [*earlier.get("tool_calls", ()), *message["tool_calls"]]
            message = {**message, **earlier, "tool_calls": calls}
        messages.append(message)
    return messages


def _is_padded(message: Any) -> bool:
    """Only Arrow gives a user's message a field for tool calls."""
    return isinstance(message, dict) and message.get("tool_calls", ()) is None and speaker(message) == "user"


def wrap(prompt: str | list[Message], system: str | None, shots: list[Message], place: str) -> list[Message]:
    opening = [] if system is None else [{"role": "system", "content": system}]
    if isinstance(prompt, str):
        return WrappedText([*opening, *shots, {"role": "user", "content": prompt}])
    if prompt[0]["role"] not in ("system", "developer"):
        return [*opening, *shots, *prompt]
    if system is not None:
        raise BadInput(f"{place}: the row has its own system message, and data.system gives another")
    return [prompt[0], *shots, *prompt[1:]]
