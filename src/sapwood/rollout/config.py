"""The recipe's `[rollout]`."""

from collections.abc import Mapping
from typing import Annotated, ClassVar

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from sapwood.settings import Config

_TRUNCATION = "cutting off unlikely tokens makes the sampler differ from the policy that is trained"


class RolloutConfig(Config):
    refused: ClassVar[Mapping[str, str]] = dict.fromkeys(("top_p", "top_k", "min_p"), _TRUNCATION)

    prompts: PositiveInt = 4
    group_size: PositiveInt = 8
    temperature: PositiveFloat = 1.0
    max_tokens: PositiveInt | None = None  # of one reply; 256, or a quarter of a short context
    max_turns: PositiveInt | None = None  # 8 with tools or an environment, or else 1
    max_tool_tokens: PositiveInt = 1024
    context: PositiveInt | None = None  # the model's own
    stop: list[Annotated[str, Field(min_length=1)]] = Field(default=[])
    template_options: dict[str, bool | int | str] = Field(default={})
    refill: NonNegativeInt = 0
    max_staleness: NonNegativeInt = 0
    max_batch: PositiveInt = 128
    max_envs: PositiveInt = 1024
    timeout: PositiveFloat = 120.0
