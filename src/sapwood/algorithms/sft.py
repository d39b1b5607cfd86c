"""Supervised fine-tuning: maximises the likelihood of demonstrations, or of the rollouts that scored well."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from sapwood.algorithms.base import Algorithm, stayed_zero
from sapwood.episode import EpisodeOrigin, Group, Task
from sapwood.protocols import Metrics, Plan, Target
from sapwood.utils.ties import reaches

if TYPE_CHECKING:
    from torch import Tensor

    from sapwood.config.recipe import Recipe
    from sapwood.models.base import Scores


class Sft(Algorithm):
    is_supervised = True
    hub_tag = "sft"

    min_reward: float | None = None  # If set, episodes are played, and those that reach it are trained on.

    def plan(self, groups: Sequence[Group]) -> Plan:
        episodes = [episode for group in groups for episode in group.episodes]
        metrics = {}
        if self.min_reward is not None:
            kept = [episode for episode in episodes if reaches(episode.reward, self.min_reward)]
            metrics = {"kept": len(kept) / len(episodes), "signal": None}
            episodes = kept
        tokens = sum(episode.length for episode in episodes)
        targets = [Target(episode, 1.0, 1 / tokens) for episode in episodes]
        return Plan(targets, dict.fromkeys(episodes, 1.0), metrics)

    def compute_loss(
        self, targets: Sequence[Target], scores: "Scores"
    ) -> tuple["Tensor", Mapping[str, "Tensor"]]:
        return -scores.weighted(scores.logprobs).sum() * targets[0].weight, {}

    @property
    def always_samples(self) -> bool:
        return self.min_reward is not None

    @property
    def reward_threshold(self) -> float | None:
        return self.min_reward

    @property
    def learns_from_branches(self) -> bool:
        return self.always_samples

    def episode_origin(self, tasks: Sequence[Task]) -> EpisodeOrigin:
        return EpisodeOrigin.SCRIPTS if self.always_samples else EpisodeOrigin.DEMONSTRATIONS

    def check_recipe(self, recipe: "Recipe") -> None:
        if recipe.rollout.refill:
            raise ValueError('rollout.refill has no effect with algorithm.name = "sft"')

    def warnings(self, recent: Sequence[Metrics]) -> Iterator[tuple[str, str]]:
        if stayed_zero(recent, "kept"):
            yield (
                "none_kept",
                f"For {len(recent)} steps no episode has reached algorithm.min_reward, so nothing is "
                "learned. Lower it, or give the rows a `demonstration`.",
            )
