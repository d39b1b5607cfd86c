"""Finds the two conversations that a row of preference data compares, and the prompt that they share."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from sapwood.data.columns import MISSING, SIDES, is_blank, lookup, normalise_name, prompt_column
from sapwood.data.evidence import evidence_column
from sapwood.data.messages import is_message
from sapwood.data.prompts import checked_messages
from sapwood.data.transcripts import common_start, is_transcript, transcript_messages
from sapwood.episode import Message, Task
from sapwood.errors import BadInput


class Pair(NamedTuple):
    """A preference pair, split into the prompt that both sides begin with and the rest of each side."""

    opening: str | list[Message]  # This is empty if the sides only continue a prompt from another column.
    sides: list[Any]  # These follow the opening in `chosen` and in `rejected`.
    is_guess: bool = False  # This is true if nothing in the text marks where the opening ends.


def is_pair(task: Task) -> bool:
    """Returns whether the task's row has a `chosen` or a `rejected` column."""
    return any(lookup(task.columns, side) is not MISSING for side in SIDES)


def read_pair(place: str, row: Mapping[str, Any], chat: bool, prompt: str | None) -> Pair:
    """Reads `chosen` and `rejected`, and splits off the prompt if they repeat it.

    `chat` and `prompt` are the recipe's `data.chat` and `data.prompt`.
    """
    values = [lookup(row, name) for name in SIDES]
    sides: list[Any] = [[value] if is_message(value) else value for value in values]
    if all(isinstance(side, str) for side in sides) and _texts_include_prompt(sides, row, prompt):
        if not all(map(is_transcript, sides)):
            return _split_texts(sides, chat)
        pair = _split_messages([transcript_messages(side) for side in sides])
        pair_completions(pair, place)  # This refuses sides that begin with different questions.
        return pair if chat else _split_texts(sides, chat)
    for index, name in enumerate(SIDES):
        if isinstance(sides[index], list):
            sides[index] = checked_messages(sides[index], f"{place}: `{name}`")
    if all(isinstance(side, list) for side in sides):
        return _split_messages(sides)
    return Pair([], sides)


def _texts_include_prompt(texts: list[str], row: Mapping[str, Any], prompt: str | None) -> bool:
    """Returns whether the two sides hold the prompt as well as the completion."""
    if prompt:
        column: str | None = prompt
        row_prompt = lookup(row, prompt)
    else:
        column, row_prompt = prompt_column(row)
    if column is None:
        return evidence_column(row) is None
    if normalise_name(column) in SIDES:
        return True
    if not isinstance(row_prompt, str):
        return False
    return all(is_transcript(text) and row_prompt.strip() in text for text in texts)


def _split_texts(sides: list[str], chat: bool) -> Pair:
    start, is_marked = common_start(*sides)
    completions = [side[len(start) :] for side in sides]
    if chat:  # The chat template supplies the white space between the prompt and the completion.
        start = start.rstrip()
        completions = [completion.lstrip() for completion in completions]
    replies = [[{"role": "assistant", "content": completion}] for completion in completions]
    return Pair(start, replies, is_guess=not is_marked)


def _split_messages(sides: list[list[Message]]) -> Pair:
    chosen, rejected = sides
    matches = [left == right for left, right in zip(chosen[:-1], rejected[:-1], strict=False)]
    shared_count = matches.index(False) if False in matches else len(matches)
    opening = chosen[:shared_count]
    while opening and opening[-1]["role"] == "assistant":
        opening.pop()
    if opening and opening[0]["role"] == "assistant":  # Both sides only continue a prompt given elsewhere.
        opening = []
    return Pair(opening, [side[len(opening) :] for side in sides])


def pair_completions(pair: Pair, place: str) -> list[list[Message]]:
    """Returns the chosen and the rejected completion as messages. Raises BadInput if either is unusable."""
    completions = []
    for name, value in zip(SIDES, pair.sides, strict=True):
        if is_blank(value) or isinstance(value, dict):
            raise BadInput(f"{place}: DPO needs text or a list of messages in `{name}`")
        messages = value if isinstance(value, list) else [{"role": "assistant", "content": str(value)}]
        if messages[0]["role"] != "assistant":
            raise BadInput(f"{place}: `chosen` and `rejected` must answer the same prompt")
        completions.append(messages)
    return completions
