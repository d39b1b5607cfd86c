"""A language model in conversation. Sampled ids are kept as they are, and later turns are joined to them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sapwood.chat.calls import Schemas
from sapwood.chat.format import ChatFormat
from sapwood.chat.history import History
from sapwood.chat.reading import Reader
from sapwood.chat.template import TEMPLATE_ERRORS, Template
from sapwood.chat.writing import Writer
from sapwood.engines.base import Generation, Request
from sapwood.episode import Message, Stop, Task, Turn
from sapwood.errors import BadInput
from sapwood.rollout.actor import Ask, ConversationOptions
from sapwood.rollout.config import RolloutConfig
from sapwood.utils.seeds import keyed_seed

_JOIN_TOKENS = 4  # of the context, behind which a demonstrated reply is encoded


class ChatSetup:
    """What all of a run's conversations share."""

    def __init__(self, template: Template, config: RolloutConfig, use_template: bool = True) -> None:
        assert config.context and config.max_tokens
        self.template, self.config, self.use_template = template, config, use_template
        self.context, self.decisions_per_turn = config.context, config.max_tokens
        self.format = ChatFormat(template)
        if not self.format.writes_replies and (config.max_turns or 1) > 1:
            raise ValueError("it leaves out the text of an assistant's message, which a second turn needs")
        self.reader = Reader(self.format)
        self._writer = Writer(self.format, self.reader)
        self.warnings: dict[str, None] = {}  # of what demonstrations held and the template cannot write
        self.least_room, self.longest_demonstration = 1, config.context  # of one reply, in tokens

    def _begin(self, tools: Schemas, ask: Ask | None, seed: int, temperature: float) -> "Conversation":
        return Conversation(self, tools, ask, seed, temperature)

    def new(
        self, task: Task, options: ConversationOptions, ask: Ask, seed: int, greedy: bool
    ) -> "Conversation":
        conversation = self._begin(options.tools, ask, seed, 0.0 if greedy else self.config.temperature)
        conversation.stop_strings += options.stop_strings
        return conversation

    def recite(self, exchanges: Sequence[tuple[list[Message], Message]], tools: Schemas) -> tuple[Turn, ...]:
        """The turns of a conversation in which the model gives these replies."""
        conversation = self._begin(tools, None, 0, 0.0)
        return tuple(conversation.recite(observation, reply) for observation, reply in exchanges)

    def demonstrated_ids(
        self,
        history: Sequence[Message] | None,
        reply: Message,
        tools: Schemas,
        context: Sequence[int],
        stop_strings: tuple[str, ...] = (),
    ) -> list[int]:
        """The ids that the model would have to sample after `context` to give this reply."""
        history = history if self.format.writes_replies else None
        target = self._writer.write(history, reply, tools, self.reader.prefill(context), stop_strings)
        self.warnings |= dict.fromkeys(target.warnings)
        start = "" if history is None else self.template.decode(context[-_JOIN_TOKENS:], True)
        return self.template.encode_after(start, target.text) + target.end

    def request(
        self, prompt: np.ndarray, room: int, temperature: float, seed: int, stop_strings: Sequence[str]
    ) -> Request:
        strings, marks = (*self.config.stop, *stop_strings), self.format.marks
        opened = bool(strings) and self.reader.opened(prompt.tolist())
        return Request(prompt, room, temperature, seed, self.format.stop_ids, strings, marks, opened)

    def is_bare(self, messages: Sequence[Message], tools: Schemas) -> bool:
        """Whether the prompt is given to the model as it is, with no template around it."""
        return len(messages) == 1 and not tools and not (self.use_template and self.template.is_own)

    def prompt_ids(self, messages: Sequence[Message], tools: Schemas) -> list[int]:
        if self.is_bare(messages, tools):
            # With chat = false the user has framed the prompt, special tokens and all.
            text = messages[0]["content"]
            bos = self.template.tokenizer.bos_token or ""
            return self.template.encode_start(
                self.template.protect(text.removeprefix(bos)) if self.use_template else text
            )
        return self.template.encode_prompt(self.format.render(messages, tools))

    def check_prompts(self, tasks: Sequence[tuple[Task, Schemas]]) -> None:
        """A token is at least a byte, so once a row of some shape is known to render, short ones need not."""
        room = self.context - self.decisions_per_turn
        frames: dict[Any, int] = {}
        too_long = []
        for task, tools in tasks:
            messages = task.messages
            shape = (
                repr(tools) if tools else "",
                *(repr(one) if len(one) > 2 else one["role"] for one in messages),
            )
            size = sum(len(message["content"].encode()) + 1 for message in messages)
            try:
                if shape not in frames:
                    frames[shape] = len(
                        self.format.render([{**one, "content": "a"} for one in messages], tools).encode()
                    )
                if size + frames[shape] > room and (length := len(self.prompt_ids(messages, tools))) > room:
                    too_long.append(f"{task.place} ({length} tokens)")
            except TEMPLATE_ERRORS as error:
                raise BadInput(f"{task.place}: the model's chat template refuses it: {error}") from None
        if too_long:
            more = f", and {len(too_long) - 5} more" if len(too_long) > 5 else ""
            raise BadInput(
                f"{', '.join(too_long[:5])}{more}: the prompt is too long. "
                f"A context of {self.context} tokens, less "
                f"rollout.max_tokens = {self.decisions_per_turn}, leaves {room}. Shorten or remove such rows"
            )


class Conversation:
    def __init__(
        self, chat: ChatSetup, tools: Schemas, ask: Ask | None, seed: int, temperature: float
    ) -> None:
        self._chat, self._tools, self._ask = chat, tools, ask
        self._seed, self._temperature = seed, temperature
        self.stop_strings = tuple(chat.format.stop_strings(tools))
        self._history = History(chat.format, tools)
        self._is_framed = True  # by the model's own template

    async def act(self, observation: list[Message]) -> tuple[Turn | None, Stop | None]:
        chat = self._chat
        assert self._ask is not None
        if self._history and self._is_too_long(observation):
            return None, Stop.TOOL_OUTPUT
        context = self._see(observation)
        room = min(chat.decisions_per_turn, chat.context - len(context))
        if room < chat.least_room:
            return None, Stop.CONTEXT
        seed = keyed_seed(self._seed, len(self._history))
        reply: Generation = await self._ask(
            chat.request(context, room, self._temperature, seed, self.stop_strings)
        )
        action = self._read(reply.tokens.tolist())
        payload = {"context": context, **reply.payload}
        turn = Turn(observation, action, reply.tokens, reply.logprobs, reply.versions, payload)
        return (
            turn,
            None if reply.stopped else Stop.LENGTH if room == chat.decisions_per_turn else Stop.CONTEXT,
        )

    def look(self, observation: list[Message]) -> np.ndarray | None:
        if self._is_too_long(observation):
            return None
        return context if len(context := self._see(observation)) <= self._chat.context else None

    def recite(self, observation: list[Message], reply: Message, kept: Sequence[int] = ()) -> Turn:
        """`kept` is sampled ids with which the reply begins."""
        chat, context = self._chat, self._see(observation)
        template = chat.template
        if kept and reply["content"].startswith(start := template.decode(kept, True)):
            rest = template.protect(reply["content"].removeprefix(start))
            ids = [*kept, *template.encode(rest), *chat.format.end * (not rest.endswith(self.stop_strings))]
        else:
            history = self._history.messages() if self._is_framed else None
            ids = chat.demonstrated_ids(history, reply, self._tools, self._history.ids, self.stop_strings)
        zeros = np.zeros(len(ids), np.float32)
        decisions, payload = np.array(ids, np.int32), {"context": context}
        # Rows of conversations often hold calls, and no list of the tools.
        called = [{"function": {"name": call["function"]["name"]}} for call in reply.get("tool_calls") or ()]
        action = self._read(ids, self._tools or called)
        return Turn(observation, action, decisions, zeros, payload=payload, given=True)

    def decisions_within(self, turn: Turn, opening: str) -> list[int]:
        ids, decode = turn.decisions.tolist(), self._chat.template.decode
        while not opening.startswith(decode(ids)):
            ids.pop()
        return ids if opening else []

    def follow(
        self, observation: list[Message], lead: Turn | str, kept: Sequence[int]
    ) -> tuple[Turn | None, Stop | None]:
        if self._history and self._is_too_long(observation):
            return None, Stop.TOOL_OUTPUT
        if isinstance(lead, str):
            try:
                turn = self.recite(observation, {"role": "assistant", "content": lead}, kept)
            except TEMPLATE_ERRORS as error:
                raise BadInput(
                    f"the reply {lead!r:.60} cannot be written in the chat template: {error}"
                ) from None
        else:
            self._see(observation)
            turn = Turn(observation, self._read(lead.decisions.tolist()), repeated=lead.said)
        return (turn, None) if len(self._history.ids) <= self._chat.context else (None, Stop.CONTEXT)

    def _see(self, observation: list[Message]) -> np.ndarray:
        chat, history = self._chat, self._history
        if history:
            history.add_observation(observation)
        else:
            self._is_framed = chat.template.is_own and not chat.is_bare(observation, self._tools)
            history.begin(observation, chat.prompt_ids(observation, self._tools))
        return np.array(history.ids, np.int32)

    def _is_too_long(self, observation: list[Message]) -> bool:
        template, cap = self._chat.template, self._chat.config.max_tool_tokens
        text = "".join(message["content"] for message in observation)
        return len(text.encode(errors="replace")) > cap and len(template.encode(template.protect(text))) > cap

    def _read(self, sampled: list[int], tools: Schemas = ()) -> Message:
        action = self._chat.reader.read(sampled, self._history.ids, tools or self._tools)
        self._history.add_reply(action, sampled)
        return action
