"""A memory policy in conversation. It is shown the latest query alone, and all before it is written."""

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
    """A task whose episodes begin with the memory that another left."""

    memory: np.ndarray = field(default_factory=lambda: BLANK, compare=False)


class MemoryChatSetup(ChatSetup):
    """What all of a run's conversations share. `context` bounds one interaction."""

    def __init__(self, template: Template, config: RolloutConfig, use_template: bool = True) -> None:
        super().__init__(template, config, use_template)
        self.ids = lru_cache(_CACHED_TEXTS)(lambda text: tuple(template.encode(template.protect(text))))
        self.prompt = lru_cache(_CACHED_TEXTS)(self._prompt)
        self.frames_a_query = use_template and template.is_own

    def _prompt(self, system: str | None, query: str) -> np.ndarray:
        opening = [] if system is None else [{"role": "system", "content": system}]
        return np.array(self.prompt_ids([*opening, {"role": "user", "content": query}], ()), np.int32)

    def written(self, query: str, reply: Sequence[int]) -> tuple[int, ...]:
        return (*self.ids(query), *self.format.end, *reply)

    def said(self, reply: Generation) -> list[int]:
        sampled = reply.tokens.tolist()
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
        room = min(self.decisions_per_turn, self.context - len(prompt))
        request = self.request(prompt, room, temperature, seed, stop_strings)
        return replace(request, payload={"memory": memory, "writes": writes})

    def new(self, task: Task, options: ConversationOptions, ask: Ask, seed: int, greedy: bool) -> Any:
        if options.tools:
            raise BadInput(f"{task.place}: it has tools, and a memory policy calls none")
        memory = task.memory if isinstance(task, TaskWithMemory) else BLANK
        return MemoryActor(
            self, memory, ask, seed, 0.0 if greedy else self.config.temperature, options.stop_strings
        )

    def recite(self, exchanges: Sequence[tuple[list[Message], Message]], tools: Schemas) -> tuple[Turn, ...]:
        actor = MemoryActor(self, BLANK, None, 0, 0.0)
        return tuple(actor.recite(observation, reply) for observation, reply in exchanges)

    def check(self, place: str, messages: Sequence[Message]) -> None:
        """Each interaction must fit, with its own answer or with the longest that may be sampled."""
        system = next((one["content"] for one in system_of(messages)), None)
        try:
            # A token is at least a byte, so a short interaction need not be encoded.
            frame = len(self.prompt(system, "a")) + self.decisions_per_turn + len(self.format.end)
            for number, (query, answer, *_) in enumerate(from_messages(messages, place), 1):
                if frame + len(f"{query} {answer}".encode(errors="replace")) > self.context:
                    reply = max(len(self.ids(answer)) + len(self.format.end), self.decisions_per_turn)
                    if (length := len(self.prompt(system, query)) + reply) > self.context:
                        raise BadInput(
                            f"{place}: interaction {number} needs {length} tokens, {reply} of them for its "
                            f"answer, and the window is {self.context} (rollout.context). Shorten or split it"
                        )
        except BadInput:
            raise
        except TEMPLATE_ERRORS as error:
            raise BadInput(f"{place}: the model's chat template refuses it: {error}") from None


class MemoryActor:
    """A turn's payload has what was `written` before it, and the first also its starting `memory`."""

    def __init__(
        self,
        window: MemoryChatSetup,
        memory: np.ndarray,
        ask: Ask | None,
        seed: int,
        temperature: float,
        stop_strings: Sequence[str] = (),
    ) -> None:
        self._window, self._memory, self._ask = window, memory, ask
        self._seed, self._temperature, self._stop_strings = seed, temperature, stop_strings
        self._turns = 0
        self._system: str | None = None
        self._query = ""
        self._said: Sequence[int] = ()
        self._unsent: list[tuple[int, ...]] = []  # what `_memory` does not hold yet

    def _see(self, observation: list[Message]) -> dict[str, np.ndarray]:
        window, texts = self._window, []
        if not self._turns:
            self._system = next((one["content"] for one in system_of(observation)), None)
        elif observation[0]["role"] == "assistant":  # teacher forcing
            texts, observation = (
                [window.written(self._query, window.ids(observation[0]["content"]))],
                observation[1:],
            )
        else:
            texts = [window.written(self._query, self._said)]
        *told, asked = from_messages(observation, "env") or [Interaction("", "none")]
        if asked.answer:
            raise BadInput("env: for a memory policy, an observation must end with a user's message")
        texts += [window.written(one.query, window.ids(one.answer)) for one in told]
        payload = {} if self._turns else {"memory": self._memory}
        self._query, self._turns, self._unsent = asked.query, self._turns + 1, self._unsent + texts
        return payload | {
            "context": window.prompt(self._system, asked.query),
            "written": np.array([token for text in texts for token in text], np.int32),
            "ends": np.cumsum([*map(len, texts)], dtype=np.int32),
        }

    async def act(self, observation: list[Message]) -> tuple[Turn | None, Stop | None]:
        window, payload = self._window, self._see(observation)
        assert self._ask is not None
        if max(len(payload["context"]) + 1, *map(len, self._unsent), 0) > window.context:
            return None, Stop.CONTEXT
        seed = keyed_seed(self._seed, self._turns)
        reply: Generation = await self._ask(
            window.request_with_memory(
                payload["context"],
                self._temperature,
                seed,
                self._stop_strings,
                memory=self._memory,
                writes=self._unsent,
            )
        )
        self._memory, self._unsent, self._said = reply.payload["read"], [], window.said(reply)
        action = window.reader.read(reply.tokens.tolist(), payload["context"].tolist(), ())
        turn = Turn(
            observation,
            action,
            reply.tokens,
            reply.logprobs,
            reply.versions,
            payload | {"read": self._memory},
        )
        return turn, None if reply.stopped else Stop.LENGTH

    def look(self, observation: list[Message]) -> None:
        return None

    def recite(self, observation: list[Message], reply: Message) -> Turn:
        window, payload = self._window, self._see(observation)
        context, self._said = payload["context"].tolist(), window.ids(reply["content"])
        history = [{"role": "user", "content": self._query}] if window.frames_a_query else None
        ids = window.demonstrated_ids(history, reply, (), context)
        decisions, zeros = np.array(ids, np.int32), np.zeros(len(ids), np.float32)
        action = window.reader.read(ids, context, ())
        return Turn(observation, action, decisions, zeros, payload=payload, given=True)

    def follow(self, observation: list[Message], lead: Turn | str, kept: Sequence[int]) -> tuple[Turn, None]:
        assert isinstance(lead, str)  # only a teacher repeats turns, and the recipe refuses one
        return self.recite(observation, {"role": "assistant", "content": lead}), None

    def decisions_within(self, turn: Turn, opening: str) -> list[int]:
        return []
