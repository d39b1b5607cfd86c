"""Builds prompts: checks messages, and adds the system message and examples."""

from collections.abc import Sequence
from typing import Any

from sapwood.data.messages import CALL_ROLES, read_message, written_role
from sapwood.data.nested import without_nulls
from sapwood.episode import Message, Task
from sapwood.errors import BadInput


class WrappedText(list[Message]):
    """The messages that were built around a plain-text prompt. The type lets rewards get the text back."""


def unwrapped_prompt(task: Task) -> str | list[Message]:
    """Returns a plain-text prompt without the messages that were added around it, and any other as it is."""
    return task.prompt[-1]["content"] if isinstance(task.prompt, WrappedText) else task.prompt


def checked_messages(values: Sequence[Any], place: str) -> list[Message]:
    """Reads a conversation from data into standard messages. Raises BadInput for a malformed message."""
    if any(map(_has_arrow_padding, values)):
        # Arrow has padded the tool calls' arguments too. Without this sign, a null argument is deliberate.
        values = without_nulls(list(values))
    messages: list[Message] = []
    for number, value in enumerate(values, 1):
        message = read_message(value, f"{place}: message {number}")
        follows_reply = bool(messages) and messages[-1]["role"] == "assistant"
        if follows_reply and "tool_calls" in message and written_role(value) in CALL_ROLES:
            # ShareGPT gives a reply's text and each of its calls a turn of their own.
            earlier = messages.pop()
            calls = [*earlier.get("tool_calls", ()), *message["tool_calls"]]
            message = {**message, **earlier, "tool_calls": calls}
        messages.append(message)
    return messages


def _has_arrow_padding(message: Any) -> bool:
    """Returns whether this is a user's message with a null `tool_calls`, which only Arrow would write."""
    return (
        isinstance(message, dict)
        and message.get("tool_calls", ()) is None
        and written_role(message) == "user"
    )


def wrap(prompt: str | list[Message], system: str | None, shots: list[Message], place: str) -> list[Message]:
    """Returns the prompt as messages, after the system message and the few-shot examples `shots`."""
    opening = [] if system is None else [{"role": "system", "content": system}]
    if isinstance(prompt, str):
        return WrappedText([*opening, *shots, {"role": "user", "content": prompt}])
    if prompt[0]["role"] not in ("system", "developer"):
        return [*opening, *shots, *prompt]
    if system is not None:
        raise BadInput(f"{place}: the row has its own system message, and data.system gives another")
    return [prompt[0], *shots, *prompt[1:]]
