"""Finds the conversation that a row demonstrates, for supervised training."""

import json
from typing import Any

from sapwood.data.columns import PROMPTS, first_of, is_blank, lookup
from sapwood.data.prompts import checked_messages
from sapwood.data.tasks import DataConfig, to_task
from sapwood.episode import Message, Task
from sapwood.errors import BadInput

Exchange = tuple[list[Message], Message]  # what the model sees next, and its reply


def exchanges(task: Task, config: DataConfig) -> list[Exchange]:
    """Each of the row's own replies. Those in `data.examples` are only shown."""
    listed = lookup(task.columns, "messages")
    if config.prompt is None and isinstance(listed, list) and listed:  # beside `prompt`, it is the fuller
        config = config.model_copy(update={"prompt": "messages"})
        task = to_task(task.place, task.columns, config)
    found: list[Exchange] = []
    seen: list[Message] = []
    examples = len(config.examples)
    for message in [*task.messages, *_ending(task, config)]:
        if message["role"] == "assistant" and not examples and (seen or found) and message.get("weight") != 0:
            found.append((seen, _with_parsed_calls(message, task.place)))
            seen = []
        else:
            examples -= message["role"] == "assistant" and examples > 0
            seen.append(message)
    if not found:
        raise BadInput(
            f"{task.place}: supervised training needs a reply to learn: an assistant's message, "
            "or text in the column `completion`, `reference` or `answer`"
        )
    return found


def _ending(task: Task, config: DataConfig) -> list[Message]:
    own = lookup(task.columns, config.prompt) if config.prompt else first_of(task.columns, PROMPTS)[1]
    if isinstance(own, list) and (last := checked_messages(own, task.place)[-1])["role"] == "assistant":
        return [last]
    named = None if config.answer else first_of(task.columns, ("completion", "reference"))[1]
    reply = task.answer if is_blank(named) else named
    if isinstance(reply, list) and reply and isinstance(reply[0], dict):
        return checked_messages(reply, task.place)
    if isinstance(reply, dict):  # SQuAD's, or Search-R1's
        reply = reply.get("text", reply.get("target"))
    if isinstance(reply, list) and reply:  # of several accepted answers
        reply = reply[0]
    return [] if is_blank(reply) else [{"role": "assistant", "content": str(reply)}]


def _with_parsed_calls(message: Message, place: str) -> Message:
    calls: list[Any] = []
    for call in message.get("tool_calls") or ():
        try:
            function = call.get("function", call)
            given = function.get("arguments") or {}
            parsed = {
                "name": function["name"],
                "arguments": {**(json.loads(given) if isinstance(given, str) else given)},
            }
        except (AttributeError, KeyError, TypeError, ValueError):
            raise BadInput(
                f"{place}: a tool call needs a name, and a JSON object of arguments (got {call!r:.60})"
            ) from None
        calls.append({"type": "function", "function": parsed})
    return {**message, "tool_calls": calls} if calls else message
