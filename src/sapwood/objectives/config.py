"""The recipe's `[algorithm]`."""

from typing import Literal, NamedTuple

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from sapwood.config import Config


class Preset(NamedTuple):
    mean_over: Literal["episode", "decisions", "longest"]
    advantage: Literal["std", "centred"] = "std"
    clip_low: float = 0.2
    clip_high: float = 0.2


PRESETS = {
    "grpo": Preset("episode"),
    "dapo": Preset("decisions", clip_high=0.28),
    "dr_grpo": Preset("longest", advantage="centred"),
    "gspo": Preset("episode"),
    "cispo": Preset("decisions", clip_low=1.0, clip_high=2.0),
}


class AlgorithmConfig(Config):
    name: Literal["grpo", "dapo", "dr_grpo", "gspo", "cispo"] = "grpo"
    advantage: Literal["std", "centred", "leave_one_out", "raw", "max_abs", "rank"] | None = None
    clip_low: float | None = Field(default=None, gt=0, le=1)
    clip_high: PositiveFloat | None = None
    kl: NonNegativeFloat = 0.0
    entropy: NonNegativeFloat = 0.0
    epochs: PositiveInt = 1
