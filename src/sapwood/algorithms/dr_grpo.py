"""Dr. GRPO: GRPO without its divisions by the group's standard deviation and by the episode's length."""

from collections.abc import Sequence

from sapwood.algorithms.grpo import Grpo
from sapwood.episode import Episode


class DrGrpo(Grpo):
    default_advantage = "centred"

    def episode_weights(self, episodes: Sequence[Episode]) -> list[float]:
        return [1 / (len(episodes) * self._stage.longest_episode) for _ in episodes]
