"""PPO: the clipped policy gradient, with each token's advantage estimated by a critic instead of a group."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveInt, field_validator

from sapwood.algorithms import losses
from sapwood.algorithms.gae import gae
from sapwood.algorithms.policy_gradient import PolicyGradient
from sapwood.episode import Episode, Group
from sapwood.protocols import Metrics, Plan, Target
from sapwood.utils.ties import differ
from sapwood.utils.transfer import tensor_like

if TYPE_CHECKING:
    from torch import Tensor

    from sapwood.config.recipe import Recipe
    from sapwood.models.base import Scores


@dataclass(frozen=True)
class ValuedTarget(Target):
    """A target after the critic has seen it. Each array has an entry for each action token."""

    advantages: np.ndarray
    returns: np.ndarray
    values: np.ndarray
    begins_action: np.ndarray  # The critic is trained only at the tokens where this is true.
    value_weight: float = 0.0


class Ppo(PolicyGradient):
    needs_critic = True

    advantage: Any = None  # How a step's advantages are normalised: "std" (the default), "centred" or "raw".
    entropy: NonNegativeFloat = 0.01
    epochs: PositiveInt = 2
    gamma: float = Field(0.99, ge=0, le=1)
    lam: float = Field(0.95, ge=0, le=1)
    gae_over: Literal["tokens", "turns"] = "tokens"
    value_clip: NonNegativeFloat = 0.2

    def plan(self, groups: Sequence[Group]) -> Plan:
        episodes = [episode for group in groups for episode in group.episodes]
        scored = [episode for episode in episodes if episode.reward is not None and episode.length]
        tokens = sum(episode.length for episode in scored)
        has_signal = differ(episode.reward for episode in scored) or differ(map(self._discounted, scored))
        targets = [Target(episode, 0.0, 1 / tokens, step_has_signal=has_signal) for episode in scored]
        return Plan(targets, {}, {"signal": float(has_signal)})

    def _discounted(self, episode: Episode) -> float:
        """Returns the reward discounted by turn, which tells apart equal rewards that took more turns."""
        assert episode.reward is not None
        paid = [turn.reward for turn in episode.turns]
        paid[-1] += episode.reward - sum(paid)
        return sum(self.gamma**turn * reward for turn, reward in enumerate(paid))

    def use_values(
        self, targets: Sequence[Target], values: Sequence[np.ndarray]
    ) -> tuple[list[Target], Metrics]:
        valued = [self._estimate(*pair) for pair in zip(targets, values, strict=True)]
        advantages = np.concatenate([target.advantages[target.begins_action] for target in valued])
        returns = np.concatenate([target.returns[target.begins_action] for target in valued])
        centre = 0.0 if self.advantage == "raw" else advantages.mean()
        scale = advantages.std() + 1e-6 if self.advantage in (None, "std") else 1.0
        results: list[Target] = []
        for target in valued:
            scaled = (target.advantages - centre) / scale
            if not target.step_has_signal:  # They would be the critic's errors alone, so only it trains.
                scaled = np.zeros_like(scaled)
            mean = float(scaled.mean())
            results.append(replace(target, advantage=mean, advantages=scaled, value_weight=1 / len(returns)))
        explained = float(1 - advantages.var() / returns.var()) if returns.var() > 1e-12 else None
        return results, {"value": float((returns - advantages).mean()), "explained_variance": explained}

    def _estimate(self, target: Target, critic_values: np.ndarray) -> ValuedTarget:
        """Runs GAE on one episode. `critic_values` has one more entry than the episode has tokens."""
        episode = target.episode
        assert episode.reward is not None
        values = critic_values[:-1].astype(np.float64)
        # If [rewards] scored a truncated episode, that score is final, and there is nothing to bootstrap.
        is_final = self._stage.has_rewards and episode.task.source not in self._stage.unrewarded_sources
        final_value = 0.0 if is_final else float(critic_values[-1])

        turn_lengths = np.array([len(turn.logprobs) for turn in episode.turns])
        rewards = np.zeros(len(values))
        rewards[turn_lengths.cumsum() - 1] = [turn.reward for turn in episode.turns]
        rewards[-1] += episode.reward - rewards.sum()

        action_lengths = turn_lengths if self.gae_over == "turns" else np.ones(len(values), int)
        starts = action_lengths.cumsum() - action_lengths
        advantages = gae(np.add.reduceat(rewards, starts), values[starts], final_value, self.gamma, self.lam)
        begins_action = np.zeros(len(values), bool)
        begins_action[starts] = True
        returns = np.repeat(advantages + values[starts], action_lengths)
        by_token = np.repeat(advantages, action_lengths)
        estimates = (by_token, returns, values, begins_action)
        return ValuedTarget(episode, 0.0, target.weight, *estimates, step_has_signal=target.step_has_signal)

    def token_advantages(self, target: Target) -> np.ndarray:
        assert isinstance(target, ValuedTarget)
        return target.advantages

    def compute_loss(
        self, targets: Sequence[Target], scores: "Scores"
    ) -> tuple["Tensor", Mapping[str, "Tensor"]]:
        assert scores.values is not None
        policy_loss, sums = super().compute_loss(targets, scores)
        columns = [
            np.column_stack([target.values, target.returns, target.begins_action * target.value_weight])
            for target in targets
            if isinstance(target, ValuedTarget)
        ]
        old_values, returns, weights = tensor_like(scores.values, np.concatenate(columns)).T
        value_loss = (losses.value_loss(scores.values, old_values, returns, self.value_clip) * weights).sum()
        return policy_loss + value_loss, {**sums, "mean:value_loss": value_loss.detach()}

    @property
    def learns_from_branches(self) -> bool:
        return False

    def check_recipe(self, recipe: "Recipe") -> None:
        super().check_recipe(recipe)
        if recipe.rollout.prompts * recipe.rollout.group_size < 2:
            raise ValueError("rollout.prompts: PPO needs at least 2 episodes in a step")

    @field_validator("advantage")
    @classmethod
    def _check_advantage(cls, value: Any) -> Any:
        if value not in (None, "std", "centred", "raw"):
            raise ValueError('with name = "ppo", `advantage` is "std", "centred" or "raw"')
        return value
