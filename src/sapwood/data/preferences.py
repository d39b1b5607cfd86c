"""Finds the two conversations that a row of preference data compares, and the prompt that they share."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from sapwood.data.columns import MISSING, SIDES, fold, is_blank, lookup, prompt_column
from sapwood.data.evidence import evidence_column
from sapwood.data.messages import is_message
from sapwood.data.prompts import checked_messages
from sapwood.data.transcripts import as_messages, common_start, is_transcript
from sapwood.episode import Message, Task
from sapwood.errors import BadInput


class Pair(NamedTuple):
    opening: str | list[Message]  # with which both sides begin; empty where they only go on from a prompt
    sides: list[Any]  # what follows it in `chosen` and in `rejected`
    is_guess: bool = False  # nothing in the text marks where the opening ends


def is_pair(task: Task) -> bool:
    return any(lookup(task.columns, side) is not MISSING for side in SIDES)


def read_pair(place: str, row: Mapping[str, Any], chat: bool, prompt: str | None) -> Pair:
    """`prompt` is the recipe's data.prompt."""
    sides: list[Any] = [[one] if is_message(one := lookup(row, side)) else one for side in SIDES]
    if all(isinstance(one, str) for one in sides) and _hold_their_prompt(sides, row, prompt):
        if not all(map(is_transcript, sides)):
            return _cut_text(sides, chat)
        pair = _cut_messages([as_messages(one) for one in sides])
        endings(pair, place)  # refuses sides that begin with different questions
        return pair if chat else _cut_text(sides, chat)
    for number, side in enumerate(SIDES):
        if isinstance(sides[number], list):
            sides[number] = checked_messages(sides[number], f"{place}: `{side}`")
    return _cut_messages(sides) if all(isinstance(one, list) for one in sides) else Pair([], sides)


def _hold_their_prompt(texts: list[str], row: Mapping[str, Any], prompt: str | None) -> bool:
    column, given = (prompt, lookup(row, prompt)) if prompt else prompt_column(row)
    if column is None:
        return evidence_column(row) is None
    if fold(column) in SIDES:
        return True
    return isinstance(given, str) and all(is_transcript(text) and given.strip() in text for text in texts)


def _cut_text(sides: list[str], chat: bool) -> Pair:
    start, is_marked = common_start(*sides)
    rests = [one[len(start) :] for one in sides]
    replies = [[{"role": "assistant", "content": rest.lstrip() if chat else rest}] for rest in rests]
    return Pair(start.rstrip() if chat else start, replies, not is_marked)


def _cut_messages(sides: list[list[Message]]) -> Pair:
    chosen, rejected = sides
    alike = [one == other for one, other in zip(chosen[:-1], rejected[:-1], strict=False)]
    opening = chosen[: [*alike, False].index(False)]
    while opening and opening[-1]["role"] == "assistant":
        opening.pop()
    if opening and opening[0]["role"] == "assistant":  # then both only go on from the prompt
        opening = []
    return Pair(opening, [one[len(opening) :] for one in sides])


def endings(pair: Pair, place: str) -> list[list[Message]]:
    """What follows the prompt in the chosen conversation, and in the rejected one."""
    found = []
    for side, value in zip(SIDES, pair.sides, strict=True):
        if is_blank(value) or isinstance(value, dict):
            raise BadInput(f"{place}: DPO needs text or a list of messages in `{side}`")
        found.append(value if isinstance(value, list) else [{"role": "assistant", "content": str(value)}])
        if found[-1][0]["role"] != "assistant":
            raise BadInput(f"{place}: `chosen` and `rejected` must answer the same prompt")
    return found
