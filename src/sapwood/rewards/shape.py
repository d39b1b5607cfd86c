"""Rewards for the shape of a reply, whatever it says: its format and its length."""

import math
import re
from collections.abc import Sequence
from typing import Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from sapwood.chat.reasoning import after_reasoning
from sapwood.episode import Episode
from sapwood.rewards.base import Reward, Verdict
from sapwood.settings import Config

_BYTES_PER_TOKEN = 4
ESTIMATED = f"the reply came without tokens, so `length` counts one for every {_BYTES_PER_TOKEN} bytes"


class FormatConfig(Config):
    tags: list[str] = Field(default=["think", "answer"], min_length=1)
    pattern: re.Pattern[str] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.pattern is not None and self.tags != FormatConfig().tags:
            raise ValueError("give `tags` or `pattern`, not both")
        if not all(re.fullmatch(r"[\w-]+", tag) for tag in self.tags):
            raise ValueError('`tags` are bare names, such as ["think", "answer"]')
        return self


class Format(Reward):
    config_class = FormatConfig

    def __init__(self, config: FormatConfig) -> None:
        self._tags = config.tags
        self._pattern = config.pattern and re.compile(
            config.pattern.pattern, config.pattern.flags | re.DOTALL
        )
        self._marks = re.compile(f"(</?(?:{'|'.join(config.tags)})>)")

    async def score(self, episodes: Sequence[Episode]) -> list[Verdict]:
        return [Verdict(float(self._fits(episode))) for episode in episodes]

    def _graded_text(self, episode: Episode) -> str:
        """The reasoning counts only for a format that speaks of it."""
        if "think" in (self._pattern.pattern if self._pattern else self._tags):
            return episode.reply
        has_calls = bool(episode.turns and episode.turns[-1].action.get("tool_calls"))
        return after_reasoning(episode.reply) if has_calls else episode.answer

    def _fits(self, episode: Episode) -> bool:
        reply, opening = self._graded_text(episode), f"<{self._tags[0]}>"
        if self._pattern:
            return self._pattern.search(reply) is not None
        # Reasoning models' templates end the prompt with <think>, so their replies only close it.
        opened = opening == "<think>" or episode.task.messages[-1]["content"].rstrip().endswith(opening)
        if opened and opening not in reply:
            reply = opening + reply
        pieces = self._marks.split(reply)
        if pieces[1::2] != [mark for tag in self._tags for mark in (f"<{tag}>", f"</{tag}>")]:
            return False
        inside, outside = pieces[2::4], pieces[0::4]
        if self._tags[-1] == "think":  # the answer is then what follows
            inside.append(outside.pop())
        return all(text.strip() for text in inside) and not "".join(outside).strip()


class LengthConfig(Config):
    max_tokens: PositiveInt = 1024
    free_tokens: NonNegativeInt = 0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.free_tokens >= self.max_tokens:
            raise ValueError(f"`free_tokens` must be less than `max_tokens` ({self.max_tokens})")
        return self


class Length(Reward):
    """0 up to `free_tokens`, then falling in a straight line to -1 at `max_tokens`."""

    config_class = LengthConfig

    def __init__(self, config: LengthConfig) -> None:
        self._free, self._span = config.free_tokens, config.max_tokens - config.free_tokens

    async def score(self, episodes: Sequence[Episode]) -> list[Verdict]:
        return [self._score(episode) for episode in episodes]

    def _score(self, episode: Episode) -> Verdict:
        tokens = sum(len(turn.said) for turn in episode.turns)
        note = ""
        if not tokens and episode.reply:  # written, not sampled
            size = sum(len(turn.action["content"].encode(errors="replace")) for turn in episode.turns)
            tokens, note = math.ceil(size / _BYTES_PER_TOKEN), ESTIMATED
        return Verdict(max(-1.0, min(0.0, (self._free - tokens) / self._span)), note=note)
