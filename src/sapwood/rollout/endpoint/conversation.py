"""A conversation whose turns an outside caller drives: it can be forked, and its replies can be begun."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from sapwood.chat.calls import Call, Schemas, make_call, schema_of
from sapwood.engines.base import Generation, Request
from sapwood.episode import Message, Turn
from sapwood.models.tree import shared_length
from sapwood.rollout.chat import ChatSetup, Conversation


class ServedConversation(Conversation):
    """For each turn, call `observe`, `force`, `request` and `take`, in that order."""

    def __init__(self, chat: ChatSetup, tools: Schemas) -> None:
        super().__init__(chat, tools, ask=None, seed=0, temperature=0.0)
        self._forced: list[int] = []  # The tokens with which the next reply is made to begin.

    def fork(self) -> Self:
        forked = copy.copy(self)
        forked._history = self._history.copy()
        return forked

    def observe(self, observation: list[Message]) -> bool:
        """Appends the messages that are new. Returns False if they are too long even to try."""
        if self._chat.cannot_fit(observation):
            return False
        ids = self._add_observation(observation)
        if later := [message["content"] for message in observation[1:] if message["role"] == "system"]:
            shown = "".join(self._chat.template.decode(ids.tolist(), True).split())
            if not all("".join(text.split()) in shown for text in later):
                raise ValueError("it leaves out a system message that is not the first")
        return True

    def force(self, prefill: str, must_call: Sequence[str]) -> None:
        """Begins the next reply with a text, or with what all calls to these tools have in common."""
        self._forced = []
        if must_call:
            replies = [{"content": prefill, "tool_calls": [call]} for call in self._unlike_calls(must_call)]
            first, *others = (np.array(self._ids_of(reply)) for reply in replies)
            self._forced = first[: min(shared_length(first, other) for other in others)].tolist()
        elif prefill:
            self._forced = self._prefill_ids(prefill)

    def _unlike_calls(self, names: Sequence[str]) -> Iterator[Call]:
        """Yields calls that differ wherever the model has a choice."""
        for name in names:
            schema: Any = schema_of(name, self._tools)
            yield from (make_call(name, arguments) for arguments in ({"a": 1}, {"z": 2}))
            if not schema["function"]["parameters"].get("required"):
                yield make_call(name, {})

    def _prefill_ids(self, prefill: str) -> list[int]:
        chat, ids = self._chat, self._history.ids
        marks, is_opened = chat.format.marks, chat.reader.opened(ids)
        if marks.open in prefill:  # The caller writes the reasoning's marks itself.
            prefill = prefill.partition(marks.open)[2].lstrip("\n") if is_opened else prefill
        elif is_opened or marks.answer:  # The template must first close the reasoning, or open the answer.
            written = self._ids_of({"content": prefill.rstrip()})
            written = written[:-1] if written[-1] in chat.format.stop_ids else written
            return written + chat.template.encode(prefill[len(prefill.rstrip()) :])
        tail = chat.template.decode(ids[-1:], True)
        return chat.template.encode_after(tail, chat.template.escape_special_tokens(prefill))

    def _ids_of(self, reply: Message) -> list[int]:
        history = self._history.messages() if self._uses_model_template else None
        reply = {"role": "assistant", **reply}
        return self._chat.demonstrated_ids(history, reply, self._tools, self._history.ids)

    def request(
        self, max_tokens: int, temperature: float, seed: int, stop_strings: Sequence[str]
    ) -> Request | None:
        """Returns the request for the next reply, or None if the context has no room for one."""
        context = np.array(self._history.ids + self._forced, np.int32)
        room = min(max_tokens, self._chat.context - len(context))
        if room < 1:
            return None
        return self._chat.request(context, room, temperature, seed, (*self.stop_strings, *stop_strings))

    def take(self, observation: list[Message], request: Request, reply: Generation) -> Turn:
        """Appends a sampled reply. What was forced is read as part of it, but is trained only as context."""
        action = self._read(self._forced + reply.tokens.tolist())
        payload = {"context": request.prompt, **reply.payload}
        return Turn(observation, action, reply.tokens, reply.logprobs, reply.versions, payload)

    def take_given(self, observation: list[Message], text: str) -> Turn:
        """Appends a demonstrated reply in place of a sampled one."""
        ids = self._ids_of({"content": text})
        payload = {"context": np.array(self._history.ids, np.int32)}
        decisions, logprobs = np.array(ids, np.int32), np.zeros(len(ids), np.float32)
        return Turn(observation, self._read(ids), decisions, logprobs, payload=payload, given=True)
