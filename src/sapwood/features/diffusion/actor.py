"""Holds a diffusion policy's conversations, whose completions all have the same length."""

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
    """A conversation in which every completion has `rollout.max_tokens` tokens.

    The reply's text ends at the first stop token or stop string. The tokens after that are padding.
    """

    _chat: "DiffusionChatSetup"

    async def act(self, observation: list[Message]) -> tuple[Turn | None, Stop | None]:
        turn, stop = await super().act(observation)
        if turn is None:
            return turn, stop
        ids = turn.decisions.tolist()
        # The viewer uses this to show the step at which each token was filled in.
        fill = {
            "tokens": [self._chat.decode_token(token) for token in ids],
            "steps": turn.payload["order"].tolist(),
        }
        padding = len(ids) - len(self._without_padding(ids))
        if padding:
            stop = None  # The text ended before the completion did, so no limit cut it short.
        return replace(turn, padding=padding, trace={"fill": fill}), stop

    def encode_demonstration(
        self, observation: list[Message], reply: Message, kept: Sequence[int] = ()
    ) -> Turn:
        """Returns the turn for a demonstrated reply, padded to the full length with end tokens."""
        turn = super().encode_demonstration(observation, reply, kept)
        padding = max(0, self._chat.max_turn_tokens - len(turn.decisions))
        decisions = np.pad(turn.decisions, (0, padding), constant_values=self._chat.format.end[0])
        logprobs = np.zeros(len(decisions), np.float32)
        return replace(turn, decisions=decisions, logprobs=logprobs, padding=padding)

    def _without_padding(self, ids: list[int]) -> list[int]:
        """Returns the tokens up to and including the first stop token or stop string."""
        chat = self._chat
        in_reasoning = chat.reader.opened(self._history.ids)
        for end, token in enumerate(ids, 1):
            text = chat.template.decode(ids[:end], True) if self.stop_strings else ""
            if token in chat.format.stop_ids:
                return ids[:end]
            if has_stop_string(text, self.stop_strings, chat.format.marks, in_reasoning):
                return ids[:end]
        return ids

    def _read(self, sampled: list[int], tools: Schemas = ()) -> Message:
        return super()._read(self._without_padding(sampled), tools)


class DiffusionChatSetup(ChatSetup):
    """Builds a diffusion policy's prompts, and opens its conversations."""

    def __init__(self, template: Template, config: RolloutConfig, use_template: bool = True) -> None:
        super().__init__(template, config, use_template)
        # A completion has a fixed length, so it needs that much room and no demonstration may be longer.
        self.min_reply_tokens = self.max_turn_tokens
        self.longest_demonstration = self.max_turn_tokens
        self.decode_token = cache(lambda token: template.decode([token], True))

    def _begin(self, tools: Schemas, ask: Ask | None, seed: int, temperature: float) -> Conversation:
        return DiffusionConversation(self, tools, ask, seed, temperature)

    def prompt_ids(self, messages: Sequence[Message], tools: Schemas) -> list[int]:
        """Returns the prompt's tokens.

        A model with no chat template gets the prompt as the first text of a pair, as in `[CLS] prompt [SEP]`.
        """
        ids = super().prompt_ids(messages, tools)
        if self.template.has_chat_template:
            return ids
        cls_id = self.template.tokenizer.cls_token_id
        if cls_id is not None and ids[:1] != [cls_id]:
            ids = [cls_id, *ids]
        return ids + self.format.end
