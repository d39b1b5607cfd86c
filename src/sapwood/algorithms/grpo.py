"""GRPO: an episode's advantage is how its reward compares with the others in its group."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import NonNegativeFloat, field_validator

from sapwood.algorithms import custom
from sapwood.algorithms.advantages import ESTIMATORS, group_advantages, turn_advantages
from sapwood.algorithms.base import StageFacts
from sapwood.algorithms.policy_gradient import ActionTokens, PolicyGradient
from sapwood.episode import Episode, Group
from sapwood.protocols import Plan, Target
from sapwood.settings import Mark, nearest

if TYPE_CHECKING:
    from torch import Tensor

    from sapwood.config.recipe import Recipe


@dataclass(frozen=True)
class TurnTarget(Target):
    turn_advantages: Sequence[float]


class Grpo(PolicyGradient):
    compares_groups = True
    default_advantage: ClassVar[str] = "std"

    advantage: Annotated[Any, Mark.CODE] = None  # The name of an estimator, or the user's function.
    credit: Literal["episode", "turns"] | None = None
    imitation: NonNegativeFloat = 0.0  # The weight of imitating the queries that [teacher] rewrote.

    def episode_weights(self, episodes: Sequence[Episode]) -> list[float]:
        """Returns each episode's factor on the sum of its tokens' losses. Here all episodes count alike."""
        return [1 / (len(episodes) * episode.length) for episode in episodes]

    def plan(self, groups: Sequence[Group]) -> Plan:
        estimator = self.advantage or self.default_advantage
        advantages: dict[Episode, float] = {}
        by_turn: dict[Episode, list[float]] = {}
        for group in groups:
            rewards = [episode.reward for episode in group.episodes]
            advantages.update(zip(group.episodes, group_advantages(rewards, estimator), strict=True))
            if self.credit == "turns":
                turn_rewards = [[turn.reward for turn in episode.turns] for episode in group.episodes]
                per_turn = turn_advantages(rewards, turn_rewards, estimator)
            else:
                per_turn = [[advantages[episode]] * len(episode.turns) for episode in group.episodes]
            by_turn.update(zip(group.episodes, per_turn, strict=True))

        # The weights count every scored episode, even one that is then left out because it adds nothing.
        scored = [episode for episode in advantages if episode.reward is not None and episode.length]
        weights = dict(zip(scored, self.episode_weights(scored), strict=True))
        for group in groups:
            _credit_shared_turns(group, by_turn, weights)
        has_signal = any(any(by_turn[episode]) for episode in scored)
        is_regularised = has_signal and (self.needs_entropy or self.needs_reference)
        targets: list[Target] = [
            TurnTarget(
                episode, advantages[episode], weights[episode], by_turn[episode], step_has_signal=has_signal
            )
            for episode in scored
            if any(by_turn[episode]) or is_regularised or self.loss is not None or self.needs_teacher
        ]
        return Plan(targets, advantages)

    def token_advantages(self, target: Target) -> np.ndarray:
        if isinstance(target, TurnTarget):
            return target.episode.for_each_decision(target.turn_advantages)
        return super().token_advantages(target)

    def given_token_loss(self, tokens: ActionTokens) -> "Tensor":
        return -self.imitation * tokens.scores.logprobs * (tokens.advantages > 0)

    def for_stage(self, facts: StageFacts) -> Self:
        ready = super().for_stage(facts)
        if not custom.names_function(self.advantage):
            return ready
        return ready.model_copy(update={"advantage": custom.load_advantage(self.advantage)})

    def uses_rewards(self, recipe: "Recipe") -> bool:
        return True

    def check_recipe(self, recipe: "Recipe") -> None:
        super().check_recipe(recipe)
        if self.uses_rewards(recipe) and recipe.rollout.group_size < 2:
            raise ValueError(
                "rollout.group_size: must be at least 2: rollouts are compared with the others in their group"
            )
        if self.imitation and not recipe.has_branches:
            raise ValueError("algorithm.imitation needs a [teacher]")

    @field_validator("advantage")
    @classmethod
    def _check_advantage(cls, value: Any) -> Any:
        if value is None or value in list(ESTIMATORS) or custom.names_function(value):
            return value
        hint = nearest(str(value), ESTIMATORS)
        raise ValueError(f"unknown estimator `{value!s:.60}`; {hint} (or file.py:function)")


def _credit_shared_turns(
    group: Group, by_turn: Mapping[Episode, list[float]], weights: Mapping[Episode, float]
) -> None:
    """Adds a branch's advantage to the turns that it shares with its original.

    Those turns led to both episodes, but only the original holds their tokens, so that they train once.
    """
    for branch in group.episodes:
        if branch.branch_of is None:
            continue
        original = group.episodes[branch.branch_of]
        if branch in weights and original in weights:
            for turn in range(branch.shared_turns):
                by_turn[original][turn] += by_turn[branch][turn] * weights[branch] / weights[original]
