"""Matches each call's messages against the earlier calls and replies, which form a tree.

A call that repeats an earlier conversation and its reply continues from the token ids that were sampled.
Any other call begins a branch, which is rendered afresh.
"""

import hashlib
import json
from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

from sapwood.chat.reasoning import answer_of
from sapwood.chat.template import TEMPLATE_ERRORS
from sapwood.engines.base import Request
from sapwood.episode import Message, Turn
from sapwood.rollout.chat import ChatSetup
from sapwood.rollout.endpoint.calls import Finish, ModelCall, ModelResult, assistant_message
from sapwood.rollout.endpoint.conversation import ServedConversation
from sapwood.rollout.endpoint.fields import CONTEXT_EXCEEDED, Refusal


def message_key(message: Message) -> str:
    """Returns what counts when messages are compared, which leaves out all that SDKs are known to change."""
    if message["role"] != "assistant":
        return json.dumps([message["role"], message["content"]])
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    calls = [[function["name"], _comparable(function["arguments"])] for function in functions]
    return json.dumps(["assistant", answer_of(message).strip(), calls], sort_keys=True)


def _comparable(value: Any) -> Any:
    """JavaScript writes 1.0 back as 1."""
    return json.loads(json.dumps(value), parse_int=float)


def _extended(digest: bytes, text: str) -> bytes:
    return hashlib.sha256(digest + text.encode()).digest()


def digests_of(call: ModelCall) -> list[bytes]:
    """Returns a hash of the tools, and then of the tools with each prefix of the messages."""
    digests = [_extended(b"", json.dumps(call.tools, sort_keys=True))]
    for message in call.messages:
        digests.append(_extended(digests[-1], message_key(message)))
    return digests


@dataclass(frozen=True, eq=False)
class Node:
    """A reply, from which later calls can continue."""

    number: int  # It counts the replies, from 0.
    conversation: ServedConversation  # It ends with the reply.
    reasoning: str


@dataclass(frozen=True, eq=False)
class OpenCall:
    """A call whose reply has yet to be sampled."""

    call: ModelCall
    digest: bytes  # Of its tools and messages.
    parent: Node | None
    observation: list[Message]  # The messages after the parent's reply.
    conversation: ServedConversation


class Transcript:
    """`nodes` holds the replies by the hash of their conversations. It may forget old ones."""

    def __init__(self, chat: ChatSetup, nodes: MutableMapping[bytes, list[Node]]) -> None:
        self._chat, self._nodes = chat, nodes
        self._count = 0

    def open(self, call: ModelCall) -> OpenCall:
        """Finds the longest earlier conversation that the call continues."""
        digests = digests_of(call)
        for length in range(len(call.messages), 0, -1):
            if call.messages[length : length + 1] and call.messages[length]["role"] == "system":
                break  # Some templates move it to the top, so it cannot be appended.
            reasoning = call.messages[length - 1].get("reasoning_content", "").strip()
            for node in reversed(self._nodes.get(digests[length], ())):
                if reasoning in ("", node.reasoning):
                    return OpenCall(call, digests[-1], node, call.messages[length:], node.conversation.fork())
        return OpenCall(call, digests[-1], None, call.messages, ServedConversation(self._chat, call.tools))

    def request(self, opened: OpenCall, max_tokens: int, temperature: float, seed: int) -> Request:
        """Returns the request for the sampler. Raises Refusal if the call cannot be rendered or fit."""
        call, conversation = opened.call, opened.conversation
        try:
            is_huge = self._is_huge(opened)
            if not is_huge and conversation.observe(opened.observation):
                conversation.force(call.prefill, call.must_call)
                if request := conversation.request(max_tokens, temperature, seed, call.stop_strings):
                    return request
        except (*TEMPLATE_ERRORS, AttributeError, IndexError, RecursionError) as error:
            raise Refusal(f"the model's chat template refuses this: {error!s:.500}", "messages") from None
        raise Refusal(
            f"This model's maximum context length is {self._chat.context} tokens (rollout.context), and the "
            "conversation leaves no room for a reply.",
            code=CONTEXT_EXCEEDED,
        )

    def _is_huge(self, opened: OpenCall) -> bool:
        """Whether the parts that `observe` does not measure are far too long to be worth tokenizing."""
        call, context = opened.call, self._chat.context
        calls = [message["tool_calls"] for message in opened.observation if "tool_calls" in message]
        text = json.dumps([call.tools, calls, call.prefill], ensure_ascii=False)
        return len(call.messages) > context or self._chat.template.is_surely_longer(text, 4 * context)

    def close(self, opened: OpenCall, turn: Turn, stopped: bool, name: str) -> tuple[Node, ModelResult]:
        """Records the reply, and returns it as the caller gets it. `name` must differ for each reply."""
        call, action = opened.call, turn.action
        valid_calls = [one for one in action.get("tool_calls", ()) if "error" not in one]
        calls = [
            {"id": f"call_{name}_{index}", **one}
            for index, one in enumerate(valid_calls[:1] if call.one_call else valid_calls)
        ]
        text = answer_of(action)
        if "tool_calls" in action and not calls:  # As on other servers, a call that is unreadable is text.
            text = answer_of({"content": action["content"]})
        prefill = answer_of({"content": call.prefill})
        if "reasoning_content" in action:
            prefill = prefill.lstrip()  # The answer has been stripped likewise.
        prefill = prefill if text.startswith(prefill) else ""
        stop_string = None if calls else self._stop_string(text[len(prefill) :], call.stop_strings)
        if stop_string:
            text = text[: text.index(stop_string, len(prefill))]

        reasoning = action.get("reasoning_content", "")
        node = Node(self._count, opened.conversation, reasoning)
        self._count += 1
        # If the caller gets fewer calls than were sampled, its history is not the one in the sampled tokens.
        if len(calls) == len(action.get("tool_calls", ())):
            # Some agents put the stop string back before they send the reply again.
            for spelling in {text, text + (stop_string or "")}:
                digest = _extended(opened.digest, message_key(assistant_message(spelling, calls=calls)))
                others = [other for other in self._nodes.get(digest, ()) if other.reasoning != reasoning]
                self._nodes[digest] = [*others, node]

        finish: Finish = "tool_calls" if calls else "stop_string" if stop_string else "end"
        template, sampled = self._chat.template, len(turn.decisions)
        return node, ModelResult(
            id=name,
            text=text[len(prefill) :],
            reasoning=reasoning,
            tool_calls=calls,
            finish=finish if stopped else "length",
            stop_string=stop_string,
            prompt_tokens=len(turn.payload["context"]),
            completion_tokens=sampled,
            reasoning_tokens=min(sampled, len(template.encode(template.escape_special_tokens(reasoning)))),
        )

    def _stop_string(self, text: str, stop_strings: Sequence[str]) -> str | None:
        """Returns the stop string that comes first in the text, if it has any."""
        found = [string for string in stop_strings if string in text]
        return min(found, key=text.index) if found else None
