"""Finds the conversations that a row demonstrates."""

import json
from typing import Any

from sapwood.data import preferences
from sapwood.data.columns import PROMPTS, first_of, is_blank, lookup
from sapwood.data.prompts import checked_messages
from sapwood.data.tasks import DataConfig, to_task
from sapwood.episode import Message, Task
from sapwood.errors import BadInput

Exchange = tuple[list[Message], Message]  # what the model sees next, and its reply


def conversations(task: Task, config: DataConfig, pairs: bool) -> list[list[Exchange]]:
    if not pairs:
        return [exchanges(task, config)]
    prompt, own = task.messages, lookup(task.columns, config.prompt or "prompt")
    if isinstance(own, list) and checked_messages(own, task.place)[-1]["role"] == "assistant":
        raise BadInput(f"{task.place}: the prompt of a pair must not end with an assistant's message")
    opening = preferences.shared_opening(task.columns)
    if opening and config.prompt is None and not isinstance(own, list):  # beside plain text, it is the fuller
        prompt = to_task(task.place, {"prompt": opening}, config).messages
    shown = sum(message["role"] == "assistant" for message in prompt)
    return [_split([*prompt, *ending], shown, task) for ending in preferences.endings(task)]


def scripted_replies(task: Task) -> list[str]:
    """Those that are to be played in the environment."""
    if is_blank(replies := lookup(task.columns, "demonstration")):
        return []
    replies = [replies] if isinstance(replies, str) else replies
    if not isinstance(replies, list | tuple) or not all(isinstance(reply, str) for reply in replies):
        raise BadInput(
            f"{task.place}: `demonstration` must be a list of replies as text (got {replies!r:.60})"
        )
    return list(replies)


def exchanges(task: Task, config: DataConfig) -> list[Exchange]:
    """Each of the row's own replies. Those in `data.examples` are only shown."""
    listed = lookup(task.columns, "messages")
    if config.prompt is None and isinstance(listed, list) and listed:  # beside `prompt`, it is the fuller
        config = config.model_copy(update={"prompt": "messages"})
        task = to_task(task.place, task.columns, config)
    return _split([*task.messages, *_ending(task, config)], len(config.examples), task)


def _split(messages: list[Message], examples: int, task: Task) -> list[Exchange]:
    found: list[Exchange] = []
    seen: list[Message] = []
    for message in messages:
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
