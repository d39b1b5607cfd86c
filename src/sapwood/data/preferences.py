"""Finds the two conversations that a row of TRL's preference data compares."""

from collections.abc import Mapping
from typing import Any

from sapwood.data.columns import MISSING, is_blank, lookup
from sapwood.data.prompts import checked_messages
from sapwood.episode import Message, Task
from sapwood.errors import BadInput

SIDES = ("chosen", "rejected")


def is_pair(task: Task) -> bool:
    return any(lookup(task.columns, side) is not MISSING for side in SIDES)


def shared_opening(row: Mapping[str, Any]) -> list[Any]:
    """The messages with which both sides begin: the prompt, where the row leaves that implicit."""
    chosen, rejected = (lookup(row, side) for side in SIDES)
    if not isinstance(chosen, list) or not isinstance(rejected, list):
        return []
    alike = [one == other for one, other in zip(chosen[:-1], rejected[:-1], strict=False)]
    opening = chosen[: [*alike, False].index(False)]
    while opening and _is_reply(opening[-1]):
        opening.pop()
    return [] if opening and _is_reply(opening[0]) else opening  # then both only go on from the prompt


def _is_reply(message: Any) -> bool:
    return isinstance(message, Mapping) and lookup(message, "role") == "assistant"


def endings(task: Task) -> list[list[Message]]:
    """What follows the prompt in the chosen conversation, and in the rejected one."""
    start, found = len(shared_opening(task.columns)), []
    for side in SIDES:
        if is_blank(value := lookup(task.columns, side)) or isinstance(value, dict):
            raise BadInput(f"{task.place}: DPO needs text or a list of messages in `{side}`")
        said = value[start:] if isinstance(value, list) else [{"role": "assistant", "content": str(value)}]
        found.append(checked_messages(said, f"{task.place}: `{side}`"))
        if found[-1][0]["role"] != "assistant":
            raise BadInput(f"{task.place}: `chosen` and `rejected` must answer the same prompt")
    return found
