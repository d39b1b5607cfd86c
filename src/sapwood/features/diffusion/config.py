"""The recipe's `[diffusion]`, and the schedule by which a reply is filled in."""

from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple, Self

import numpy as np
from pydantic import PositiveInt, model_validator

from sapwood.config.sections import FeatureSection
from sapwood.errors import BadInput
from sapwood.settings import WHOLE_RUN

if TYPE_CHECKING:
    from sapwood.config.recipe import Recipe

USUAL_LENGTH = 64


class Schedule(NamedTuple):
    length: int
    block: int
    steps: int

    def draw(self, random: np.random.Generator) -> np.ndarray:
        """The step of each position. A block's steps share its positions as evenly as they can."""
        blocks = self.length // self.block
        each = self.steps // blocks
        return np.concatenate([n * each + random.permutation(self.block) % each for n in range(blocks)])

    def block_of(self, step: int) -> slice:
        start = step * (self.length // self.block) // self.steps * self.block
        return slice(start, start + self.block)


class DiffusionConfig(FeatureSection):
    steps: PositiveInt | None = None  # one for every two tokens
    block: PositiveInt | None = None  # the whole reply
    order: Literal["random", "confidence"] = "random"
    likelihood: Literal["exact", "one_pass"] = "exact"
    scored_steps: PositiveInt | None = None  # all
    trust_remote_code: Annotated[bool, WHOLE_RUN] = False

    @model_validator(mode="after")
    def _has_effect(self) -> Self:
        if self.scored_steps and self.likelihood != "exact":
            raise ValueError('`scored_steps` has no effect with likelihood = "one_pass"; set it to none')
        return self

    def check_recipe(self, recipe: "Recipe") -> None:
        if recipe.policy != "diffusion":
            raise ValueError('[diffusion] needs policy = "diffusion"')

    def schedule(self, length: int) -> Schedule:
        block, reply = self.block or length, f"a reply of rollout.max_tokens = {length}"
        if length % block:
            raise BadInput(f"diffusion.block: blocks of {block} tokens do not add up to {reply}")
        blocks = length // block
        steps = self.steps or blocks * -(-block // 2)
        if steps > length:
            raise BadInput(
                f"diffusion.steps: each of the {steps} must fill a token, and there is only {reply}"
            )
        if steps % blocks:
            raise BadInput(
                f"diffusion.steps: {steps} steps cannot fill {reply}, whose {blocks} blocks each need "
                f"the same number of them. Use a multiple of {blocks}"
            )
        if (self.scored_steps or 0) > steps:
            raise BadInput(f"diffusion.scored_steps: there are only {steps} steps")
        return Schedule(length, block, steps)
