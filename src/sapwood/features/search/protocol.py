"""Reads and writes the tags of a search episode: <search>, <result> and <answer>."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from sapwood.chat.reasoning import after_reasoning, answer_of
from sapwood.episode import Message

STOP_STRINGS = ("</search>", "</answer>")
NO_RESULTS = "no results"
NO_MOVE = "Error: write <search>a query</search> or <answer>your answer</answer>."

_GUIDE = (
    "Write <search>a query</search> to get passages, at most {rounds} times. "
    "End with <answer>a few words</answer>."
)
_MOVE = re.compile(r"<(search|answer)>((?:(?!<\1>).)*?)</\1>", re.S)
_ANY_TAG = re.compile(r"</?(?:search|answer|result|information)>")


class Passage(NamedTuple):
    """One retrievable piece of a corpus."""

    id: str
    title: str
    text: str


class Move(NamedTuple):
    """The search or the final answer that one reply makes."""

    tag: str | None  # This is "search", "answer", or None if the reply has neither.
    text: str = ""
    is_clean: bool = False  # The reply ends with this move, and holds no other tag of the protocol.
    before: str = ""  # This is the reply up to the opening tag, including any reasoning.


def read_move(reply: str) -> Move:
    """Returns the first move after the reply's reasoning, which is where sampling stops."""
    visible = after_reasoning(reply)
    match = _MOVE.search(visible)
    if not match:
        return Move(None)
    is_clean = len(_ANY_TAG.findall(visible)) == 2 and not visible[match.end() :].strip()
    before = reply[: reply.rindex(visible) + match.start()]
    return Move(match[1], match[2].strip(), is_clean, before)


def move_of(message: Message) -> Move:
    """Returns the move of a parsed message. Unlike `read_move`, it works if the prompt opened <think>."""
    answer = answer_of(message)
    move = read_move(answer)
    if not move.tag:
        return move
    content = message["content"]
    reasoning = content[: max(content.rfind(answer), 0)]
    return move._replace(before=reasoning + move.before)


def as_plain(text: str) -> str:
    """Puts text on one line and escapes its tags, so that it cannot pose as another passage or a move."""
    return " ".join(text.split()).replace("<", "&lt;")


def write_search(query: str) -> str:
    return f"<search>{as_plain(query)}</search>"


def write_result(passages: Sequence[Passage], tag: str, characters: int) -> str:
    """Returns the observation after a search: a line for each passage, cut to `characters`."""
    lines = []
    for passage in passages:
        text = as_plain(passage.text[:characters])
        if len(passage.text) > characters:
            text += "..."
        lines.append(f"{as_plain(passage.title[:characters])}: {text}" if passage.title else text)
    body = "\n".join(lines) or NO_RESULTS
    return f"<{tag}>{body}</{tag}>"


def with_guide(messages: Sequence[Message], rounds: int) -> list[Message]:
    """Adds instructions on the tags to a prompt, unless the prompt already mentions <search>.

    They go inside the first message, because some chat templates refuse a system message.
    """
    if any("<search>" in message["content"] for message in messages if message["role"] != "assistant"):
        return list(messages)
    first = messages[0]
    guide = _GUIDE.format(rounds=rounds)
    parts = (first["content"], guide) if first["role"] == "system" else (guide, first["content"])
    return [{**first, "content": "\n\n".join(parts)}, *messages[1:]]


def result_tag(messages: Sequence[Message]) -> str:
    """Returns the tag around results: `information` if the prompt names it, as Search-R1's do."""
    return "information" if any("<information>" in message["content"] for message in messages) else "result"
