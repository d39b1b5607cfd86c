"""Evaluates a held-out set, with rollouts of each task or by the likelihood of its replies."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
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


def evaluate_sets(
    runtime: "StageRuntime",
    names: Sequence[str],
    check_stop: Callable[[], None] = lambda: None,
    announce: bool = False,
    before_each: Callable[[], None] = lambda: None,
) -> Iterator[tuple[str, list[Group], Metrics]]:
    """Yields each set's name, a group of `eval.samples` episodes for each of its tasks, and its score.

    Progress is shown once it has taken a while or, with `announce`, from the start.
    """
    inputs = runtime.inputs
    played: dict[str, list[Group]] = {}  # A mix's main set takes the episodes of its entries' sets.
    for name in names:
        started = time.perf_counter()
        parts = inputs.parts_of(name) or [name]
        for part in parts:
            if part not in played:
                before_each()
                played[part] = _play(runtime, part, check_stop, announce)
        groups = [group for part in parts for group in played[part]]
        score = _score(inputs, name, {part: played[part] for part in parts})
        yield name, groups, score | {"seconds": time.perf_counter() - started}


def _play(runtime: "StageRuntime", name: str, check_stop: Callable[[], None], announce: bool) -> list[Group]:
    inputs = runtime.inputs
    # The seeds depend on neither the run's seed nor the step, so every evaluation poses the same problems.
    tasks = [
        replace(task, seed=keyed_seed("eval", inputs.owner_of(name)[1], index))
        for index, task in enumerate(inputs.tasks.held_out[name])
    ]
    with runtime.terminal.progress(f"Evaluating {name}", len(tasks), announce) as show:

        def report(tasks_done: int) -> None:
            check_stop()
            show(tasks_done)

        if inputs.data.by_likelihood:
            groups = _score_by_likelihood(runtime, tasks, show)
        else:
            play, samples = EvalPlay(inputs.recipe.eval_temperature), inputs.recipe.eval.samples
            playing = runtime.player.play(tasks, samples, inputs.eval_scorer, Timers(), play)
            groups = inputs.background.run(playing, lambda: report(play.groups_done))
    fail_if_diverged(groups)
    if inputs.recipe.algorithm.needs_teacher and not any(
        one.parts for group in groups for one in group.episodes
    ):
        return _score_by_teacher(runtime, groups)
    return groups


def _score(inputs: StageInputs, name: str, parts: Mapping[str, Sequence[Group]]) -> Metrics:
    groups: list[Group] = []
    repeats = []
    for part, own_groups in parts.items():
        recipe = inputs.owner_of(part)[0].recipe
        # Without data, the rows are blank and the environment makes each problem from its seed.
        if recipe.data.train is not None:
            own = repeated_rows(inputs.tasks.held_out[part], own_groups, has_env=recipe.can_pay_itself)
            repeats += [[len(groups) + row for row in rows] for rows in own]
        groups += own_groups
    episodes = [episode for group in groups for episode in group.episodes]
    score = eval_metrics(
        episodes,
        samples=len(groups[0].episodes),
        declared_range=inputs.eval_scorer.reward_range(episodes),
        repeats=repeats,
        rows_by_value=inputs.rows_by_value[name],
    )
    if score["mean"] is None:
        raise RunFailed(f"no task of `{name}` could be scored. The first: {why_unscored(groups)}")
    return score | {
        "temperature": None if inputs.data.by_likelihood else inputs.recipe.eval_temperature,
        "by_column": "source" if inputs.parts_of(name) else recipe.eval.by,
        "basis": inputs.basis(name),
    }


def _score_by_teacher(runtime: "StageRuntime", groups: Sequence[Group]) -> list[Group]:
    """Scores the episodes of a distillation with no rewards by their mean KL from the teacher, negated."""
    episodes = [one for group in groups for one in group.episodes if one.reward is not None and one.length]
    divergences, passes = runtime.teacher_kl(episodes) if episodes else ([], 0)
    runtime.inputs.ledger.spend("evaluation", {"teacher_passes": passes})
    scored = {
        episode: replace(episode, reward=-float(kl.mean()), parts={"teacher_kl": float(kl.mean())})
        for episode, kl in zip(episodes, divergences, strict=True)
    }
    return [Group(tuple(scored.get(one, one) for one in group.episodes)) for group in groups]


def _score_by_likelihood(
    runtime: "StageRuntime", tasks: list[Task], show: Callable[[int], None]
) -> list[Group]:
    groups: list[Group] = []
    for start in range(0, len(tasks), _LIKELIHOOD_TASKS):
        show(start)
        chunk = tasks[start : start + _LIKELIHOOD_TASKS]
        written = [group.episodes for group in map(runtime.entries.demonstration, chunk)]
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
