"""PPO: the clipped policy gradient, with a critic's advantage for each decision in place of a group's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from sapwood.algorithms import losses
from sapwood.algorithms.base import AlgorithmConfig
from sapwood.algorithms.gae import gae
from sapwood.algorithms.policy_gradient import PolicyGradient
from sapwood.episode import Group
from sapwood.models.base import Scores
from sapwood.protocols import Metrics, Plan, Target


@dataclass(frozen=True)
class _Credited(Target):
    """Each array has an entry for each decision."""

    advantages: np.ndarray
    returns: np.ndarray
    values: np.ndarray
    begins: np.ndarray  # an action: the critic is trained only there
    value_weight: float = 0.0


class Ppo(PolicyGradient):
    needs_values = True

    def __init__(self, config: AlgorithmConfig, scored_at_end: bool) -> None:
        """With `scored_at_end`, an episode that a cap cut has had its verdict, and gets no more."""
        super().__init__(config, longest_episode=0)
        self.scored_at_end = scored_at_end

    def plan(self, groups: Sequence[Group]) -> Plan:
        episodes = [
            one for group in groups for one in group.episodes if one.reward is not None and one.length
        ]
        decisions = sum(episode.length for episode in episodes)
        signal = float(len({episode.reward for episode in episodes}) > 1)
        return Plan([Target(episode, 0.0, 1 / decisions) for episode in episodes], {}, {"signal": signal})

    def credit(self, targets: Sequence[Target], values: Sequence[np.ndarray]) -> tuple[list[Target], Metrics]:
        credited = [self._credit(target, own) for target, own in zip(targets, values, strict=True)]
        advantages = np.concatenate([one.advantages[one.begins] for one in credited])
        returns = np.concatenate([one.returns[one.begins] for one in credited])
        form = self.config.advantage or "std"
        centre = 0.0 if form == "raw" else advantages.mean()
        scale = advantages.std() + 1e-6 if form == "std" else 1.0
        results: list[Target] = []
        for one in credited:
            own = (one.advantages - centre) / scale
            results.append(
                replace(one, advantage=float(own.mean()), advantages=own, value_weight=1 / len(returns))
            )
        explained = float(1 - advantages.var() / returns.var()) if returns.var() > 1e-12 else None
        return results, {"value": float((returns - advantages).mean()), "explained_variance": explained}

    def _credit(self, target: Target, estimates: np.ndarray) -> _Credited:
        config, episode = self.config, target.episode
        assert episode.reward is not None and config.gamma is not None and config.lam is not None
        values, final = estimates[:-1].astype(np.float64), 0.0 if self.scored_at_end else float(estimates[-1])
        lengths = np.array([len(turn.logprobs) for turn in episode.turns])
        rewards = np.zeros(len(values))
        rewards[lengths.cumsum() - 1] = [turn.reward for turn in episode.turns]
        rewards[-1] += episode.reward - rewards.sum()
        spans = lengths if config.gae_over == "turns" else np.ones(len(values), int)
        starts = spans.cumsum() - spans
        advantages = gae(np.add.reduceat(rewards, starts), values[starts], final, config.gamma, config.lam)
        begins = np.zeros(len(values), bool)
        begins[starts] = True
        returns = np.repeat(advantages + values[starts], spans)
        return _Credited(episode, 0.0, target.weight, np.repeat(advantages, spans), returns, values, begins)

    def _advantages(self, target: Target) -> np.ndarray:
        assert isinstance(target, _Credited)
        return target.advantages

    def loss(self, targets: Sequence[Target], scores: Scores) -> tuple[Tensor, Mapping[str, Tensor]]:
        assert scores.values is not None
        loss, sums = super().loss(targets, scores)
        columns = [
            np.column_stack([one.values, one.returns, one.begins * one.value_weight])
            for one in targets
            if isinstance(one, _Credited)
        ]
        old, returns, weight = scores.values.new_tensor(np.concatenate(columns)).T
        error = (losses.value_loss(scores.values, old, returns, self.config.value_clip or 0) * weight).sum()
        return loss + error, {**sums, "mean:value_loss": error.detach()}
