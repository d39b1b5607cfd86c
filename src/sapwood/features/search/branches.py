"""Adds branches to groups: the teacher rewrites an episode's first bad query, and the policy plays on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from sapwood.data.columns import lookup
from sapwood.episode import Episode, Group, GuidedTask, Task
from sapwood.features.search.protocol import move_of, write_search
from sapwood.features.search.teacher import Teacher, TeacherFailed
from sapwood.protocols import Metrics
from sapwood.rewards.scorer import Scorer
from sapwood.rollout.player import GroupPlayer, Timers
from sapwood.utils.background import gather
from sapwood.utils.seeds import keyed_seed


@dataclass(frozen=True)
class _BranchPoint:
    group: int
    episode: int  # Its index within the group.
    turn: int  # The turn of its first bad query.


class TeacherBrancher:
    """The `Brancher` of a recipe that has a `[teacher]`."""

    def __init__(self, teacher: Teacher) -> None:
        self._teacher = teacher

    async def add_branches(
        self, groups: Sequence[Group], player: GroupPlayer, scorer: Scorer, timers: Timers
    ) -> list[Group]:
        points = [
            point
            for index, group in enumerate(groups)
            for point in _branch_points(index, group)[: self._teacher.branches]
        ]
        with timers.rewards:
            rewrites = await gather([self._rewrite(groups, point) for point in points])
        tasks = [rewrite for rewrite in rewrites if isinstance(rewrite, GuidedTask)]
        played = iter(await player.play(tasks, 1, scorer, timers) if tasks else ())

        members = [list(group.episodes) for group in groups]
        for point, rewrite in zip(points, rewrites, strict=True):
            episodes = members[point.group]
            original = episodes[point.episode]
            if isinstance(rewrite, TeacherFailed):
                episodes[point.episode] = replace(original, notes={**original.notes, "teacher": str(rewrite)})
            elif rewrite is not None:
                episodes.append(
                    replace(next(played).episodes[0], task=original.task, branch_of=point.episode)
                )
        return [Group(tuple(episodes)) for episodes in members]

    async def _rewrite(
        self, groups: Sequence[Group], point: _BranchPoint
    ) -> GuidedTask | TeacherFailed | None:
        """Returns the task that plays the branch, or None if the teacher has no other query."""
        episode = groups[point.group].episodes[point.episode]
        assert episode.trace is not None
        rounds = [
            {"query": search["query"], "result": episode.result_of(search["turn"])}
            for search in episode.trace["rounds"]
            if search["turn"] <= point.turn
        ]
        move = move_of(episode.turns[point.turn].action)
        try:
            query = await self._teacher.rewrite(_question(episode.task), rounds)
        except TeacherFailed as failure:
            return failure
        if not query or query.split() == move.text.split():
            return None
        task = replace(episode.task, seed=keyed_seed(episode.task.seed, "branch", point.episode))
        reply = move.before + write_search(query)
        return GuidedTask.of(task, [reply], episode.turns[: point.turn + 1], move.before)

    def metrics(self, groups: Sequence[Group]) -> Metrics:
        rewards = [
            (episode.reward, group.episodes[episode.branch_of].reward)
            for group in groups
            for episode in group.episodes
            if episode.branch_of is not None
        ]
        gains = [
            branch - original for branch, original in rewards if branch is not None and original is not None
        ]
        failures = sum("teacher" in episode.notes for group in groups for episode in group.episodes)
        if not rewards and not failures:
            return {}
        gain = fmean(gains) if gains else None
        return {"branches": len(rewards), "branch_gain": gain, "teacher_failures": failures}

    def first_failure(self, episodes: Sequence[Episode]) -> str | None:
        for episode in episodes:
            if "teacher" in episode.notes:
                return f"The teacher failed at {episode.task.place}: {episode.notes['teacher']}"
        return None

    def warnings(self, recent: Sequence[Metrics]) -> Iterator[tuple[str, str]]:
        if failures := recent[-1].get("teacher_failures"):
            yield "teacher", f"The teacher failed {failures} times in this step. The episodes' notes say why."

    async def close(self) -> None:
        await self._teacher.close()


def _branch_points(group_index: int, group: Group) -> list[_BranchPoint]:
    """Returns each episode's first bad query, lowest reward first. Episodes that began alike count once."""
    scored = [
        (episode.reward, index) for index, episode in enumerate(group.episodes) if episode.reward is not None
    ]
    by_beginning: dict[tuple[str, ...], _BranchPoint] = {}
    for _, index in sorted(scored):
        turns = group.episodes[index].turns
        bad = [number for number, turn in enumerate(turns) if (turn.verdict or {}).get("good") is False]
        if bad:
            beginning = tuple(turn.action["content"] for turn in turns[: bad[0] + 1])
            by_beginning.setdefault(beginning, _BranchPoint(group_index, index, bad[0]))
    return list(by_beginning.values())


def _question(task: Task) -> str:
    """Returns the bare question. Search-R1's prompt wraps it in instructions, but its rows also hold it."""
    prompt = task.messages[-1]["content"]
    bare = lookup(task.columns, "question")
    return bare if isinstance(bare, str) and bare in prompt and "<search>" in prompt else prompt
