"""Evaluates a held-out set, with one greedy rollout of each task or by the likelihood of its replies."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from sapwood.episode import Episode, Group, Task
from sapwood.errors import RunFailed
from sapwood.protocols import Metrics
from sapwood.rollout.player import Timers
from sapwood.runs.journal import why_unscored
from sapwood.runs.records import eval_metrics
from sapwood.trainer.divergence import fail_if_diverged
from sapwood.trainer.inputs import StageInputs
from sapwood.utils.seeds import keyed_seed

if TYPE_CHECKING:
    from sapwood.trainer.runtime import StageRuntime


def evaluate(
    runtime: "StageRuntime", name: str, check_stop: Callable[[], None] = lambda: None
) -> tuple[list[Group], Metrics]:
    """Returns a group of one episode for each task of the set `name`, and the set's score."""
    inputs, started = runtime.inputs, time.perf_counter()
    # The seeds depend on neither the run's seed nor the step, so every evaluation poses the same problems.
    tasks = [
        replace(task, seed=keyed_seed("eval", name, index))
        for index, task in enumerate(inputs.tasks.held_out[name])
    ]
    if inputs.data.by_likelihood:
        groups = _score_by_likelihood(runtime, tasks)
    else:
        playing = runtime.player.play(tasks, 1, inputs.eval_scorer, Timers(), greedy=True)
        groups = inputs.background.run(playing, check_stop)
    score = eval_metrics([group.episodes[0] for group in groups])
    fail_if_diverged(groups)
    if score["mean"] is None:
        raise RunFailed(f"no task of `{name}` could be scored. The first: {why_unscored(groups)}")
    return groups, score | {"basis": inputs.basis(name), "seconds": time.perf_counter() - started}


def _score_by_likelihood(runtime: "StageRuntime", tasks: list[Task]) -> list[Group]:
    written = [group.episodes for group in map(runtime.demonstrations.group, tasks)]
    logprobs = iter(runtime.logprobs([episode for episodes in written for episode in episodes]))
    return [Group((_with_score(episodes[0], [next(logprobs) for _ in episodes]),)) for episodes in written]


def _with_score(episode: Episode, logprobs: list[np.ndarray]) -> Episode:
    """Scores a demonstration by its mean log-probability, and a pair by the chosen reply's lead."""
    if len(logprobs) == 1:
        mean = float(logprobs[0].mean())
        return replace(episode, reward=mean, parts={"logprob": mean})
    chosen, rejected = (float(side.sum()) for side in logprobs)
    return replace(episode, reward=chosen - rejected, parts={"chosen": chosen, "rejected": rejected})


def worst_cost(inputs: StageInputs, longest_episode: int) -> dict[str, float]:
    """Returns the most that evaluating every held-out set once can charge to the ledger."""
    tasks = [] if inputs.data.by_likelihood else inputs.data.held_out_tasks
    if not tasks:
        return {}
    cost = Counter({"sampled_tokens": len(tasks) * longest_episode})
    if set(inputs.ledger.caps) - {"sampled_tokens", "minutes"}:  # Only then is a judge's cost of interest.
        for task in tasks:
            cost.update(inputs.eval_scorer.worst_cost(task, longest_episode))
    return dict(cost)
