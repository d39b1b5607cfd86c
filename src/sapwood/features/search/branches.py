"""Adds branches to groups: the teacher rewrites an episode's first bad query, and the policy goes on."""

from collections.abc import Sequence
from dataclasses import replace

from sapwood.data.columns import lookup
from sapwood.episode import Episode, Group, GuidedTask, Task
from sapwood.features.search.protocol import move_of, write_search
from sapwood.features.search.teacher import Teacher, TeacherFailed
from sapwood.rewards.scorer import Scorer
from sapwood.rollout.player import GroupPlayer, Timers
from sapwood.utils.background import gather
from sapwood.utils.seeds import keyed_seed


def _question(task: Task) -> str:
    """Search-R1's prompt wraps it in instructions, and its rows have it bare too."""
    prompt, bare = task.messages[-1]["content"], lookup(task.columns, "question")
    return bare if isinstance(bare, str) and bare in prompt and "<search>" in prompt else prompt


def _candidates(group: Group, most: int) -> list[tuple[int, int]]:
    """Attempts, each with the turn of its first bad query: the worst first, and no two that began alike."""
    found: dict[tuple[str, ...], tuple[int, int]] = {}
    scored = [(one.reward, at, one) for at, one in enumerate(group.episodes) if one.reward is not None]
    for _, attempt, episode in sorted(scored, key=lambda entry: entry[:2]):
        bad = [at for at, turn in enumerate(episode.turns) if (turn.verdict or {}).get("good") is False]
        if bad:
            said = tuple(turn.action["content"] for turn in episode.turns[: bad[0] + 1])
            found.setdefault(said, (attempt, bad[0]))
    return list(found.values())[:most]


async def _lead(teacher: Teacher, episode: Episode, attempt: int, turn: int) -> GuidedTask | str | None:
    """Text is why the teacher failed."""
    assert episode.trace is not None
    rounds = [
        {"query": one["query"], "result": episode.result_of(one["turn"])}
        for one in episode.trace["rounds"]
        if one["turn"] <= turn
    ]
    move = move_of(episode.turns[turn].action)
    try:
        query = await teacher.rewrite(_question(episode.task), rounds)
    except TeacherFailed as failure:
        return str(failure)
    if not query or query.split() == move.text.split():
        return None
    task = replace(episode.task, seed=keyed_seed(episode.task.seed, "branch", attempt))
    return GuidedTask.of(task, [move.before + write_search(query)], episode.turns[: turn + 1], move.before)


async def refine(
    groups: Sequence[Group], teacher: Teacher, player: GroupPlayer, scorer: Scorer, times: Timers
) -> list[Group]:
    places = [(at, *one) for at, group in enumerate(groups) for one in _candidates(group, teacher.branches)]
    members = [list(group.episodes) for group in groups]
    with times.rewards:
        leads = await gather(
            [_lead(teacher, members[at][attempt], attempt, turn) for at, attempt, turn in places]
        )
    tasks = [lead for lead in leads if isinstance(lead, GuidedTask)]
    played = iter(await player.play(tasks, 1, scorer, times) if tasks else ())
    for (at, attempt, _), lead in zip(places, leads, strict=True):
        original = members[at][attempt]
        if isinstance(lead, str):
            members[at][attempt] = replace(original, notes={**original.notes, "teacher": lead})
        elif lead is not None:
            members[at].append(replace(next(played).episodes[0], task=original.task, branch_of=attempt))
    return [Group(tuple(episodes)) for episodes in members]
