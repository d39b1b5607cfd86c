"""Supervised training: the likelihood of demonstrated replies."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from sapwood.episode import Group
from sapwood.policies.base import Scores
from sapwood.seams import Objective, Plan, Target


class Supervised(Objective):
    on_policy = False

    def __init__(self, epochs: int) -> None:
        self.epochs = epochs

    def plan(self, groups: Sequence[Group]) -> Plan:
        episodes = [episode for group in groups for episode in group.episodes]
        decisions = sum(episode.length for episode in episodes)
        return Plan(
            [Target(episode, 1.0, 1 / decisions) for episode in episodes], dict.fromkeys(episodes, 1.0)
        )

    def loss(self, targets: Sequence[Target], scores: Scores) -> tuple[Tensor, Mapping[str, Tensor]]:
        return -scores.logprobs.sum() * targets[0].weight, {}
