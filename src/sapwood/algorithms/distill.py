"""On-policy distillation: the student samples, and moves towards what a teacher would say in its place."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Self

import numpy as np
from pydantic import Field, NonNegativeFloat, model_validator

from sapwood.algorithms.dapo import Dapo
from sapwood.episode import Group
from sapwood.protocols import Metrics, Plan, Target
from sapwood.settings import HASHED, Mark
from sapwood.utils.transfer import tensor_like

if TYPE_CHECKING:
    from torch import Tensor

    from sapwood.config.recipe import Recipe
    from sapwood.models.base import Scores


class Distill(Dapo):
    """Each token's loss is KL(student || teacher) over the whole vocabulary, plus DAPO's on any rewards."""

    needs_teacher = True
    compares_groups = False
    hub_tag = "distillation"

    teacher: Annotated[str | None, HASHED, Mark.MODEL] = None  # None is the model with which the run began.
    # Only the teacher sees these two. They are templates, which the row's columns fill.
    hint: str | None = Field(default=None, min_length=1)  # It follows the user's message.
    teacher_system: str | None = Field(default=None, min_length=1)  # It comes before any system message.
    reward_weight: NonNegativeFloat = 1.0

    def plan(self, groups: Sequence[Group]) -> Plan:
        plan = super().plan(groups)
        targets = [replace(target, step_has_signal=True) for target in plan.targets]
        advantages = {episode: self.reward_weight * value for episode, value in plan.advantages.items()}
        has_rewards = any(episode.parts for episode in plan.advantages)
        metrics = {} if has_rewards else dict.fromkeys(("reward", "reward_std", "signal"))
        return Plan(targets, advantages, metrics)

    def token_advantages(self, target: Target) -> np.ndarray:
        return self.reward_weight * super().token_advantages(target)

    def compute_loss(
        self, targets: Sequence[Target], scores: "Scores"
    ) -> tuple["Tensor", Mapping[str, "Tensor"]]:
        assert scores.teacher_kl is not None
        reward_loss, sums = super().compute_loss(targets, scores)
        weights = np.repeat([target.weight for target in targets], [one.episode.length for one in targets])
        teacher_loss = (scores.teacher_kl * tensor_like(scores.teacher_kl, weights)).sum()
        return reward_loss + teacher_loss, {**sums, "teacher_kl": scores.teacher_kl.detach().sum()}

    @property
    def learns_from_branches(self) -> bool:
        return False

    def uses_rewards(self, recipe: "Recipe") -> bool:
        return self.reward_weight > 0 and (bool(recipe.rewards) or recipe.can_pay_itself)

    def check_recipe(self, recipe: "Recipe") -> None:
        if self.uses_rewards(recipe) and recipe.rollout.group_size < 2:
            raise ValueError(
                "rollout.group_size: rewards need at least 2. To learn from the teacher alone, set "
                "algorithm.reward_weight = 0"
            )
        super().check_recipe(recipe)
        if recipe.policy != "causal":
            raise ValueError('algorithm.name = "distill" needs policy = "causal"')
        if recipe.rollout.refill:
            raise ValueError('rollout.refill has no use with "distill", which learns from every group')

    def warnings(self, recent: Sequence[Metrics]) -> Iterator[tuple[str, str]]:
        yield from ()  # Equal rewards are no problem here.

    @model_validator(mode="after")
    def _has_teacher(self) -> Self:
        if not (self.teacher or self.hint or self.teacher_system):
            raise ValueError(
                "name a `teacher`, or make the starting model one with a `hint` or a `teacher_system`"
            )
        return self
