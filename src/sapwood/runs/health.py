"""Finds signs that a run is going wrong, and words them as warnings.

A warning is a pair of a kind and a message. Trends are computed from the run's recorded metrics, so they
carry over a resume.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Protocol

from sapwood.episode import Episode, Stop
from sapwood.protocols import Metrics
from sapwood.runs.intervals import paired_change
from sapwood.runs.scores import RowsByValue

WINDOW = 5  # A trend compares the mean over a stage's first steps with that over as many of its latest.
_MAX_FAILED_CALL_SHARE = 0.25
_SOLVED = 0.85  # A task is solved if its mean reward is this far up the rewards' range.
_MOST_NAMED_VALUES = 3
# An update moves too far if its KL is above both of these: for a whole episode, and for each of its tokens.
_FAR_EPISODE_KL, _FAR_TOKEN_KL = 2.0, 0.02
_NUMBER = re.compile(r"\d+")


class Watcher(Protocol):
    """A part of the run, such as its algorithm or a reward, that can add warnings of its own."""

    def warnings(self, recent: Sequence[Metrics]) -> Iterator[tuple[str, str]]: ...


def _mean(steps: Sequence[Metrics], key: str) -> float | None:
    values = [step[key] for step in steps if step.get(key) is not None]
    return fmean(values) if values else None


def _is_solved(recent: Sequence[Metrics], reward_range: Sequence[float]) -> bool:
    reward = _mean(recent, "reward")
    if reward is None or not reward_range:
        return False
    lowest, highest = reward_range
    return lowest < highest and reward >= lowest + _SOLVED * (highest - lowest)


def moved_too_far(update: Metrics, episode_tokens: float) -> str | None:
    """Returns a warning if an update with these metrics is large enough to lock in one behaviour."""
    kl = update.get("update_kl")
    if kl is None or kl < max(_FAR_EPISODE_KL, _FAR_TOKEN_KL * episode_tokens):
        return None
    return (
        f"One update moved the policy by a KL of {kl:.3g} for each episode, at a learning rate of "
        f"{update['lr']:.2g}. Such steps often leave a model with one fixed behaviour and no signal. "
        "Set optimizer.update_kl = 0.4, which finds a learning rate by itself, or lower optimizer.lr."
    )


def step_warnings(
    first: Sequence[Metrics],
    recent: Sequence[Metrics],
    watchers: Sequence[Watcher] = (),
    reward_range: Sequence[float] = (),
) -> Iterator[tuple[str, str]]:
    """Yields a kind and a message for each problem that the stage's first and latest steps show.

    `reward_range` is the lowest and the highest reward of the stage: those declared, or else those seen.
    """
    last = recent[-1]
    if last["unscored"]:
        yield (
            "unscored",
            f"{last['unscored']} of {last['episodes']} episodes could not be scored and were left out.",
        )
    if last.get("signal") and (problem := moved_too_far(last, last["length"])):
        yield "update_too_large", problem
    for watcher in watchers:
        yield from watcher.warnings(recent)
    cut_off = sum(step["stops"].get(reason, 0) for step in recent for reason in ("length", "context"))
    episodes = sum(step["episodes"] for step in recent)
    if cut_off > episodes / 2:
        yield (
            "cut_off",
            f"Most replies are cut off ({cut_off / episodes:.0%}). "
            "Raise rollout.max_tokens, or ask for less.",
        )
    if last["step"] - first[0]["step"] + 1 < 2 * WINDOW:  # The two windows still overlap.
        return
    before, now = _mean(first, "entropy"), _mean(recent, "entropy")
    may_be_sure = _is_solved(recent, reward_range) or "teacher_kl" in last
    if before and now is not None and now < min(0.1 * before, 0.05) and not may_be_sure:
        yield (
            "entropy_collapse",
            f"Entropy has collapsed, from {before:.2f} to {now:.3f}: rollouts are nearly all alike, though "
            "the task does not look solved. Lower optimizer.lr, or set algorithm.entropy or algorithm.kl.",
        )
    before, now = _mean(first, "logprob_gap"), _mean(recent, "logprob_gap")
    if before is not None and now is not None and now > max(4 * before, 0.05):
        yield (
            "logprob_gap",
            f"The log-probability gap between sampler and learner has grown from {before:.2g} to {now:.2g}. "
            'Lower rollout.max_staleness or optimizer.lr, or try precision = "float32".',
        )


def tool_warnings(episodes: Sequence[Episode]) -> Iterator[tuple[str, str]]:
    """Yields a warning if many of these episodes' tool calls fail, or if most reach `rollout.max_turns`."""
    calls = sum(episode.tool_call_count for episode in episodes)
    errors = [call.error for episode in episodes for call in episode.failed_calls]
    if len(errors) > max(1, _MAX_FAILED_CALL_SHARE * calls):
        # Errors that differ only in their numbers are one error.
        kinds = Counter(_NUMBER.sub("0", error) for error in errors)
        ((kind, count),) = kinds.most_common(1)
        example = next(error for error in errors if _NUMBER.sub("0", error) == kind)
        yield (
            "tool_errors",
            f"{len(errors)} of {calls} tool calls failed. The commonest error ({count} times) is: "
            f'"{example}". Read the episodes, to see whether the model or a tool is at fault.',
        )
    capped = [episode for episode in episodes if episode.stop is Stop.MAX_TURNS and episode.is_text]
    if len(capped) > len(episodes) / 2:
        yield (
            "max_turns",
            f"Most episodes ({len(capped)} of {len(episodes)}) are ended by rollout.max_turns. Unless "
            "that is meant, raise it, or read the episodes to see why the model does not finish.",
        )


def eval_warnings(
    first: Sequence[Metrics], recent: Sequence[Metrics], scores: Sequence[Metrics]
) -> Iterator[tuple[str, str]]:
    """Yields a warning if the training reward has risen while the held-out score has fallen.

    `scores` holds the evaluations of the main held-out set so far.
    """
    last, best = scores[-1], max(scores, key=lambda score: score["mean"])
    before, now = _mean(first, "reward"), _mean(recent, "reward")
    # A fall counts only if it is more than half the width of the latest score's confidence interval.
    # Several tasks that all score alike may have no interval.
    noise = 0 if last["high"] is None else (last["high"] - last["low"]) / 2
    fell = last["count"] > 1 and best["mean"] - last["mean"] > noise
    if before is not None and now is not None and now > before and fell:
        yield (
            "overfitting",
            f"Training reward rose from {before:.3g} to {now:.3g} while the held-out score fell from "
            f"{best['mean']:.3g} (step {best['step']}) to {last['mean']:.3g}. "
            "The model may be memorising tasks or gaming the reward: read some episodes, and consider the "
            "best checkpoint.",
        )


def group_warnings(first: Metrics, last: Metrics, rows_by_value: RowsByValue) -> Iterator[tuple[str, str]]:
    """Yields a warning if a set's score has risen, while it fell beyond noise for a value of `eval.by`."""
    whole = paired_change(first, last)
    if whole is None or whole.mean <= 0:
        return
    changes = {value: paired_change(first, last, rows) for value, rows in rows_by_value.items()}
    fallen = [
        (change.mean, f"by {-change.mean:.3g} for `{value}` ({change.tasks} tasks)")
        for value, change in changes.items()
        if change and change.high is not None and change.high < 0
    ]
    if fallen:
        named = [text for _, text in sorted(fallen)[:_MOST_NAMED_VALUES]]
        if len(fallen) > len(named):
            named.append(f"for {len(fallen) - len(named)} more")
        yield (
            "group_fell",
            f"Since step {first['step']} the score on {last['set']} has risen by {whole.mean:.3g}, but it "
            f"has fallen {', and '.join(named)}. The model may be trading one kind of task for another: "
            "read those episodes, and train on more tasks of that kind.",
        )
