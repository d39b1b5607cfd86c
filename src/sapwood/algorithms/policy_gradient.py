"""Group policy optimisation: GRPO and its relatives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sapwood.algorithms import losses
from sapwood.algorithms.advantages import group_advantages, turn_advantages
from sapwood.algorithms.base import PRESETS, AlgorithmConfig
from sapwood.episode import Episode, Group
from sapwood.models.base import Scores
from sapwood.protocols import Objective, Plan, Target


@dataclass(frozen=True)
class _ByTurn(Target):
    turns: Sequence[float]  # the advantage of each


def _credit_shared_turns(
    group: Group, turns: Mapping[Episode, list[float]], weights: Mapping[Episode, float]
) -> None:
    """They led to the branch as much as to its original, which alone holds their decisions."""
    for branch in group.episodes:
        if branch.branch_of is not None and {branch, original := group.episodes[branch.branch_of]} <= {
            *turns
        }:
            for at in range(sum(not len(turn.decisions) for turn in branch.turns)):
                turns[original][at] += turns[branch][at] * weights[branch] / weights[original]


class PolicyGradient(Objective):
    def __init__(self, config: AlgorithmConfig, longest_episode: int) -> None:
        self.config, self.preset, self.longest_episode = config, PRESETS[config.name], longest_episode
        self.epochs, self.target_kl = config.epochs, config.target_kl
        self.needs_entropy = config.entropy > 0
        self.needs_reference = config.kl > 0

    def plan(self, groups: Sequence[Group]) -> Plan:
        advantages: dict[Episode, float] = {}
        by_turn: dict[Episode, list[float]] = {}
        estimator = self.config.advantage or self.preset.advantage
        for group in groups:
            rewards = [episode.reward for episode in group.episodes]
            advantages.update(zip(group.episodes, group_advantages(rewards, estimator), strict=True))
            if self.config.credit == "turns":
                paid = [[turn.reward for turn in episode.turns] for episode in group.episodes]
                by_turn.update(zip(group.episodes, turn_advantages(rewards, paid, estimator), strict=True))
        # The denominator counts every scored episode, also those that are then left out for adding nothing.
        scored = [episode for episode in advantages if episode.reward is not None and episode.length]
        decisions = sum(episode.length for episode in scored)
        shared = {"decisions": decisions, "longest": len(scored) * self.longest_episode}
        weights = {one: 1 / shared.get(self.preset.mean_over, len(scored) * one.length) for one in scored}
        turns = {one: by_turn.get(one) or [advantages[one]] * len(one.turns) for one in scored}
        for group in groups:
            _credit_shared_turns(group, turns, weights)
        targets: list[Target] = [
            _ByTurn(one, advantages[one], weights[one], turns[one])
            for one in scored
            if any(turns[one]) or self.needs_entropy or self.needs_reference
        ]
        return Plan(targets, advantages)

    def _advantages(self, target: Target) -> np.ndarray:
        """Of each of its decisions."""
        if isinstance(target, _ByTurn):
            return target.episode.for_each_decision(target.turns)
        return np.full(target.episode.length, target.advantage)

    def loss(self, targets: Sequence[Target], scores: Scores) -> tuple[Tensor, Mapping[str, Tensor]]:
        episodes = [target.episode for target in targets]
        lengths = [episode.length for episode in episodes]
        columns = [
            np.concatenate([self._advantages(target) for target in targets]),
            np.repeat([target.weight for target in targets], lengths),
            np.concatenate([turn.logprobs for episode in episodes for turn in episode.turns]),
            np.concatenate(
                [one.for_each_decision([not turn.given for turn in one.turns]) for one in episodes]
            ),
            np.repeat([one.length / max(one.sampled, 1) for one in episodes], lengths),
        ]
        advantage, weight, old, own, stretch = scores.logprobs.new_tensor(np.stack(columns))
        old, counted = old if scores.old is None else scores.old, scores.weighted(own)

        # No sampler gave a teacher's tokens, so they have no ratio.
        log_ratio = (scores.logprobs - old) * own
        sums = {"capped_share": ((log_ratio.detach().exp() > losses.RATIO_CAP) * counted).sum()}
        if self.epochs > 1:
            sums["step_kl"] = (losses.kl_estimate(old, scores.logprobs.detach()) * counted).sum()
        if by_episode := self.config.name == "gspo":
            sizes = torch.tensor(lengths, device=old.device)
            log_ratio = losses.sequence_mean(scores.weighted(log_ratio), sizes) * stretch
        surrogate = losses.weighted_loss if self.config.name == "cispo" else losses.clipped_loss
        low, high = (
            self.config.clip_low or self.preset.clip_low,
            self.config.clip_high or self.preset.clip_high,
        )
        loss, clipped = surrogate(log_ratio, advantage, low, high)
        loss = loss if by_episode else scores.weighted(loss)
        sums["clip_share"] = (clipped * (own if by_episode else counted)).sum()
        if scores.reference is not None:
            kl = scores.weighted(losses.kl_estimate(scores.logprobs, scores.reference))
            loss, sums["kl"] = loss + self.config.kl * kl, (kl.detach() * own).sum()
        if scores.entropy is not None:
            loss = loss - self.config.entropy * scores.weighted(scores.entropy)
        imitation = -self.config.imitation * scores.logprobs * (advantage > 0)
        return (torch.where(own > 0, loss, imitation) * weight).sum(), sums
