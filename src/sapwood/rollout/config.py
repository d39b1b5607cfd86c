"""The recipe's `[rollout]`."""

from collections.abc import Mapping
from typing import Annotated, ClassVar

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from sapwood.settings import FREE_ON_RESUME, Config

_TRUNCATION = "cutting off unlikely tokens makes the sampler differ from the policy that is trained"


class RolloutConfig(Config):
    refused: ClassVar[Mapping[str, str]] = dict.fromkeys(("top_p", "top_k", "min_p"), _TRUNCATION)

    prompts: PositiveInt = 4  # Tasks in each step.
    group_size: PositiveInt = 8  # Rollouts of each task.
    temperature: PositiveFloat = 1.0
    max_tokens: PositiveInt | None = None  # In one reply. None is 256, or a quarter of a short context.
    max_turns: PositiveInt | None = None  # None is 8 with tools or an environment, and otherwise 1.
    max_tool_tokens: PositiveInt = 1024
    context: PositiveInt | None = None  # None is the model's own.
    stop: list[Annotated[str, Field(min_length=1)]] = Field(default=[])
    template_options: dict[str, bool | int | str] = Field(default={})
    refill: NonNegativeInt = 0  # Rounds of new tasks to replace groups whose rewards are all equal.
    max_staleness: Annotated[NonNegativeInt, FREE_ON_RESUME] = 0  # How many steps sampling may run ahead.
    max_batch: Annotated[PositiveInt, FREE_ON_RESUME] = 128
    cache_tokens: Annotated[PositiveInt | None, FREE_ON_RESUME] = None  # None is what free memory allows.
    max_envs: Annotated[PositiveInt, FREE_ON_RESUME] = 1024
    timeout: Annotated[PositiveFloat, FREE_ON_RESUME] = 120.0  # Seconds for a tool or an environment's call.
