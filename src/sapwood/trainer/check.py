"""`sapwood check`: tries a recipe without training it, and says what would go wrong and what to do."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING, TypeVar

from sapwood.config.recipe import Recipe
from sapwood.episode import Task
from sapwood.errors import BudgetReached, RunFailed
from sapwood.policies.causal import as_language_model
from sapwood.protocols import Metrics, Objective, Target
from sapwood.rollout.order import TaskOrder
from sapwood.rollout.player import Timers
from sapwood.runs.health import moved_too_far
from sapwood.runs.terminal import Terminal
from sapwood.trainer.episode_findings import episode_findings
from sapwood.trainer.estimates import TrialTimes, estimate_costs
from sapwood.trainer.findings import Finding
from sapwood.trainer.inputs import naming_stage
from sapwood.trainer.manifest import upgraded
from sapwood.trainer.probes import probe_rewards
from sapwood.trainer.resume import FolderState, check_changes
from sapwood.trainer.stages import Stages
from sapwood.trainer.trainer import check_output

if TYPE_CHECKING:
    from sapwood.trainer.runtime import StageRuntime

_TRIAL_GROUPS, _MOST_TRIAL_GROUPS = 8, 32
_FEW_HELD_OUT = 30
_LEAST_TEACHER_KL = 1e-3

T = TypeVar("T")


def check_recipe(recipe: Recipe) -> Iterator[Finding]:
    """Yields what it finds as it goes. Bad input raises, as it does in training. Nothing is written."""
    with ExitStack() as stack:
        folder = check_output(recipe)
        stages = Stages(recipe, Terminal(), stack, is_trial=True)
        if (manifest := folder.look()) and (steps := folder.lines("metrics.jsonl")):
            found = FolderState(folder.path, upgraded(manifest, folder.path))
            check_changes(found, stages.plan(manifest), steps[-1]["stage"])
            yield Finding("ok", f"{folder.path} holds this run already, so `train` will resume it.")
        for number, runtime in enumerate(stages.runtimes):
            if recipe.stages:
                name = recipe.stage_names[number] or number
                yield Finding("ok", f"Stage {name}, tried on the starting weights:")
            with naming_stage(recipe, number):
                for finding in _check_stage(runtime):
                    # Earlier stages are often there to give this one its signal.
                    is_excused = number and finding.level == "problem" and finding.text.startswith("Signal")
                    yield replace(finding, level="warning") if is_excused else finding
            runtime.close()


def _check_stage(runtime: "StageRuntime") -> Iterator[Finding]:
    inputs = runtime.inputs
    train, held_out = len(inputs.tasks.train), len(inputs.data.held_out_tasks)
    yield Finding("ok", f"Data: {train:,} tasks and {held_out:,} held out; every row is valid and fits.")
    yield from (Finding("warning", warning) for warning in inputs.warnings)
    if held_out < _FEW_HELD_OUT:
        yield Finding(
            "warning",
            f"With under {_FEW_HELD_OUT} held-out tasks, few gains can be told from noise. "
            "Give more as data.eval.",
        )
    # A larger step may fill its micro-batches further, and so take more memory.
    trial_groups = max(_TRIAL_GROUPS, min(inputs.recipe.rollout.prompts, _MOST_TRIAL_GROUPS))
    order = runtime.order(inputs.recipe.seed)
    tasks = [order.task(draw) for draw in range(trial_groups)]
    for name, weight in inputs.recipe.mix_weights.items():  # A small entry must be tried too.
        own = TaskOrder([task for task in inputs.tasks.train if task.source == name], inputs.recipe.seed)
        missing = _TRIAL_GROUPS - sum(task.source == name for task in tasks)
        tasks += map(own.task, range(missing if weight else 0))
    try:
        yield from _for_each_entry(tasks, lambda task: task, partial(_probe_findings, runtime))
        runtime.start()
        yield from (Finding("warning", notice) for notice in runtime.notices)
        is_offline = inputs.data.origin.is_offline
        yield from _offline_trial(runtime, tasks) if is_offline else _rollout_trial(runtime, tasks)
    except BudgetReached as cap:
        yield Finding("problem", f"Even a trial of {len(tasks)} groups does not fit {cap}. Raise the cap.")
    except RunFailed as error:
        yield Finding("problem", f"The run would fail: {error}")


def _for_each_entry(
    items: Sequence[T], task_of: Callable[[T], Task], find: Callable[[str | None, list[T]], Iterable[Finding]]
) -> Iterator[Finding]:
    """Yields the findings for the items of each entry of a mix, under its name, or else for all items."""
    for name in dict.fromkeys(task_of(item).source for item in items):
        for finding in find(name, [item for item in items if task_of(item).source == name]):
            yield replace(finding, text=f"{finding.text} (in mix.{name})") if name else finding


def _probe_findings(runtime: "StageRuntime", name: str | None, tasks: Sequence[Task]) -> Iterator[Finding]:
    entry = runtime.inputs.entries[name]
    # With an environment, a reward may need the one that was played, so it cannot be probed.
    if entry.recipe.env is None and not entry.data.origin.is_offline and runtime.spec.is_language_model:
        template = as_language_model(runtime.spec, "a probe").actors.template
        yield from probe_rewards(
            entry, tasks, lambda text: template.encode(template.escape_special_tokens(text))
        )


def _offline_trial(runtime: "StageRuntime", tasks: Sequence[Task]) -> Iterator[Finding]:
    """Shows one demonstration, and times an update on all of them."""
    groups = list(map(runtime.entries.demonstration, tasks))
    shown = runtime.spec.show_episode(groups[0].episodes[0])
    yield Finding("ok", "A demonstration. Only what is «marked» is trained:", shown)
    targets = runtime.algorithm.plan(groups).targets
    _update(runtime, runtime.algorithm, targets)
    seconds = _timed_update(runtime, runtime.algorithm, targets) / len(tasks)
    times = TrialTimes(len(tasks), step=seconds * runtime.recipe.rollout.prompts, group=seconds)
    yield from estimate_costs(runtime, times, episode_tokens=0)


def _rollout_trial(runtime: "StageRuntime", tasks: Sequence[Task]) -> Iterator[Finding]:
    """Plays a group of each task, reports what it sees in them, and times an update."""
    inputs, prompts = runtime.inputs, runtime.recipe.rollout.prompts
    started = time.perf_counter()
    groups = inputs.background.run(runtime.collector.groups(tasks, Timers()))
    sampling_seconds = (time.perf_counter() - started) / len(tasks)
    played = [episode for group in groups for episode in group.episodes]
    scored = [episode for episode in played if episode.reward is not None]

    yield from _for_each_entry(
        groups, lambda group: group.episodes[0].task, partial(episode_findings, runtime)
    )
    if not scored:
        return

    # The update is timed as if every group had signal. Its steps are thrown away.
    one_step = [episode for group in groups[:prompts] for episode in group.episodes if episode in scored]
    timed = one_step or scored
    targets = [
        Target(episode, (-1.0) ** index, 1 / episode.length / len(timed))
        for index, episode in enumerate(timed)
    ]
    # The first update is the one that the run would make, if these episodes give it anything to learn.
    real_targets = runtime.algorithm.plan(groups).targets
    runtime.step_size.measures_widely = True
    metrics = _update(runtime, runtime.algorithm, real_targets) if real_targets else {}
    runtime.step_size.measures_widely = False
    yield from _update_findings(runtime, metrics, fmean(episode.length for episode in scored))
    if not metrics.get("optimizer_steps"):
        metrics = _update(runtime, runtime.algorithm.for_timing(), targets)
    seconds = _timed_update(runtime, runtime.algorithm.for_timing(), targets)
    update_seconds = seconds / len(timed) * len(played) / len(groups)
    if (gap := metrics["logprob_gap"]) is not None:
        yield Finding("ok", f"Sampler and learner agree: log-probabilities differ by {gap:.1g} on average.")
    times = TrialTimes(len(tasks), step=(sampling_seconds + update_seconds) * prompts, group=sampling_seconds)
    yield from estimate_costs(runtime, times, fmean(episode.sampled for episode in scored))


def _update_findings(runtime: "StageRuntime", metrics: Metrics, episode_tokens: float) -> Iterator[Finding]:
    """Says how far the trial's update moved the policy, and how far a teacher is from it."""
    if (teacher_kl := metrics.get("teacher_kl")) is not None:
        text = f"Teacher: its KL divergence from the student is {teacher_kl:.2g} for each token."
        is_same = teacher_kl < _LEAST_TEACHER_KL
        yield (
            Finding("warning", f"{text} So it has next to nothing to teach.")
            if is_same
            else Finding("ok", text)
        )
    if (kl := metrics.get("update_kl")) is None:
        return
    if problem := moved_too_far(metrics, episode_tokens):
        yield Finding("warning", f"Step size: {problem}")
    else:
        text = f"a KL of {kl:.2g} for each episode, at a learning rate of {metrics['lr']:.2g}"
        yield Finding("ok", f"Step size: the first update moves the policy by {text}.")


def _update(runtime: "StageRuntime", objective: Objective, targets: Sequence[Target]) -> Metrics:
    return runtime.learner.update(objective, targets, runtime.learning_rates(1))


def _timed_update(runtime: "StageRuntime", objective: Objective, targets: Sequence[Target]) -> float:
    """Returns the seconds of an update.

    Make another one first. The optimizer's state is made at its end, and this one must hold that state beside
    the activations.
    """
    started = time.perf_counter()
    _update(runtime, objective, targets)
    seconds = time.perf_counter() - started
    if runtime.recipe.engine and not runtime.recipe.engine.url:  # The server must fit beside that state too.
        runtime.sampler.load(runtime.learner.weights(), 1)
    return seconds
