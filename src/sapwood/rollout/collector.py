"""Turns tasks into scored groups: sampled rollouts, played demonstrations, and any branches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from sapwood.data.demonstrations import scripted_replies
from sapwood.episode import Episode, Group, GuidedTask, Task
from sapwood.protocols import Metrics
from sapwood.rewards.scorer import Scorer
from sapwood.rollout.player import GroupPlayer, Timers


class Brancher(Protocol):
    """Adds episodes that begin as a sampled episode did and then go another way, as a teacher's do."""

    async def add_branches(
        self, groups: Sequence[Group], player: GroupPlayer, scorer: Scorer, timers: Timers
    ) -> list[Group]: ...

    def metrics(self, groups: Sequence[Group]) -> Metrics:
        """Returns what a step's line of metrics says about its branches."""

    def first_failure(self, episodes: Sequence[Episode]) -> str | None:
        """Returns a sentence for `sapwood check` if it failed on any of these episodes."""

    def warnings(self, recent: Sequence[Metrics]) -> Iterator[tuple[str, str]]:
        """Yields a kind and a message for each problem that the latest steps' metrics show."""

    async def close(self) -> None: ...


@dataclass(frozen=True)
class GroupCollector:
    player: GroupPlayer
    scorer: Scorer
    group_size: int
    brancher: Brancher | None = None
    follows_scripts: bool = False  # A row with a `demonstration` is played once, with those replies.

    async def groups(self, tasks: Sequence[Task], timers: Timers) -> list[Group]:
        """Returns a scored group for each task, in order."""
        scripts = [scripted_replies(task) if self.follows_scripts else [] for task in tasks]
        pairs = list(zip(tasks, scripts, strict=True))
        guided = [GuidedTask.of(task, script) for task, script in pairs if script]
        free = [task for task, script in pairs if not script]
        scripted = iter(await self.play(guided, 1, timers))
        sampled = iter(await self.play(free, self.group_size, timers))
        groups = [
            Group((replace(next(scripted).episodes[0], task=task),)) if script else next(sampled)
            for task, script in pairs
        ]
        if self.brancher is None:
            return groups
        return await self.brancher.add_branches(groups, self.player, self.scorer, timers)

    def metrics(self, groups: Sequence[Group]) -> Metrics:
        """Returns the range of the rewards, which is that of these groups if none is declared."""
        episodes = [episode for group in groups for episode in group.episodes]
        rewards = [episode.reward for episode in episodes if episode.reward is not None]
        bounds = (self.scorer.reward_range(episodes) or (min(rewards), max(rewards))) if rewards else None
        metrics = {"reward_range": bounds and list(bounds)}
        return metrics | (self.brancher.metrics(groups) if self.brancher else {})

    async def play(
        self, tasks: Sequence[Task], size: int, timers: Timers, first_member: int = 0
    ) -> list[Group]:
        """Returns `size` scored rollouts of each task, with no scripts and no branches."""
        return await self.player.play(tasks, size, self.scorer, timers, None, first_member) if tasks else []
