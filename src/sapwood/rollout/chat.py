"""A language model in conversation. Sampled ids are kept as they are, and later turns are joined to them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sapwood.engines.base import Reply, Request
from sapwood.episode import Message, Stop, Task, Turn
from sapwood.errors import BadInput
from sapwood.rollout.actor import Ask
from sapwood.rollout.calls import Schemas, call_form
from sapwood.rollout.config import RolloutConfig
from sapwood.rollout.template import MARK, TEMPLATE_ERRORS, Template
from sapwood.seeds import keyed_seed


class Chat:
    """What all of a run's conversations share."""

    def __init__(self, template: Template, config: RolloutConfig, use_template: bool = True) -> None:
        assert config.context and config.max_tokens
        self.template, self.config, self.use_template = template, config, use_template
        self.context, self.decisions_per_turn = config.context, config.max_tokens
        self.form = call_form(template)
        self.least_room, self.longest_demonstration = 1, config.context  # of one reply, in tokens

    def _begin(self, tools: Schemas, ask: Ask | None, seed: int, temperature: float) -> "Conversation":
        return Conversation(self, tools, ask, seed, temperature)

    def new(self, task: Task, env: Any, ask: Ask, seed: int, greedy: bool) -> "Conversation":
        conversation = self._begin(env.tools, ask, seed, 0.0 if greedy else self.config.temperature)
        conversation.stop_strings += env.stop_strings
        return conversation

    def recite(self, exchanges: Sequence[tuple[list[Message], Message]], tools: Schemas) -> tuple[Turn, ...]:
        """The turns of a conversation in which the model gives these replies."""
        conversation = self._begin(tools, None, 0, 0.0)
        return tuple(conversation.recite(observation, reply) for observation, reply in exchanges)

    def render(self, messages: Sequence[Message], tools: Schemas) -> str:
        return self.template.render(*self.form.present(messages, tools))

    def prompt_ids(self, messages: Sequence[Message], tools: Schemas) -> list[int]:
        if len(messages) == 1 and not tools and not (self.use_template and self.template.is_own):
            # With chat = false the user has framed the prompt, special tokens and all.
            text = messages[0]["content"]
            bos = self.template.tokenizer.bos_token or ""
            return self.template.encode_start(
                self.template.protect(text.removeprefix(bos)) if self.use_template else text
            )
        return self.template.encode_prompt(self.render(messages, tools))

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
                        self.render([{**one, "content": "a"} for one in messages], tools).encode()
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


def _squeezed(text: str) -> str:
    return "".join(text.split())


class Conversation:
    def __init__(self, chat: Chat, tools: Schemas, ask: Ask | None, seed: int, temperature: float) -> None:
        self._chat, self._tools, self._ask, self._seed, self._temperature = (
            chat,
            tools,
            ask,
            seed,
            temperature,
        )
        self.stop_strings = tuple(chat.form.stop_strings(tools))
        self._messages: list[Message] = []
        self._ids: list[int] = []
        self._replies: list[str] = []  # those whose sampled ids are in `_ids`
        self._last_reply: Message = {}

    async def act(self, observation: list[Message]) -> tuple[Turn | None, Stop | None]:
        chat, config = self._chat, self._chat.config
        assert self._ask is not None
        if self._messages and self._is_too_long(observation):
            return None, Stop.TOOL_OUTPUT
        context = self._see(observation)
        room = min(chat.decisions_per_turn, chat.context - len(self._ids))
        if room < chat.least_room:
            return None, Stop.CONTEXT
        stop_strings = (*config.stop, *self.stop_strings)
        seed = keyed_seed(self._seed, len(self._messages))
        reply: Reply = await self._ask(
            Request(context, room, self._temperature, seed, chat.template.stop_ids, stop_strings)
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
        form, template, context = self._chat.form, self._chat.template, self._see(observation)
        safe = template.protect(reply)
        if reply.get("tool_calls"):
            text = form.write(safe, self._tools)
        else:
            text = template.written(safe, ()) if reply.get("reasoning_content") else safe["content"]
        ids = [*kept, *template.encode(text.removeprefix(template.protect(template.decode([*kept]))))]
        if not text.endswith(self.stop_strings):
            ids += template.end
        zeros = np.zeros(len(ids), np.float32)
        decisions, payload = np.array(ids, np.int32), {"context": context}
        return Turn(observation, self._read(ids), decisions, zeros, payload=payload, given=True)

    def decisions_within(self, turn: Turn, opening: str) -> list[int]:
        ids, decode = turn.decisions.tolist(), self._chat.template.decode
        while not opening.startswith(decode(ids)):
            ids.pop()
        return ids if opening else []

    def follow(
        self, observation: list[Message], lead: Turn | str, kept: Sequence[int]
    ) -> tuple[Turn | None, Stop | None]:
        if self._messages and self._is_too_long(observation):
            return None, Stop.TOOL_OUTPUT
        if isinstance(lead, str):
            turn = self.recite(observation, {"role": "assistant", "content": lead}, kept)
        else:
            self._see(observation)
            turn = Turn(observation, self._read(lead.decisions.tolist()))
        return (turn, None) if len(self._ids) <= self._chat.context else (None, Stop.CONTEXT)

    def _see(self, observation: list[Message]) -> np.ndarray:
        first = not self._messages
        self._ids = (
            self._chat.prompt_ids(observation, self._tools) if first else self._next_context(observation)
        )
        self._messages += observation
        return np.array(self._ids, np.int32)

    def _is_too_long(self, observation: list[Message]) -> bool:
        template, cap = self._chat.template, self._chat.config.max_tool_tokens
        text = "".join(message["content"] for message in observation)
        return len(text.encode(errors="replace")) > cap and len(template.encode(template.protect(text))) > cap

    def _read(self, sampled: list[int]) -> Message:
        template = self._chat.template
        text = template.decode(sampled[:-1] if sampled[-1] in template.stop_ids else sampled)
        action: Message = {"role": "assistant", "content": text}
        self._messages.append(dict(action))
        if self._tools and (
            calls := self._chat.form.read(template.decode(sampled, True), self._tools, self._ids)
        ):
            action["tool_calls"] = calls
        self._ids += sampled
        self._replies.append(text)
        self._last_reply = {**action}
        return action

    def _next_context(self, observation: list[Message]) -> list[int]:
        chat = self._chat
        if (rewritten := self._rewritten(observation)) is not None:
            self._replies = []
            return chat.template.encode_prompt(rewritten)
        # A short exchange with a mark for the reply shows what the template puts between two replies.
        stand_in = chat.form.stand_in(self._last_reply)
        unmarked = [{**one, "content": one["content"].replace(MARK, "")} for one in observation]
        exchange = chat.render([{"role": "user", "content": "a"}, stand_in, *unmarked], self._tools)
        ended = self._ids[-1] in chat.template.stop_ids
        return self._ids + chat.template.bridge(exchange.rpartition(MARK)[2], ended, "tool_calls" in stand_in)

    def _rewritten(self, observation: Sequence[Mapping[str, Any]]) -> str | None:
        """The whole conversation, if the template now drops part of a reply, as some do with reasoning."""
        try:
            rendered = self._chat.render([*self._messages, *map(dict, observation)], self._tools)
        except TEMPLATE_ERRORS:  # it shows no result without a structured call, so it drops nothing here
            return None
        kept = _squeezed(rendered)
        protect = self._chat.template.protect
        return None if all(_squeezed(protect(reply)) in kept for reply in self._replies) else rendered
