"""From tasks to scored groups: sampled attempts, played demonstrations, and a teacher's branches."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sapwood.data.demonstrations import scripted_replies
from sapwood.episode import Group, GuidedTask, Task
from sapwood.features.search.branches import refine
from sapwood.features.search.teacher import Teacher
from sapwood.rewards.scorer import Scorer
from sapwood.rollout.player import GroupPlayer, Timers


@dataclass(frozen=True)
class GroupCollector:
    player: GroupPlayer
    scorer: Scorer
    attempts: int
    teacher: Teacher | None = None
    follows_scripts: bool = False  # a row with a `demonstration` is played once, with those replies

    async def groups(self, tasks: Sequence[Task], times: Timers) -> list[Group]:
        scripts = [scripted_replies(task) if self.follows_scripts else [] for task in tasks]
        pairs = list(zip(tasks, scripts, strict=True))
        shown = iter(await self._play([GuidedTask.of(task, own) for task, own in pairs if own], 1, times))
        sampled = iter(await self._play([task for task, own in pairs if not own], self.attempts, times))
        groups = [
            Group((replace(next(shown).episodes[0], task=task),)) if own else next(sampled)
            for task, own in pairs
        ]
        return await refine(groups, self.teacher, self.player, self.scorer, times) if self.teacher else groups

    async def _play(self, tasks: Sequence[Task], attempts: int, times: Timers) -> list[Group]:
        return await self.player.play(tasks, attempts, self.scorer, times) if tasks else []
