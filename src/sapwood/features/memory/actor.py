"""Holds a memory policy's conversations.

The model's prompt has only the latest query. Every earlier interaction reaches it through the memory.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np

from sapwood.chat.calls import Schemas
from sapwood.chat.template import TEMPLATE_ERRORS, Template
from sapwood.engines.base import Generation, Request
from sapwood.episode import Message, Stop, Task, Turn
from sapwood.errors import BadInput
from sapwood.features.memory.config import BLANK
from sapwood.features.memory.interactions import Interaction, from_messages, system_of
from sapwood.rollout.actor import Ask, ConversationOptions
from sapwood.rollout.chat import ChatSetup
from sapwood.rollout.config import RolloutConfig
from sapwood.utils.seeds import keyed_seed

_CACHED_TEXTS = 1 << 14


@dataclass(frozen=True, slots=True)
class TaskWithMemory(Task):
    """A task whose episodes begin with the memory that an earlier episode ended with."""

    memory: np.ndarray = field(default_factory=lambda: BLANK, compare=False)


class MemoryChatSetup(ChatSetup):
    """Builds a memory policy's prompts and requests, and opens its conversations.

    Here `context` limits the tokens of one interaction, so a conversation can be of any length.
    """

    def __init__(self, template: Template, config: RolloutConfig, use_template: bool = True) -> None:
        super().__init__(template, config, use_template)
        # The rollouts of a group have the same queries, so their tokens are cached.
        self.encode = lru_cache(_CACHED_TEXTS)(
            lambda text: tuple(template.encode(template.escape_special_tokens(text)))
        )
        self.prompt = lru_cache(_CACHED_TEXTS)(self._prompt)
        self.uses_model_template = use_template and template.has_chat_template

    def _prompt(self, system: str | None, query: str) -> np.ndarray:
        messages = [] if system is None else [{"role": "system", "content": system}]
        messages.append({"role": "user", "content": query})
        return np.array(self.prompt_ids(messages, ()), np.int32)

    def interaction_ids(self, query: str, reply_ids: Sequence[int]) -> tuple[int, ...]:
        """Returns the tokens that are written to memory for a query and its reply."""
        return (*self.encode(query), *self.format.end, *reply_ids)

    def reply_ids(self, generation: Generation) -> list[int]:
        """Returns the sampled tokens without their final stop token."""
        sampled = generation.tokens.tolist()
        return sampled[:-1] if sampled[-1] in self.format.stop_ids else sampled

    def request_with_memory(
        self,
        prompt: np.ndarray,
        temperature: float,
        seed: int,
        stop_strings: Sequence[str] = (),
        *,
        memory: np.ndarray,
        writes: Sequence[Sequence[int]] = (),
    ) -> Request:
        """Returns a request that first writes `writes` to `memory`, and then reads that while it samples."""
        max_tokens = min(self.max_turn_tokens, self.context - len(prompt))
        request = self.request(prompt, max_tokens, temperature, seed, stop_strings)
        return replace(request, payload={"memory": memory, "writes": writes})

    def new(self, task: Task, options: ConversationOptions, ask: Ask, seed: int, greedy: bool) -> Any:
        if options.tools:
            raise BadInput(f"{task.place}: it has tools, and a memory policy calls none")
        memory = task.memory if isinstance(task, TaskWithMemory) else BLANK
        temperature = 0.0 if greedy else self.config.temperature
        return MemoryActor(self, memory, ask, seed, temperature, options.stop_strings)

    def encode_demonstration(
        self, exchanges: Sequence[tuple[list[Message], Message]], tools: Schemas
    ) -> tuple[Turn, ...]:
        actor = MemoryActor(self, BLANK, None, 0, 0.0)
        return tuple(actor.encode_demonstration(observation, reply) for observation, reply in exchanges)

    def check(self, place: str, messages: Sequence[Message]) -> None:
        """Raises BadInput unless each interaction fits the context.

        It must fit both with its recorded answer and with the longest completion that may be sampled.
        """
        system = _system_text(messages)
        try:
            overhead = len(self.prompt(system, "a")) + self.max_turn_tokens + len(self.format.end)
            for number, interaction in enumerate(from_messages(messages, place), 1):
                query, answer = interaction.query, interaction.answer
                # A token is at least a byte, so a short interaction need not be encoded.
                if overhead + len(f"{query} {answer}".encode(errors="replace")) <= self.context:
                    continue
                reply_length = max(len(self.encode(answer)) + len(self.format.end), self.max_turn_tokens)
                length = len(self.prompt(system, query)) + reply_length
                if length > self.context:
                    raise BadInput(
                        f"{place}: interaction {number} needs {length} tokens, {reply_length} of them for "
                        f"its answer, and the window is {self.context} (rollout.context). Shorten or split it"
                    )
        except BadInput:
            raise
        except TEMPLATE_ERRORS as error:
            raise BadInput(f"{place}: the model's chat template refuses it: {error}") from None


def _system_text(messages: Sequence[Message]) -> str | None:
    return next((message["content"] for message in system_of(messages)), None)


class MemoryActor:
    """One conversation with a memory policy.

    Each turn's payload holds what the learner needs to rebuild the memory. `written` has the tokens that were
    written since the previous turn, and `ends` has the offset at which each of those interactions ends. The
    first turn also has the initial `memory`.
    """

    def __init__(
        self,
        chat: MemoryChatSetup,
        memory: np.ndarray,
        ask: Ask | None,
        seed: int,
        temperature: float,
        stop_strings: Sequence[str] = (),
    ) -> None:
        self._chat = chat
        self._memory = memory
        self._ask = ask
        self._seed = seed
        self._temperature = temperature
        self._stop_strings = stop_strings
        self._turn_count = 0
        self._system: str | None = None
        self._last_query = ""
        self._last_reply_ids: Sequence[int] = ()
        self._pending_writes: list[tuple[int, ...]] = []  # `_memory` does not hold these interactions yet.

    def _observe(self, observation: list[Message]) -> dict[str, np.ndarray]:
        """Queues a write of all that precedes the observation's last query. Returns the turn's payload."""
        chat = self._chat
        is_first_turn = not self._turn_count
        writes = []
        if is_first_turn:
            self._system = _system_text(observation)
        elif observation[0]["role"] == "assistant":
            # With teacher forcing, the reference answer is written in place of the policy's.
            reference_ids = chat.encode(observation[0]["content"])
            writes.append(chat.interaction_ids(self._last_query, reference_ids))
            observation = observation[1:]
        else:
            writes.append(chat.interaction_ids(self._last_query, self._last_reply_ids))

        # An observation with no query is refused in the same way as one that ends with an answer.
        *earlier, latest = from_messages(observation, "env") or [Interaction("", "none")]
        if latest.answer:
            raise BadInput("env: for a memory policy, an observation must end with a user's message")
        for interaction in earlier:
            writes.append(chat.interaction_ids(interaction.query, chat.encode(interaction.answer)))
        self._last_query = latest.query
        self._turn_count += 1
        self._pending_writes = self._pending_writes + writes

        payload = {"memory": self._memory} if is_first_turn else {}
        return payload | {
            "context": chat.prompt(self._system, latest.query),
            "written": np.array([token for ids in writes for token in ids], np.int32),
            "ends": np.cumsum([len(ids) for ids in writes], dtype=np.int32),
        }

    async def act(self, observation: list[Message]) -> tuple[Turn | None, Stop | None]:
        chat = self._chat
        if any(chat.cannot_fit([message]) for message in observation):
            return None, Stop.CONTEXT
        payload = self._observe(observation)
        assert self._ask is not None
        prompt = payload["context"]
        if len(prompt) >= chat.context or any(len(ids) > chat.context for ids in self._pending_writes):
            return None, Stop.CONTEXT
        seed = keyed_seed(self._seed, self._turn_count)
        request = chat.request_with_memory(
            prompt,
            self._temperature,
            seed,
            self._stop_strings,
            memory=self._memory,
            writes=self._pending_writes,
        )
        reply: Generation = await self._ask(request)
        self._memory = reply.payload["read"]
        self._pending_writes = []
        self._last_reply_ids = chat.reply_ids(reply)
        action = chat.reader.read(reply.tokens.tolist(), prompt.tolist(), ())
        payload["read"] = self._memory
        turn = Turn(observation, action, reply.tokens, reply.logprobs, reply.versions, payload)
        return turn, None if reply.stopped else Stop.LENGTH

    def look(self, observation: list[Message]) -> None:
        return None

    def encode_demonstration(self, observation: list[Message], reply: Message) -> Turn:
        """Returns the turn in which the model gives this reply. It samples nothing."""
        chat = self._chat
        payload = self._observe(observation)
        prompt = payload["context"].tolist()
        self._last_reply_ids = chat.encode(reply["content"])
        history = [{"role": "user", "content": self._last_query}] if chat.uses_model_template else None
        ids = chat.demonstrated_ids(history, reply, (), prompt)
        decisions = np.array(ids, np.int32)
        logprobs = np.zeros(len(ids), np.float32)
        action = chat.reader.read(ids, prompt, ())
        return Turn(observation, action, decisions, logprobs, payload=payload, given=True)

    def follow(self, observation: list[Message], lead: Turn | str, kept: Sequence[int]) -> tuple[Turn, None]:
        assert isinstance(lead, str)  # Only a teacher repeats turns, and a memory recipe may not have one.
        return self.encode_demonstration(observation, {"role": "assistant", "content": lead}), None

    def decisions_within(self, turn: Turn, opening: str) -> list[int]:
        return []
