"""The recipe's `[lora]` and `[critic]` sections."""

from typing import Annotated, Literal, Self

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from sapwood.settings import HASHED, Config, Mark


class LoraConfig(Config):
    """The settings of a LoRA adapter, which is either new or loaded from `adapter`."""

    rank: PositiveInt | None = None  # The default is 8.
    alpha: PositiveFloat | None = None  # The default is twice the rank.
    targets: list[str] | None = None  # The default is every linear layer but the head.
    adapter: Annotated[str | None, HASHED, Mark.MODEL] = None  # An existing adapter to train further.
    quantize: Literal["nf4"] | None = None  # Keeps the frozen linear layers in 4 bits.

    @model_validator(mode="after")
    def _has_effect(self) -> Self:
        if self.adapter and (self.rank or self.alpha or self.targets):
            raise ValueError("an existing `adapter` brings its own rank, alpha and targets; leave them out")
        return self


class CriticConfig(Config):
    model: Annotated[str | None, Mark.MODEL] = None  # None is a head on the policy's last hidden state.
    lr: NonNegativeFloat | None = None  # None uses optimizer.lr.
    weight_decay: NonNegativeFloat = 0.0
