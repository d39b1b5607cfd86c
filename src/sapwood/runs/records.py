"""Computes the metrics of a step or an evaluation, and the records of their episodes, for the run folder."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from statistics import fmean, pstdev
from typing import Any

from sapwood.episode import Episode, Group, Stop, Turn
from sapwood.protocols import Batch, Metrics, Plan
from sapwood.runs.intervals import Bounds, Repeats
from sapwood.runs.scores import RowsByValue, held_out_score
from sapwood.utils.text import shortened, shortened_messages

_MAX_UNSEEN_CHARACTERS = 20_000


def _episode_metrics(episodes: Sequence[Episode]) -> Metrics:
    """Returns the metrics that steps and evaluations have in common."""
    completed = [episode for episode in episodes if episode.stop is not Stop.ERROR]
    # An environment that does not pay a part has paid 0 for it. A reward that skips a row has no opinion.
    unpaid: dict[str | None, dict[str, float]] = defaultdict(dict)  # By the entry of the mix.
    for episode in completed:
        unpaid[episode.task.source] |= dict.fromkeys(episode.env_parts, 0.0)
    parts = defaultdict(list)
    for episode in completed:
        for name, value in (
            *(unpaid[episode.task.source] | dict(episode.parts)).items(),
            *episode.measures.items(),
        ):
            if value is not None:
                parts[name].append(value)
    missing_rewards = Counter(name for episode in episodes for name in episode.missing_rewards)
    lengths = [episode.length - sum(turn.padding for turn in episode.turns) for episode in episodes]
    return {
        "parts": {name: fmean(values) for name, values in sorted(parts.items())},
        "env_parts": sorted({name for names in unpaid.values() for name in names}),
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
        **_source_metrics(groups),
        **batch.metrics,
    }


def _source_metrics(groups: Sequence[Group]) -> Metrics:
    """Returns, for a step of a mix, the main metrics of each entry that had a task in it."""
    by_source = defaultdict(list)
    for group in groups:
        if source := group.episodes[0].task.source:
            by_source[source].append(group)
    sources = {}
    for source, own_groups in sorted(by_source.items()):
        episodes = [episode for group in own_groups for episode in group.episodes]
        rewards = [episode.reward for episode in episodes if episode.reward is not None]
        common = _episode_metrics(episodes)
        sources[source] = {
            "reward": fmean(rewards) if rewards else None,
            "signal": fmean(group.has_signal for group in own_groups),
            "episodes": len(episodes),
            **{key: common[key] for key in ("length", "unscored", "parts")},
        }
    return {"sources": sources} if sources else {}


def eval_metrics(
    episodes: Sequence[Episode],
    samples: int = 1,
    declared_range: Bounds | None = None,
    repeats: Repeats = (),
    rows_by_value: RowsByValue | None = None,
) -> Metrics:
    """Returns the metrics of an evaluation, whose episodes are the `samples` of one row after another."""
    rewards = [episode.reward for episode in episodes]
    by_row = [rewards[start : start + samples] for start in range(0, len(rewards), samples)]
    return held_out_score(by_row, declared_range, repeats, rows_by_value) | _episode_metrics(episodes)


def _turn_record(turn: Turn, marked_reply: Any = None) -> dict[str, Any]:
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
    if turn.link:
        record["continues"] = turn.link.continues
    if turn.link and turn.link.cause:
        record["branched_because"] = turn.link.cause
    if marked_reply:
        record["teacher"] = marked_reply
    record.update(turn.trace or {})
    return record


def _unseen(episode: Episode) -> Any:
    """The model never read the last observation, so nothing has limited its length."""
    return shortened_messages(episode.last_observation, _MAX_UNSEEN_CHARACTERS)


def _agent_answer(episode: Episode) -> dict[str, str]:
    answer = episode.agent.answer if episode.agent else None
    return {} if answer is None else {"agent_answer": shortened(answer, _MAX_UNSEEN_CHARACTERS)}


def episode_records(step: int, groups: Sequence[Group], plan: Plan | None = None) -> Iterator[dict[str, Any]]:
    """Yields a record of each episode, for the run folder. An evaluation has no `plan`, and no advantages."""
    trained = {*(target.episode for target in plan.targets), *plan.merged} if plan else set()
    for group_index, group in enumerate(groups):
        for index_in_group, episode in enumerate(group.episodes):
            turns = zip_longest(episode.turns, plan.marked_replies.get(episode, ()) if plan else ())
            yield {
                "step": step,
                "group": group_index,
                "attempt": index_in_group,
                "task": episode.task.place,
                **({"source": episode.task.source} if episode.task.source else {}),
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
                "turns": [_turn_record(*pair) for pair in turns] if episode.is_text else [],
                "last_observation": _unseen(episode) if episode.is_text else None,
                **_agent_answer(episode),
                **({"trace": episode.trace} if episode.trace else {}),
            }
