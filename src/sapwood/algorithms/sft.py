"""Supervised training: the likelihood of demonstrated replies."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from sapwood.episode import Group
from sapwood.models.base import Scores
from sapwood.protocols import Objective, Plan, Target
from sapwood.utils.ties import reaches


class Supervised(Objective):
    def __init__(self, epochs: int, min_reward: float | None = None) -> None:
        """With `min_reward` the episodes were played, and only those that reach it are learned."""
        self.epochs, self.min_reward = epochs, min_reward

    def plan(self, groups: Sequence[Group]) -> Plan:
        episodes = [episode for group in groups for episode in group.episodes]
        metrics = {}
        if (least := self.min_reward) is not None:
            kept = [one for one in episodes if reaches(one.reward, least)]
            episodes, metrics = kept, {"kept": len(kept) / len(episodes), "signal": None}
        decisions = sum(episode.length for episode in episodes)
        targets = [Target(episode, 1.0, 1 / decisions) for episode in episodes]
        return Plan(targets, dict.fromkeys(episodes, 1.0), metrics)

    def loss(self, targets: Sequence[Target], scores: Scores) -> tuple[Tensor, Mapping[str, Tensor]]:
        return -scores.weighted(scores.logprobs).sum() * targets[0].weight, {}
