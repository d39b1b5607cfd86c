"""The tags in which the agent and the retriever talk."""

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
    id: str
    title: str
    text: str


class Move(NamedTuple):
    tag: str | None  # "search", "answer", or None if the reply does neither
    text: str = ""
    is_clean: bool = False  # the reply ends with it, and holds no other tag of the protocol
    before: str = ""


def read_move(reply: str) -> Move:
    """The first that the reply makes, since sampling stops there."""
    said = after_reasoning(reply)
    if not (found := _MOVE.search(said)):
        return Move(None)
    is_clean = len(_ANY_TAG.findall(said)) == 2 and not said[found.end() :].strip()
    return Move(found[1], found[2].strip(), is_clean, reply[: reply.rindex(said) + found.start()])


def move_of(message: Message) -> Move:
    """As `read_move`, of a reply whose reasoning the prompt may have opened."""
    content, answer = message["content"], answer_of(message)
    move = read_move(answer)
    return move._replace(before=content[: max(content.rfind(answer), 0)] + move.before) if move.tag else move


def as_plain(text: str) -> str:
    """On one line and with no tag, so that it can pose as no other passage and as no move."""
    return " ".join(text.split()).replace("<", "&lt;")


def write_search(query: str) -> str:
    return f"<search>{as_plain(query)}</search>"


def write_result(passages: Sequence[Passage], tag: str, characters: int) -> str:
    lines = []
    for passage in passages:
        text = as_plain(passage.text[:characters]) + "..." * (len(passage.text) > characters)
        lines.append(f"{as_plain(passage.title[:characters])}: {text}" if passage.title else text)
    body = "\n".join(lines) or NO_RESULTS
    return f"<{tag}>{body}</{tag}>"


def with_guide(messages: Sequence[Message], rounds: int) -> list[Message]:
    """Inside the first message, since some templates refuse a system message. A prompt may have its own."""
    if any("<search>" in message["content"] for message in messages if message["role"] != "assistant"):
        return list(messages)
    parts = (messages[0]["content"], _GUIDE.format(rounds=rounds))
    text = "\n\n".join(parts if messages[0]["role"] == "system" else reversed(parts))
    return [{**messages[0], "content": text}, *messages[1:]]


def result_tag(messages: Sequence[Message]) -> str:
    """Search-R1's prompts promise another."""
    return "information" if any("<information>" in message["content"] for message in messages) else "result"
