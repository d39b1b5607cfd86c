"""The recipe's `[algorithm]` and `[critic]`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from sapwood.settings import Config

Share = Annotated[float, Field(ge=0, le=1)]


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
    "ppo": Preset("decisions"),
}
_ONLY_PPO = {"gamma": 0.99, "lam": 0.95, "gae_over": "tokens", "value_clip": 0.2}
_NOT_SUPERVISED = ("advantage", "clip_low", "clip_high", "kl", "entropy", "target_kl")
_ONLY_FOR = {**dict.fromkeys(_ONLY_PPO, "ppo"), "beta": "dpo", "min_reward": "sft"}


class AlgorithmConfig(Config):
    name: Literal["grpo", "dapo", "dr_grpo", "gspo", "cispo", "ppo", "sft", "dpo"] = "grpo"
    advantage: Literal["std", "centred", "leave_one_out", "raw", "max_abs", "rank"] | None = None
    clip_low: float | None = Field(default=None, gt=0, le=1)
    clip_high: PositiveFloat | None = None
    kl: NonNegativeFloat = 0.0
    entropy: NonNegativeFloat = 0.0
    epochs: PositiveInt = 1
    target_kl: PositiveFloat | None = None
    gamma: Share | None = None
    lam: Share | None = None
    gae_over: Literal["tokens", "turns"] | None = None
    value_clip: NonNegativeFloat | None = None
    credit: Literal["episode", "turns"] | None = None
    imitation: NonNegativeFloat = 0.0  # of a teacher's tokens
    beta: PositiveFloat | None = None
    min_reward: float | None = None

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_ppo(cls, values: Any) -> Any:
        if isinstance(values, Mapping) and values.get("name") == "ppo":
            return {**_ONLY_PPO, "entropy": 0.01, "epochs": 2, **values}
        return values

    @model_validator(mode="after")
    def _has_effect(self) -> Self:
        idle = [
            key for key, name in _ONLY_FOR.items() if getattr(self, key) is not None and self.name != name
        ]
        idle += [key for key in _NOT_SUPERVISED if getattr(self, key) and self.name not in PRESETS]
        idle += [key for key in ("credit", "imitation") if getattr(self, key) and not self.compares_attempts]
        if idle:
            raise ValueError(f'`{idle[0]}` has no effect with name = "{self.name}"')
        if self.name == "ppo" and self.advantage not in (None, "std", "centred", "raw"):
            raise ValueError('with name = "ppo", `advantage` is "std", "centred" or "raw"')
        if self.target_kl and self.epochs == 1:
            raise ValueError("`target_kl` ends the epochs of a step early, so it needs `epochs` above 1")
        return self

    @property
    def compares_attempts(self) -> bool:
        return self.name not in ("ppo", "sft", "dpo")

    @property
    def needs_reference(self) -> bool:
        return self.kl > 0 or self.name == "dpo"


class CriticConfig(Config):
    model: str | None = None  # a head on the policy's last hidden state
    lr: NonNegativeFloat | None = None  # optimizer.lr
    weight_decay: NonNegativeFloat = 0.0
