"""Held-out evaluation: one greedy attempt at each task."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from sapwood.episode import Episode, Group
from sapwood.errors import RunFailed
from sapwood.protocols import Metrics
from sapwood.rollout.player import Timers
from sapwood.runs.journal import why_unscored
from sapwood.runs.records import eval_metrics
from sapwood.trainer.inputs import StageInputs
from sapwood.utils.seeds import keyed_seed

if TYPE_CHECKING:
    from sapwood.trainer.runtime import StageRuntime


def _by_likelihood(episode: Episode, own: np.ndarray, rejected: np.ndarray | None = None) -> Episode:
    if rejected is None:
        return replace(episode, reward=float(own.mean()), parts={"logprob": float(own.mean())})
    sums = {"chosen": float(own.sum()), "rejected": float(rejected.sum())}
    return replace(episode, reward=sums["chosen"] - sums["rejected"], parts=sums)


def evaluate(
    inputs: StageInputs, machine: "StageRuntime", name: str, check: Callable[[], None] = lambda: None
) -> tuple[list[Group], Metrics]:
    started = time.perf_counter()
    # Not keyed by the run's seed or the step, so that every evaluation poses the same problems.
    tasks = [
        replace(task, seed=keyed_seed("eval", name, index))
        for index, task in enumerate(inputs.tasks.held_out[name])
    ]
    if inputs.by_likelihood:
        written = [machine.language.demonstrator.group(task).episodes for task in tasks]
        found = iter(machine.logprobs([episode for own in written for episode in own]))
        groups = [Group((_by_likelihood(own[0], *(next(found) for _ in own)),)) for own in written]
    else:
        playing = machine.player.play(tasks, 1, inputs.eval_scorer, Timers(), greedy=True)
        groups = inputs.background.run(playing, check)
    score = eval_metrics([group.episodes[0] for group in groups])
    if score["mean"] is None:
        raise RunFailed(f"no task of `{name}` could be scored. The first: {why_unscored(groups)}")
    return groups, score | {"basis": inputs.basis(name), "seconds": time.perf_counter() - started}


def worst_cost(inputs: StageInputs, longest_episode: int) -> dict[str, float]:
    """Of evaluating every held-out set once."""
    cost: Counter[str] = Counter()
    for tasks in () if inputs.by_likelihood else inputs.tasks.held_out.values():
        cost["sampled_tokens"] += len(tasks) * longest_episode
        for task in tasks if set(inputs.ledger.caps) - {"sampled_tokens", "minutes"} else ():
            cost.update(inputs.eval_scorer.worst_cost(task, longest_episode))
    return dict(cost)
