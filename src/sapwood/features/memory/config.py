"""Defines the recipe's `[memory]` section, and which weights its schedule trains in each epoch."""

from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from sapwood.config.sections import FeatureSection
from sapwood.settings import WHOLE_RUN, nearest

if TYPE_CHECKING:
    from sapwood.config.recipe import Recipe

BLANK = np.zeros(0, np.float32)  # An empty array stands for a memory that nothing was written to.
SHAPE_KEYS = ("kind", "slots", "width", "reads")
# These are the parts that each phase freezes. A phase with a learning rate trains the first at that rate.
_FROZEN = {"update": ("read", "model"), "fetch": ("write", "model"), "joint": ("model",), "all": ()}


class MemoryConfig(FeatureSection):
    """The `[memory]` section of a recipe."""

    kind: Annotated[Literal["gated", "associative"] | None, WHOLE_RUN] = None
    slots: Annotated[PositiveInt | None, WHOLE_RUN] = None
    width: Annotated[int | None, WHOLE_RUN] = Field(default=None, gt=0, multiple_of=4)
    reads: Annotated[PositiveInt | None, WHOLE_RUN] = None
    lr: NonNegativeFloat = 1e-3
    weight_decay: NonNegativeFloat = 0.0
    # Each phase has its first epoch, or that epoch and a learning rate.
    unfreeze: dict[str, NonNegativeInt | tuple[NonNegativeInt, PositiveFloat]] = Field(default={})
    reset_from: NonNegativeInt = 0
    reset_probability: float = Field(default=1.0, ge=0, le=1)

    @model_validator(mode="after")
    def _has_effect(self) -> Self:
        for phase in self.unfreeze:
            if phase not in _FROZEN:
                raise ValueError(f"unfreeze: unknown phase `{phase}`; {nearest(phase, _FROZEN)}")
        for (earlier, start), (later, epoch) in pairwise(self.starts.items()):
            if epoch <= start:
                raise ValueError(
                    f"unfreeze.{later}: it starts at epoch {epoch}, and must come after `{earlier}`, "
                    f"at {start}. The order is {', '.join(_FROZEN)}"
                )
        if isinstance(self.unfreeze.get("all"), tuple):
            raise ValueError(
                "unfreeze.all: it leaves nothing frozen for a rate to train; give only the epoch"
            )
        if self.reset_from and not self.inherits:
            raise ValueError("`reset_from` has no effect unless `reset_probability` is below 1")
        return self

    def check_recipe(self, recipe: "Recipe") -> None:
        if recipe.policy != "memory":
            raise ValueError('[memory] needs policy = "memory"')

    @property
    def inherits(self) -> bool:
        """Whether an episode may begin with the memory of an earlier one."""
        return self.reset_probability < 1

    @property
    def starts(self) -> dict[str, int]:
        """The first epoch of each phase in `unfreeze`, in the order in which the phases must come."""
        entries = {phase: self.unfreeze[phase] for phase in _FROZEN if phase in self.unfreeze}
        return {phase: entry[0] if isinstance(entry, tuple) else entry for phase, entry in entries.items()}

    @property
    def shape(self) -> dict[str, Any]:
        """Those of `kind`, `slots`, `width` and `reads` that the recipe sets."""
        return {key: value for key in SHAPE_KEYS if (value := getattr(self, key))}

    def learning_rate_overrides(self, epoch: int) -> dict[str, float]:
        """Returns the learning rate of each part that does not have its usual one in this epoch.

        The parts are `read`, `write` and `model`. A learning rate of 0 freezes a part.
        """
        begun = [phase for phase, start in self.starts.items() if start <= epoch]
        if not begun:
            return {"model": 0.0} if self.unfreeze else {}
        phase = begun[-1]
        frozen, entry = _FROZEN[phase], self.unfreeze[phase]
        learning_rates = dict.fromkeys(frozen, 0.0)
        if isinstance(entry, tuple):
            learning_rates[frozen[0]] = entry[1]
        return learning_rates
