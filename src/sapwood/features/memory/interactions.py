"""A conversation as interactions: each is a query, and the answer that it got or should get."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sapwood.data.columns import is_blank, lookup
from sapwood.data.templates import as_text
from sapwood.episode import Message, Task
from sapwood.errors import BadInput


class Interaction(NamedTuple):
    query: str
    answer: str = ""
    is_asked: bool = False  # or else the policy is only told of it
    fact: str = ""  # what had been said, which the answer recalls

    @property
    def messages(self) -> list[Message]:
        reply = [{"role": "assistant", "content": self.answer}] * bool(self.answer)
        return [{"role": "user", "content": self.query}, *reply]


def system_of(messages: Sequence[Message]) -> list[Message]:
    return [one for one in messages[:1] if one["role"] in ("system", "developer")]


def from_messages(messages: Sequence[Message], place: str) -> list[Interaction]:
    found: list[Interaction] = []
    for number, message in [*enumerate(messages, 1)][len(system_of(messages)) :]:
        if message["role"] == "user":
            found.append(Interaction(message["content"]))
        elif (
            message["role"] == "assistant" and found and not found[-1].answer and "tool_calls" not in message
        ):
            found[-1] = _answered(found[-1].query, message["content"], message)
        else:
            raise BadInput(
                f"{place}: message {number} is neither a user's message nor the one plain answer to it"
            )
    return found


def _text(value: Any) -> str:
    return "" if is_blank(value) else as_text(value)


def _answered(query: str, answer: Any, source: Mapping[str, Any]) -> Interaction:
    is_asked = not is_blank(answer) and lookup(source, "weight") != 0
    return Interaction(query, _text(answer), is_asked, _text(lookup(source, "fact")))


def of_record(task: Task) -> list[Interaction]:
    """The row's prompt and answer, or its `messages`; and then its `interactions`."""
    if is_blank(task.prompt):
        raise BadInput(f"{task.place}: a record needs a `query`, or `messages`")
    found = from_messages([*task.messages, {"role": "assistant", "content": _text(task.answer)}], task.place)
    if is_blank(listed := lookup(task.columns, "interactions")):
        return found
    if not isinstance(listed, list | tuple):
        raise BadInput(f"{task.place}: `interactions` must be a list (got {listed!r:.60})")
    for one in listed:
        texts = [lookup(one, key) for key in ("query", "answer")] if isinstance(one, Mapping) else [None]
        if is_blank(texts[0]) or any(isinstance(text, list | Mapping) for text in texts):
            raise BadInput(
                f"{task.place}: interaction {len(found) + 1} needs text as its `query`, and as its `answer` "
                f"if it has one (got {one!r:.60})"
            )
        found.append(_answered(_text(texts[0]), texts[1], one))
    return found
