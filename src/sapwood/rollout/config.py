"""The recipe's `[rollout]`."""

from collections.abc import Mapping
from typing import Annotated, ClassVar

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from sapwood.settings import FREE_ON_RESUME, Config

MOST_KEPT_TOKENS = 512  # The kept set of every sampled token is recorded, so its size needs a bound.


class RolloutConfig(Config):
    refused: ClassVar[Mapping[str, str]] = {"min_p": "use `top_p` or `top_k`"}

    prompts: PositiveInt = 4  # Tasks in each step.
    group_size: PositiveInt = 8  # Rollouts of each task.
    temperature: PositiveFloat = 1.0
    top_p: float = Field(default=1.0, gt=0, le=1)
    top_k: int = Field(default=0, ge=-1, le=MOST_KEPT_TOKENS)  # 0 is off, as in TRL. So is -1, as in vLLM.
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

    @property
    def most_kept(self) -> int:
        """The most tokens that `top_p` and `top_k` leave in play, or 0 if they are both off."""
        if self.top_k > 0:
            return self.top_k
        return MOST_KEPT_TOKENS if self.top_p < 1 else 0
