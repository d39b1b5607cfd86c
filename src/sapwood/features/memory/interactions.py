"""Reads a conversation as a list of interactions, which are the units that are written to memory."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sapwood.data.columns import is_blank, lookup
from sapwood.data.templates import as_text
from sapwood.episode import Message, Task
from sapwood.errors import BadInput


class Interaction(NamedTuple):
    """A user's query, with the answer that it got or should get."""

    query: str
    answer: str = ""
    is_asked: bool = False  # If True, the policy must answer. Otherwise the interaction is only written.
    fact: str = ""  # The earlier statement that the answer recalls.

    @property
    def messages(self) -> list[Message]:
        """The query as a user message, followed by the answer as an assistant message if there is one."""
        messages = [{"role": "user", "content": self.query}]
        if self.answer:
            messages.append({"role": "assistant", "content": self.answer})
        return messages


def system_of(messages: Sequence[Message]) -> list[Message]:
    """Returns a list that holds the conversation's opening system message, or is empty if it has none."""
    return [message for message in messages[:1] if message["role"] in ("system", "developer")]


def from_messages(messages: Sequence[Message], place: str) -> list[Interaction]:
    """Pairs each user message with the answer that follows it. `place` names the row in error messages."""
    interactions: list[Interaction] = []
    skipped = len(system_of(messages))
    for number, message in enumerate(messages[skipped:], skipped + 1):
        is_plain_answer = message["role"] == "assistant" and "tool_calls" not in message
        if message["role"] == "user":
            interactions.append(Interaction(message["content"]))
        elif is_plain_answer and interactions and not interactions[-1].answer:
            interactions[-1] = _answered(interactions[-1].query, message["content"], message)
        else:
            raise BadInput(
                f"{place}: message {number} is neither a user's message nor the one plain answer to it"
            )
    return interactions


def _text(value: Any) -> str:
    return "" if is_blank(value) else as_text(value)


def _answered(query: str, answer: Any, source: Mapping[str, Any]) -> Interaction:
    """Builds an interaction, which is asked unless its answer is blank or `source` gives it `weight` 0."""
    is_asked = not is_blank(answer) and lookup(source, "weight") != 0
    return Interaction(query, _text(answer), is_asked, _text(lookup(source, "fact")))


def of_record(task: Task) -> list[Interaction]:
    """Returns a data row's interactions: its prompt and answer or its `messages`, then its `interactions`."""
    if is_blank(task.prompt):
        raise BadInput(f"{task.place}: a record needs a `query`, or `messages`")
    messages = [*task.messages, {"role": "assistant", "content": _text(task.answer)}]
    interactions = from_messages(messages, task.place)
    entries = lookup(task.columns, "interactions")
    if is_blank(entries):
        return interactions
    if not isinstance(entries, list | tuple):
        raise BadInput(f"{task.place}: `interactions` must be a list (got {entries!r:.60})")
    for entry in entries:
        fields = entry if isinstance(entry, Mapping) else {}
        query = lookup(fields, "query")
        answer = lookup(fields, "answer")
        if is_blank(query) or isinstance(query, list | Mapping) or isinstance(answer, list | Mapping):
            raise BadInput(
                f"{task.place}: interaction {len(interactions) + 1} needs text as its `query`, "
                f"and as its `answer` if it has one (got {entry!r:.60})"
            )
        interactions.append(_answered(_text(query), answer, entry))
    return interactions
