"""What is written down about a step and about an evaluation."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean, pstdev, stdev
from typing import Any

from sapwood.episode import Episode, Group
from sapwood.protocols import Batch, Metrics, Plan

_Z = 1.959964
_FIRST_T = (12.706, 4.303, 3.182, 2.776)
_T_SERIES = (2.3723, 2.8225, 2.5559, 1.5895)


def interval(values: Sequence[float]) -> tuple[float | None, float | None]:
    """95% for the mean: Wilson's where every value is 0 or 1, or else Student's."""
    count = len(values)
    if count and set(values) <= {0, 1}:
        share, shrink = fmean(values), 1 + _Z**2 / count
        centre = (share + _Z**2 / (2 * count)) / shrink
        half = _Z * math.sqrt(share * (1 - share) / count + _Z**2 / (4 * count**2)) / shrink
        return max(0.0, centre - half), min(1.0, centre + half)
    return student_interval(values)


def student_interval(values: Sequence[float]) -> tuple[float | None, float | None]:
    if (freedom := len(values) - 1) < 1:
        return None, None
    # Past the first few, a series in 1/freedom gives the quantile to three digits.
    t = (
        _FIRST_T[freedom - 1]
        if freedom < 5
        else _Z + sum(term / freedom**power for power, term in enumerate(_T_SERIES, 1))
    )
    half = t * stdev(values) / math.sqrt(len(values))
    return fmean(values) - half, fmean(values) + half


def _outcomes(episodes: Sequence[Episode]) -> Metrics:
    parts = defaultdict(list)
    for episode in episodes:
        for name, value in (*episode.parts.items(), *episode.measures.items()):
            if value is not None:
                parts[name].append(value)
    return {
        "parts": {name: fmean(values) for name, values in sorted(parts.items())},
        "unscored": sum(episode.reward is None for episode in episodes),
        "unscored_by": dict(
            sorted(Counter(name for one in episodes for name in one.missing_rewards).items())
        ),
        "tool_calls": sum(episode.tool_calls for episode in episodes),
        "tool_errors": sum(len(episode.failed_calls) for episode in episodes),
        "length": fmean(one.length - sum(turn.padding for turn in one.turns) for one in episodes),
        "turns": fmean(len(episode.turns) for episode in episodes),
        "stops": dict(sorted(Counter(str(episode.stop) for episode in episodes).items())),
    }


def _branches(groups: Sequence[Group]) -> Metrics:
    pairs = [
        (one.reward, group.episodes[one.branch_of].reward)
        for group in groups
        for one in group.episodes
        if one.branch_of is not None
    ]
    gains = [new - old for new, old in pairs if new is not None and old is not None]
    failures = sum("teacher" in one.notes for group in groups for one in group.episodes)
    found = {"branches": len(pairs), "branch_gain": fmean(gains) if gains else None}
    return found | {"teacher_failures": failures} if pairs or failures else {}


def step_metrics(step: int, stage: int, batch: Batch) -> Metrics:
    """Over all attempts and no branches, so that neither refilling nor a teacher flatters the reward."""
    groups = [*batch.groups, *batch.discarded]
    everything = [episode for group in groups for episode in group.episodes]
    episodes = [episode for episode in everything if episode.branch_of is None]
    scored = [episode for episode in episodes if episode.reward is not None]
    rewards = [episode.reward for episode in episodes if episode.reward is not None]
    decisions = sum(episode.sampled for episode in scored)
    surprise = -sum(float(turn.logprobs.sum()) for episode in scored for turn in episode.turns)
    versions = [turn.versions.min() for episode in everything for turn in episode.turns if len(turn.versions)]
    return {
        "step": step,
        "stage": stage,
        "reward": fmean(rewards) if rewards else None,
        "reward_std": pstdev(rewards) if rewards else None,
        "signal": fmean(group.has_signal for group in groups),
        "episodes": len(episodes),
        **_outcomes(episodes),
        "entropy": surprise / decisions if decisions else None,
        "tokens_sampled": sum(episode.sampled for episode in everything),
        "staleness": step - 1 - int(min(versions, default=step - 1)),
        **_branches(groups),
        **batch.metrics,
    }


def eval_metrics(episodes: Sequence[Episode]) -> Metrics:
    rewards = [episode.reward for episode in episodes if episode.reward is not None]
    low, high = interval(rewards)
    summary = {"mean": fmean(rewards) if rewards else None, "low": low, "high": high, "count": len(rewards)}
    return {**summary, **_outcomes(episodes), "rewards": [episode.reward for episode in episodes]}


def episode_records(step: int, groups: Sequence[Group], plan: Plan | None = None) -> Iterator[dict[str, Any]]:
    trained = {*(target.episode for target in plan.targets), *plan.merged} if plan else set()
    for index, group in enumerate(groups):
        for attempt, episode in enumerate(group.episodes):
            yield {
                "step": step,
                "group": index,
                "attempt": attempt,
                "task": episode.task.place,
                "answer": episode.task.answer,
                "reward": episode.reward,
                "parts": {**episode.parts, **episode.measures},
                "notes": episode.notes,
                "advantage": plan.advantages.get(episode, 0.0) if plan else None,
                "trained": episode in trained,
                "stop": episode.stop,
                "length": episode.length,
                **({} if episode.branch_of is None else {"branch_of": episode.branch_of}),
                "turns": [
                    {
                        "observation": turn.observation,
                        "action": turn.action,
                        "reward": turn.reward,
                        "decisions": turn.decisions,
                        "logprobs": turn.logprobs.astype(float).round(5),
                        "versions": turn.versions,
                        **({"given": True} if turn.given else {}),
                        **({"verdict": turn.verdict} if turn.verdict else {}),
                        **(turn.trace or {}),
                    }
                    # Turns of numbers come by the thousand, and the trace holds them in a tenth of the room.
                    for turn in (episode.turns if episode.is_text else ())
                ],
                "last_observation": episode.last_observation if episode.is_text else None,
                **({"trace": episode.trace} if episode.trace else {}),
            }
