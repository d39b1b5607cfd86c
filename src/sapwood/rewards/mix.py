"""Scores each task of a `[[mix]]` with its own entry's rewards."""

from collections.abc import Mapping, Sequence
from typing import Any

from sapwood.episode import Episode, Task
from sapwood.rewards.functions import TrainerState
from sapwood.rewards.scorer import Scorer, Verdicts


class MixScorer(Scorer):
    """It only scores. Each entry checks, hashes and closes its own scorer."""

    def __init__(self, scorers: Mapping[Any, Scorer]) -> None:
        self._scorers = scorers
        self.progress = TrainerState()
        self.rewards = {
            f"{source}/{name}": reward
            for source, scorer in scorers.items()
            for name, reward in scorer.rewards.items()
        }

    def set_progress(self, progress: TrainerState) -> None:
        super().set_progress(progress)
        for scorer in self._scorers.values():
            scorer.set_progress(progress)

    def worst_cost(self, task: Task, reply_tokens: int) -> dict[str, float]:
        return self._scorers[task.source].worst_cost(task, reply_tokens)

    def reward_range(self, episodes: Sequence[Episode]) -> tuple[float, float] | None:
        bounds: list[float] = []
        for source in {episode.task.source for episode in episodes}:
            own = self._scorers[source].reward_range([one for one in episodes if one.task.source == source])
            if own is None:
                return None
            bounds += own
        return min(bounds), max(bounds)

    async def verdicts(self, episodes: Sequence[Episode], known: Verdicts | None = None) -> Verdicts:
        return await self._scorers[episodes[0].task.source].verdicts(episodes, known)

    async def score(self, episodes: Sequence[Episode], known: Verdicts | None = None) -> list[Episode]:
        return await self._scorers[episodes[0].task.source].score(episodes, known)
