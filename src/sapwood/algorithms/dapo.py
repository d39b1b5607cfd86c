"""DAPO: GRPO with a higher upper clip, and a mean over all of a step's tokens instead of over episodes."""

from collections.abc import Sequence

from sapwood.algorithms.grpo import Grpo
from sapwood.episode import Episode


class Dapo(Grpo):
    default_clip = (0.2, 0.28)

    def episode_weights(self, episodes: Sequence[Episode]) -> list[float]:
        tokens = sum(episode.length for episode in episodes)
        return [1 / tokens for _ in episodes]
