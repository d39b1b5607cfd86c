"""The recipe's `[memory]`, and which weights its schedule trains in an epoch."""

from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Any, Self

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from sapwood.config.sections import FeatureSection
from sapwood.settings import WHOLE_RUN, nearest

if TYPE_CHECKING:
    from sapwood.config.recipe import Recipe

BLANK = np.zeros(0, np.float32)  # An empty array stands for a memory that nothing was written to.
SHAPE_KEYS = ("slots", "width", "reads")
# The parts that each phase holds still. The first of them is the one that a phase's own rate trains.
_HELD = {"update": ("read", "model"), "fetch": ("write", "model"), "joint": ("model",), "all": ()}


class MemoryConfig(FeatureSection):
    slots: Annotated[PositiveInt | None, WHOLE_RUN] = None
    width: Annotated[int | None, WHOLE_RUN] = Field(default=None, gt=0, multiple_of=4)
    reads: Annotated[PositiveInt | None, WHOLE_RUN] = None
    lr: NonNegativeFloat = 1e-3
    weight_decay: NonNegativeFloat = 0.0
    unfreeze: dict[str, NonNegativeInt | tuple[NonNegativeInt, PositiveFloat]] = Field(default={})
    reset_from: NonNegativeInt = 0
    reset_probability: float = Field(default=1.0, ge=0, le=1)

    @model_validator(mode="after")
    def _has_effect(self) -> Self:
        for phase in self.unfreeze:
            if phase not in _HELD:
                raise ValueError(f"unfreeze: unknown phase `{phase}`; {nearest(phase, _HELD)}")
        for (earlier, start), (later, epoch) in pairwise(self.starts.items()):
            if epoch <= start:
                raise ValueError(
                    f"unfreeze.{later}: it starts at epoch {epoch}, and must come after `{earlier}`, "
                    f"at {start}. The order is {', '.join(_HELD)}"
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
        return self.reset_probability < 1

    @property
    def starts(self) -> dict[str, int]:
        entries = {phase: self.unfreeze[phase] for phase in _HELD if phase in self.unfreeze}
        return {phase: one[0] if isinstance(one, tuple) else one for phase, one in entries.items()}

    @property
    def shape(self) -> dict[str, Any]:
        """As far as it is set."""
        return {key: value for key in SHAPE_KEYS if (value := getattr(self, key))}

    def own_rates(self, epoch: int) -> dict[str, float]:
        """Of the parts that do not have their usual rate in this epoch. At 0 a part is frozen."""
        begun = [phase for phase, start in self.starts.items() if start <= epoch]
        if not begun:
            return {"model": 0.0} if self.unfreeze else {}
        held, entry = _HELD[begun[-1]], self.unfreeze[begun[-1]]
        return dict.fromkeys(held, 0.0) | ({held[0]: entry[1]} if isinstance(entry, tuple) else {})
