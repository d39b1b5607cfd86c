"""Group policy optimisation: GRPO and its relatives."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from sapwood.algorithms import losses
from sapwood.algorithms.advantages import group_advantages
from sapwood.episode import Episode, Group
from sapwood.objectives.config import PRESETS, AlgorithmConfig
from sapwood.policies.base import Scores
from sapwood.seams import Objective, Plan, Target


class PolicyGradient(Objective):
    def __init__(self, config: AlgorithmConfig, longest_episode: int) -> None:
        self.config, self.preset, self.longest_episode = config, PRESETS[config.name], longest_episode
        self.epochs, self.target_kl = config.epochs, config.target_kl
        self.needs_entropy = config.entropy > 0
        self.needs_reference = config.kl > 0

    def plan(self, groups: Sequence[Group]) -> Plan:
        advantages: dict[Episode, float] = {}
        for group in groups:
            rewards = [episode.reward for episode in group.episodes]
            estimates = group_advantages(rewards, self.config.advantage or self.preset.advantage)
            advantages.update(zip(group.episodes, estimates, strict=True))
        # The denominator counts every scored episode, also those that are then left out for adding nothing.
        scored = [episode for episode in advantages if episode.reward is not None and episode.length]
        decisions = sum(episode.length for episode in scored)
        targets = []
        for episode in scored:
            if advantages[episode] or self.needs_entropy or self.needs_reference:
                denominator = {
                    "episode": len(scored) * episode.length,
                    "decisions": decisions,
                    "longest": len(scored) * self.longest_episode,
                }[self.preset.mean_over]
                targets.append(Target(episode, advantages[episode], 1 / denominator))
        return Plan(targets, advantages)

    def _advantages(self, target: Target) -> np.ndarray:
        """Of each of its decisions."""
        return np.full(target.episode.length, target.advantage)

    def loss(self, targets: Sequence[Target], scores: Scores) -> tuple[Tensor, Mapping[str, Tensor]]:
        lengths = [target.episode.length for target in targets]
        sampled = np.concatenate([turn.logprobs for target in targets for turn in target.episode.turns])
        advantages = np.concatenate([self._advantages(target) for target in targets])
        weights = np.repeat([target.weight for target in targets], lengths)
        advantage, weight, old = scores.logprobs.new_tensor(np.column_stack([advantages, weights, sampled])).T

        log_ratio = scores.logprobs - old
        sums = {"capped_share": (log_ratio.detach().exp() > losses.RATIO_CAP).sum()}
        if self.epochs > 1:
            sums["step_kl"] = losses.kl_estimate(old, scores.logprobs.detach()).sum()
        if self.config.name == "gspo":
            log_ratio = losses.sequence_mean(log_ratio, torch.tensor(lengths, device=old.device))
        surrogate = losses.weighted_loss if self.config.name == "cispo" else losses.clipped_loss
        low, high = (
            self.config.clip_low or self.preset.clip_low,
            self.config.clip_high or self.preset.clip_high,
        )
        loss, clipped = surrogate(log_ratio, advantage, low, high)
        sums["clip_share"] = clipped.sum()
        if scores.reference is not None:
            kl = losses.kl_estimate(scores.logprobs, scores.reference)
            loss, sums["kl"] = loss + self.config.kl * kl, kl.detach().sum()
        if scores.entropy is not None:
            loss = loss - self.config.entropy * scores.entropy
        return (loss * weight).sum(), sums
