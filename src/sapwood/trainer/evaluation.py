"""Evaluates a held-out set, with rollouts of each task or by the likelihood of its replies."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from sapwood.episode import Episode, Group, Task
from sapwood.errors import RunFailed
from sapwood.protocols import Metrics
from sapwood.rollout.player import EvalPlay, Timers
from sapwood.runs.journal import why_unscored
from sapwood.runs.records import eval_metrics
from sapwood.trainer.divergence import fail_if_diverged
from sapwood.trainer.held_out import repeated_rows
from sapwood.trainer.inputs import StageInputs
from sapwood.utils.seeds import keyed_seed

if TYPE_CHECKING:
    from sapwood.trainer.runtime import StageRuntime

_LIKELIHOOD_TASKS = 64  # This many are scored between two reports of progress.


def evaluate(
    runtime: "StageRuntime", name: str, check_stop: Callable[[], None] = lambda: None, announce: bool = False
) -> tuple[list[Group], Metrics]:
    """Returns a group of `eval.samples` episodes for each task of the set `name`, and the set's score.

    Progress is shown once it has taken a while or, with `announce`, from the start.
    """
    inputs, started = runtime.inputs, time.perf_counter()
    # The seeds depend on neither the run's seed nor the step, so every evaluation poses the same problems.
    tasks = [
        replace(task, seed=keyed_seed("eval", name, index))
        for index, task in enumerate(inputs.tasks.held_out[name])
    ]
    temperature = None if inputs.data.by_likelihood else inputs.recipe.eval_temperature
    with runtime.terminal.progress(f"Evaluating {name}", len(tasks), announce) as show:

        def report(tasks_done: int) -> None:
            check_stop()
            show(tasks_done)

        if temperature is None:
            groups = _score_by_likelihood(runtime, tasks, show)
        else:
            play, samples = EvalPlay(temperature), inputs.recipe.eval.samples
            playing = runtime.player.play(tasks, samples, inputs.eval_scorer, Timers(), play)
            groups = inputs.background.run(playing, lambda: report(play.groups_done))

    fail_if_diverged(groups)
    episodes = [episode for group in groups for episode in group.episodes]
    # Without data, the rows are blank and the environment makes each problem from its seed.
    has_rows = inputs.recipe.data.train is not None
    repeats = repeated_rows(tasks, groups, has_env=inputs.recipe.can_pay_itself) if has_rows else []
    score = eval_metrics(
        episodes,
        samples=len(groups[0].episodes),
        declared_range=inputs.eval_scorer.reward_range(episodes),
        repeats=repeats,
        rows_by_value=inputs.rows_by_value[name],
    )
    if score["mean"] is None:
        raise RunFailed(f"no task of `{name}` could be scored. The first: {why_unscored(groups)}")
    score |= {"temperature": temperature, "by_column": inputs.recipe.eval.by, "basis": inputs.basis(name)}
    return groups, score | {"seconds": time.perf_counter() - started}


def _score_by_likelihood(
    runtime: "StageRuntime", tasks: list[Task], show: Callable[[int], None]
) -> list[Group]:
    groups: list[Group] = []
    for start in range(0, len(tasks), _LIKELIHOOD_TASKS):
        show(start)
        chunk = tasks[start : start + _LIKELIHOOD_TASKS]
        written = [group.episodes for group in map(runtime.demonstrations.group, chunk)]
        logprobs = iter(runtime.logprobs([episode for episodes in written for episode in episodes]))
        for episodes in written:
            groups.append(Group((_with_score(episodes[0], [next(logprobs) for _ in episodes]),)))
    return groups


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
    cost = Counter({"sampled_tokens": len(tasks) * longest_episode})  # With one sample of each task.
    if set(inputs.ledger.caps) - {"sampled_tokens", "minutes"}:  # Only then is a judge's cost of interest.
        for task in tasks:
            cost.update(inputs.eval_scorer.worst_cost(task, longest_episode))
    return {unit: amount * inputs.recipe.eval.samples for unit, amount in cost.items()}
