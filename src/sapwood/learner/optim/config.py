"""The recipe's `[optimizer]` section, which chooses the optimizer and its learning rate schedule."""

import math
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, model_validator

from sapwood.settings import Config

if TYPE_CHECKING:
    import torch

Beta = Annotated[float, Field(ge=0, lt=1)]


class OptimizerConfig(Config):
    """The optimizer's settings.

    With Muon, `adamw_lr` is the learning rate of the weights that AdamW takes.
    """

    name: Literal["adamw", "muon"] = "adamw"
    lr: NonNegativeFloat | None = None  # The recipe chooses a default, by whether LoRA is on.
    update_kl: PositiveFloat | None = None  # If set, the rate adjusts so that each update moves this far.
    adamw_lr: NonNegativeFloat | None = None
    weight_decay: NonNegativeFloat = 0.0
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    max_grad_norm: NonNegativeFloat = 1.0
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: NonNegativeInt = 0

    @model_validator(mode="after")
    def _has_effect(self) -> Self:
        if self.adamw_lr is not None and self.name != "muon":
            raise ValueError('`adamw_lr` is for name = "muon"; set `lr` instead')
        if self.update_kl and self.lr == 0:
            raise ValueError("`update_kl` scales `lr`, so that must be above 0")
        return self

    def lr_factor(self, step: int, steps: int) -> float:
        """Returns the schedule's factor on the learning rate at `step`, which counts from 1.

        The factor is never 0, so neither the first step nor the last is wasted.
        """
        if step <= self.warmup_steps:
            return step / self.warmup_steps
        progress = (step - self.warmup_steps - 1) / (steps - self.warmup_steps)
        cosine = (1 + math.cos(math.pi * progress)) / 2
        return {"constant": 1.0, "linear": 1 - progress, "cosine": cosine}[self.schedule]

    def build(self, model: "torch.nn.Module") -> "torch.optim.Optimizer":
        """Creates the optimizer for the model's trainable parameters."""
        import torch

        from sapwood.learner.optim.muon import Muon

        assert self.lr is not None
        if self.name == "muon":
            return Muon(
                model, self.lr, adamw_lr=self.adamw_lr, weight_decay=self.weight_decay, betas=self.betas
            )
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return torch.optim.AdamW(trainable, self.lr, self.betas, weight_decay=self.weight_decay, fused=True)
