"""The rewards `format` and `length`, which grade the shape of a completion and ignore what it says."""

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
    """The format that is wanted: either these tags in this order, or a regular expression to search for."""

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
    """Gives 1 if the last completion has the wanted format, and otherwise 0.

    With `tags`, each tag must appear once, in order, with text inside it and none between the tags.
    """

    config_class = FormatConfig
    value_range = (0.0, 1.0)

    def __init__(self, config: FormatConfig) -> None:
        self._tags = config.tags
        self._pattern: re.Pattern[str] | None = None
        if config.pattern:
            self._pattern = re.compile(config.pattern.pattern, config.pattern.flags | re.DOTALL)
        self._tag_pattern = re.compile(f"(</?(?:{'|'.join(config.tags)})>)")

    async def score(self, episodes: Sequence[Episode]) -> list[Verdict]:
        return [Verdict(float(self._has_format(episode))) for episode in episodes]

    def _graded_text(self, episode: Episode) -> str:
        """Returns the text to check. It includes the reasoning only if the format mentions `think`."""
        if "think" in (self._pattern.pattern if self._pattern else self._tags):
            return episode.reply
        has_calls = bool(episode.turns and episode.turns[-1].action.get("tool_calls"))
        return after_reasoning(episode.reply) if has_calls else episode.answer

    def _has_format(self, episode: Episode) -> bool:
        text = self._graded_text(episode)
        if self._pattern:
            return self._pattern.search(text) is not None
        # The prompt may have opened the first tag, as reasoning models' templates do with <think>.
        first_tag = f"<{self._tags[0]}>"
        may_be_open = first_tag == "<think>" or episode.task.messages[-1]["content"].rstrip().endswith(
            first_tag
        )
        if may_be_open and first_tag not in text:
            text = first_tag + text
        # The pieces repeat in fours: text outside, an opening tag, text inside, a closing tag.
        pieces = self._tag_pattern.split(text)
        expected_tags = [mark for tag in self._tags for mark in (f"<{tag}>", f"</{tag}>")]
        if pieces[1::2] != expected_tags:
            return False
        inside, outside = pieces[2::4], pieces[0::4]
        if self._tags[-1] == "think":  # The answer then follows the last tag, and must not be empty either.
            inside.append(outside.pop())
        return all(piece.strip() for piece in inside) and not "".join(outside).strip()


class LengthConfig(Config):
    """The lengths, in tokens, at which the penalty begins (`free_tokens`) and is greatest (`max_tokens`)."""

    max_tokens: PositiveInt = 1024
    free_tokens: NonNegativeInt = 0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.free_tokens >= self.max_tokens:
            raise ValueError(f"`free_tokens` must be less than `max_tokens` ({self.max_tokens})")
        return self


class Length(Reward):
    """Penalizes long episodes. It gives 0 up to `free_tokens`, and falls linearly to -1 at `max_tokens`."""

    config_class = LengthConfig
    value_range = (-1.0, 0.0)

    def __init__(self, config: LengthConfig) -> None:
        self._free_tokens = config.free_tokens
        self._penalized_tokens = config.max_tokens - config.free_tokens

    async def score(self, episodes: Sequence[Episode]) -> list[Verdict]:
        return [self._score(episode) for episode in episodes]

    def _score(self, episode: Episode) -> Verdict:
        tokens = sum(len(turn.said) for turn in episode.turns)
        note = ""
        if not tokens and episode.reply:  # The reply came from a file, so it has no token ids.
            size = sum(len(turn.action["content"].encode(errors="replace")) for turn in episode.turns)
            tokens = math.ceil(size / _BYTES_PER_TOKEN)
            note = ESTIMATED
        unclipped = (self._free_tokens - tokens) / self._penalized_tokens
        return Verdict(max(-1.0, min(0.0, unclipped)), note=note)
