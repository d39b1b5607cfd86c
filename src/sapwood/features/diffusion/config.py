"""Defines the recipe's `[diffusion]` section, and the schedule by which a completion is unmasked."""

import math
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple, Self

import numpy as np
from pydantic import PositiveInt, model_validator

from sapwood.config.sections import FeatureSection
from sapwood.errors import BadInput
from sapwood.settings import WHOLE_RUN

if TYPE_CHECKING:
    from sapwood.config.recipe import Recipe

DEFAULT_LENGTH = 64  # A completion has this many tokens unless `rollout.max_tokens` is set.


class Schedule(NamedTuple):
    """How a completion is unmasked: in blocks from left to right, each with the same number of steps."""

    length: int  # The number of tokens in the completion.
    block: int  # The number of tokens in a block.
    steps: int  # The number of denoising steps for all blocks together.

    def draw(self, random: np.random.Generator) -> np.ndarray:
        """Returns a random step for each position, at which it is to be unmasked.

        The positions of a block are divided among its steps as evenly as possible.
        """
        block_count = self.length // self.block
        steps_per_block = self.steps // block_count
        steps = []
        for block_index in range(block_count):
            first_step = block_index * steps_per_block
            steps.append(first_step + random.permutation(self.block) % steps_per_block)
        return np.concatenate(steps)

    def block_of(self, step: int) -> slice:
        """Returns the positions of the block that this step works on."""
        block_count = self.length // self.block
        block_index = step * block_count // self.steps
        start = block_index * self.block
        return slice(start, start + self.block)


class DiffusionConfig(FeatureSection):
    """The `[diffusion]` section of a recipe."""

    steps: PositiveInt | None = None  # By default there is one step for every two tokens.
    block: PositiveInt | None = None  # By default the whole completion is one block.
    # A step fills random masked positions, or those of which the model is surest.
    order: Literal["random", "confidence"] = "random"
    # "exact" scores each token in the state in which it was filled, and "one_pass" estimates all at once.
    likelihood: Literal["exact", "one_pass"] = "exact"
    scored_steps: PositiveInt | None = None  # By default the update scores every step.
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
        """Returns the schedule for a completion of `length` tokens, or raises BadInput if there is none."""
        block = self.block or length
        reply = f"a reply of rollout.max_tokens = {length}"
        if length % block:
            raise BadInput(f"diffusion.block: blocks of {block} tokens do not add up to {reply}")
        blocks = length // block
        steps = self.steps or blocks * math.ceil(block / 2)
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
