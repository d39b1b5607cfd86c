"""Computes the metrics of a step or an evaluation, and the records of their episodes, for the run folder."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean, pstdev, stdev
from typing import Any

from sapwood.episode import Episode, Group, Turn
from sapwood.protocols import Batch, Metrics, Plan
from sapwood.utils.text import shortened_messages

_MAX_UNSEEN_CHARACTERS = 20_000
_Z = 1.959964  # The normal quantile for a 95% interval.


def interval(values: Sequence[float]) -> tuple[float | None, float | None]:
    """Returns a 95% interval for the mean: Wilson's if every value is 0 or 1, and otherwise Student's."""
    count = len(values)
    if not count or not set(values) <= {0, 1}:
        return student_interval(values)
    share = fmean(values)
    shrink = 1 + _Z**2 / count
    centre = (share + _Z**2 / (2 * count)) / shrink
    half_width = _Z * math.sqrt(share * (1 - share) / count + _Z**2 / (4 * count**2)) / shrink
    return max(0.0, centre - half_width), min(1.0, centre + half_width)


def student_interval(values: Sequence[float]) -> tuple[float | None, float | None]:
    """Returns Student's 95% interval for the mean, which needs at least two values."""
    if len(values) < 2:
        return None, None
    from scipy.special import stdtrit  # Only here, so that commands which need no interval start sooner.

    half_width = float(stdtrit(len(values) - 1, 0.975)) * stdev(values) / math.sqrt(len(values))
    return fmean(values) - half_width, fmean(values) + half_width


def _episode_metrics(episodes: Sequence[Episode]) -> Metrics:
    """Returns the metrics that steps and evaluations have in common."""
    parts = defaultdict(list)
    for episode in episodes:
        for name, value in (*episode.parts.items(), *episode.measures.items()):
            if value is not None:
                parts[name].append(value)
    missing_rewards = Counter(name for episode in episodes for name in episode.missing_rewards)
    lengths = [episode.length - sum(turn.padding for turn in episode.turns) for episode in episodes]
    return {
        "parts": {name: fmean(values) for name, values in sorted(parts.items())},
        "unscored": sum(episode.reward is None for episode in episodes),
        "unscored_by": dict(sorted(missing_rewards.items())),
        "tool_calls": sum(episode.tool_call_count for episode in episodes),
        "tool_errors": sum(len(episode.failed_calls) for episode in episodes),
        "length": fmean(lengths),
        "turns": fmean(len(episode.turns) for episode in episodes),
        "stops": dict(sorted(Counter(str(episode.stop) for episode in episodes).items())),
    }


def step_metrics(step: int, stage: int, batch: Batch) -> Metrics:
    """Returns the metrics of a step's rollouts.

    They include the groups that were discarded, and the reward leaves out episodes that branch from another.
    Otherwise, filtering groups or a teacher's help would make the reward look better than the policy is.
    """
    groups = [*batch.groups, *batch.discarded]
    with_branches = [episode for group in groups for episode in group.episodes]
    episodes = [episode for episode in with_branches if episode.branch_of is None]
    scored = [episode for episode in episodes if episode.reward is not None]
    rewards = [episode.reward for episode in episodes if episode.reward is not None]
    action_tokens = sum(episode.sampled for episode in scored)
    negative_logprob = -sum(float(turn.logprobs.sum()) for episode in scored for turn in episode.turns)
    versions = [
        turn.versions.min() for episode in with_branches for turn in episode.turns if len(turn.versions)
    ]
    return {
        "step": step,
        "stage": stage,
        "reward": fmean(rewards) if rewards else None,
        "reward_std": pstdev(rewards) if rewards else None,
        "signal": fmean(group.has_signal for group in groups),
        "episodes": len(episodes),
        **_episode_metrics(episodes),
        "entropy": negative_logprob / action_tokens if action_tokens else None,
        "tokens_sampled": sum(episode.sampled for episode in with_branches),
        "staleness": step - 1 - int(min(versions, default=step - 1)),
        **batch.metrics,
    }


def eval_metrics(episodes: Sequence[Episode]) -> Metrics:
    """Returns the metrics of an evaluation. `low` and `high` bound the mean reward's 95% interval."""
    rewards = [episode.reward for episode in episodes if episode.reward is not None]
    low, high = interval(rewards)
    summary = {"mean": fmean(rewards) if rewards else None, "low": low, "high": high, "count": len(rewards)}
    return {**summary, **_episode_metrics(episodes), "rewards": [episode.reward for episode in episodes]}


def _turn_record(turn: Turn) -> dict[str, Any]:
    record = {
        "observation": turn.observation,
        "action": turn.action,
        "reward": turn.reward,
        "decisions": turn.decisions,
        "logprobs": turn.logprobs.astype(float).round(5),
        "versions": turn.versions,
    }
    if turn.given:
        record["given"] = True
    if turn.verdict:
        record["verdict"] = turn.verdict
    record.update(turn.trace or {})
    return record


def _unseen(episode: Episode) -> Any:
    """The model never read the last observation, so nothing has limited its length."""
    return shortened_messages(episode.last_observation, _MAX_UNSEEN_CHARACTERS)


def episode_records(step: int, groups: Sequence[Group], plan: Plan | None = None) -> Iterator[dict[str, Any]]:
    """Yields a record of each episode, for the run folder. An evaluation has no `plan`, and no advantages."""
    trained = {*(target.episode for target in plan.targets), *plan.merged} if plan else set()
    for group_index, group in enumerate(groups):
        for index_in_group, episode in enumerate(group.episodes):
            yield {
                "step": step,
                "group": group_index,
                "attempt": index_in_group,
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
                # An episode of numeric actions can have thousands of turns. Its trace holds them compactly.
                "turns": [_turn_record(turn) for turn in episode.turns] if episode.is_text else [],
                "last_observation": _unseen(episode) if episode.is_text else None,
                **({"trace": episode.trace} if episode.trace else {}),
            }
