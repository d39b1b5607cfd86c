"""What is written down about a step and about an evaluation."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean, pstdev, stdev
from typing import Any

from sapwood.episode import Episode, Group
from sapwood.protocols import Batch, Metrics, Plan

_Z = 1.959964  # The normal quantile for a 95% interval.


def interval(values: Sequence[float]) -> tuple[float | None, float | None]:
    """Returns a 95% interval for the mean: Wilson's if every value is 0 or 1, and otherwise Student's."""
    count = len(values)
    if not count or not set(values) <= {0, 1}:
        return student_interval(values)
    share = fmean(values)
    shrink = 1 + _Z**2 / count
    centre = (share + _Z**2 / (2 * count)) / shrink
    half = _Z * math.sqrt(share * (1 - share) / count + _Z**2 / (4 * count**2)) / shrink
    return max(0.0, centre - half), min(1.0, centre + half)


def student_interval(values: Sequence[float]) -> tuple[float | None, float | None]:
    """Returns Student's 95% interval for the mean, which needs at least two values."""
    if len(values) < 2:
        return None, None
    from scipy.special import stdtrit  # Only here, so that commands which need no interval start sooner.

    half = float(stdtrit(len(values) - 1, 0.975)) * stdev(values) / math.sqrt(len(values))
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
