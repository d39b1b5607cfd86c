"""A diffusion policy in conversation. Every reply has one length, and its text may end before that."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from sapwood.chat.calls import Schemas
from sapwood.chat.reasoning import has_stop_string
from sapwood.chat.template import Template
from sapwood.episode import Message, Stop, Turn
from sapwood.rollout.actor import Ask
from sapwood.rollout.chat import ChatSetup, Conversation
from sapwood.rollout.config import RolloutConfig


class DiffusionConversation(Conversation):
    _chat: "DiffusionChatSetup"

    async def act(self, observation: list[Message]) -> tuple[Turn | None, Stop | None]:
        turn, stop = await super().act(observation)
        if turn is None:
            return turn, stop
        ids = turn.decisions.tolist()
        fill = {"tokens": [*map(self._chat.spell, ids)], "steps": turn.payload["order"].tolist()}
        padding = len(ids) - len(self._said(ids))
        return replace(turn, padding=padding, trace={"fill": fill}), None if padding else stop

    def recite(self, observation: list[Message], reply: Message, kept: Sequence[int] = ()) -> Turn:
        turn, chat = super().recite(observation, reply, kept), self._chat
        padding = max(0, chat.decisions_per_turn - len(turn.decisions))
        decisions = np.pad(turn.decisions, (0, padding), constant_values=chat.format.end[0])
        return replace(
            turn, decisions=decisions, logprobs=np.zeros(len(decisions), np.float32), padding=padding
        )

    def _said(self, ids: list[int]) -> list[int]:
        chat, strings = self._chat, self.stop_strings
        opened = chat.reader.opened(self._history.ids)
        for end, token in enumerate(ids, 1):
            text = chat.template.decode(ids[:end], True) if strings else ""
            if token in chat.format.stop_ids or has_stop_string(text, strings, chat.format.marks, opened):
                return ids[:end]
        return ids

    def _read(self, sampled: list[int], tools: Schemas = ()) -> Message:
        return super()._read(self._said(sampled), tools)


class DiffusionChatSetup(ChatSetup):
    def __init__(self, template: Template, config: RolloutConfig, use_template: bool = True) -> None:
        super().__init__(template, config, use_template)
        self.least_room = self.longest_demonstration = self.decisions_per_turn
        self.spell = cache(lambda token: template.decode([token], True))

    def _begin(self, tools: Schemas, ask: Ask | None, seed: int, temperature: float) -> Conversation:
        return DiffusionConversation(self, tools, ask, seed, temperature)

    def prompt_ids(self, messages: Sequence[Message], tools: Schemas) -> list[int]:
        """With no template of its own, the model gets the frame of the first of two texts."""
        ids, template = super().prompt_ids(messages, tools), self.template
        if template.is_own:
            return ids
        first = template.tokenizer.cls_token_id
        return [first] * (first is not None and ids[:1] != [first]) + ids + self.format.end
