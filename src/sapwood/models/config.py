"""The recipe's `[lora]`."""

from typing import Self

from pydantic import PositiveFloat, PositiveInt, model_validator

from sapwood.settings import Config


class LoraConfig(Config):
    rank: PositiveInt | None = None  # 8
    alpha: PositiveFloat | None = None  # twice the rank
    targets: list[str] | None = None  # every linear layer but the head
    adapter: str | None = None

    @model_validator(mode="after")
    def _has_effect(self) -> Self:
        if self.adapter and (self.rank or self.alpha or self.targets):
            raise ValueError("an existing `adapter` brings its own rank, alpha and targets; leave them out")
        return self
