"""`sapwood check`: everything that can go wrong before step 1, each finding with what to do about it."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING, Any

from sapwood.config.recipe import Recipe
from sapwood.episode import Episode, Group, Task
from sapwood.errors import BudgetReached, RunFailed
from sapwood.protocols import Target
from sapwood.rollout.order import TaskOrder
from sapwood.rollout.player import Timers
from sapwood.runs.health import tool_warnings
from sapwood.runs.journal import why_unscored
from sapwood.runs.terminal import Terminal, duration
from sapwood.trainer import provenance
from sapwood.trainer.evaluation import worst_cost
from sapwood.trainer.findings import Finding
from sapwood.trainer.inputs import StageInputs, naming_stage
from sapwood.trainer.probes import probe_rewards
from sapwood.trainer.stages import Stages
from sapwood.trainer.trainer import check_folder
from sapwood.utils.ties import differ, reaches

if TYPE_CHECKING:
    from sapwood.trainer.runtime import StageRuntime

_GROUPS = 8


def check_recipe(recipe: Recipe) -> Iterator[Finding]:
    """Bad input raises, as in training. Nothing is written."""
    with ExitStack() as stack:
        folder = check_folder(recipe)
        stages = Stages(recipe, Terminal(), stack)
        if (earlier := folder.look()) and (lines := folder.lines("metrics.jsonl")):
            provenance.check_resume(earlier, stages.manifest(), stages.recipe, lines[-1]["stage"])
            yield Finding("ok", f"{folder.path} holds this run already, so `train` will resume it.")
        for number, (inputs, machine) in enumerate(zip(stages.inputs, stages.machines, strict=True)):
            if recipe.stages:
                yield Finding(
                    "ok", f"Stage {recipe.stage_names[number] or number}, tried on the starting weights:"
                )
            with naming_stage(recipe, number):
                for finding in _check_stage(inputs, machine):
                    # Earlier stages are often there to give this one its signal.
                    softened = number and finding.level == "problem" and finding.text.startswith("Signal")
                    yield Finding("warning", finding.text) if softened else finding
            machine.close()


def _check_stage(inputs: StageInputs, machine: "StageRuntime") -> Iterator[Finding]:
    held_out = sum(map(len, inputs.tasks.held_out.values()))
    yield Finding(
        "ok",
        f"Data: {len(inputs.tasks.train):,} tasks and {held_out:,} held out; every row is valid and fits.",
    )
    yield from (Finding("warning", warning) for warning in inputs.warnings)
    if held_out < 30:
        yield Finding(
            "warning",
            "With under 30 held-out tasks, few gains can be told from noise. Give more as data.eval.",
        )
    order = TaskOrder(inputs.tasks.train, inputs.recipe.seed)
    tasks = [order.task(draw) for draw in range(_GROUPS)]
    try:
        # With an environment, a reward may need the one that was played.
        if inputs.recipe.env is None and not inputs.is_offline:
            yield from probe_rewards(inputs, tasks, partial(_encode, machine))
        machine.start()
        yield from (Finding("warning", notice) for notice in machine.notices)
        yield from (_supervised_trial if inputs.is_offline else _trial)(inputs, machine, tasks)
    except BudgetReached as cap:
        yield Finding("problem", f"Even a trial of {_GROUPS} groups does not fit {cap}. Raise the cap.")
    except RunFailed as error:
        yield Finding("problem", f"The run would fail: {error}")


def _supervised_trial(
    inputs: StageInputs, machine: "StageRuntime", tasks: Sequence[Task]
) -> Iterator[Finding]:
    groups = [machine.language.demonstrator.group(task) for task in tasks]
    yield Finding(
        "ok", "A demonstration. Only what is «marked» is trained:", machine.kind.pieces(groups[0].episodes[0])
    )
    started = time.perf_counter()
    machine.learner.update(machine.objective, machine.objective.plan(groups).targets, 1.0)
    seconds = (time.perf_counter() - started) / len(tasks)
    yield from _estimates(inputs, machine, seconds * machine.recipe.rollout.prompts, seconds, 0)


def _encode(machine: "StageRuntime", text: str) -> list[int]:
    template = machine.language.chat.template
    return template.encode(template.protect(text))


def _trial(inputs: StageInputs, machine: "StageRuntime", tasks: Sequence[Task]) -> Iterator[Finding]:
    rollout = machine.recipe.rollout
    started = time.perf_counter()
    groups = inputs.background.run(machine.collector.groups(tasks, Timers()))
    sampling = (time.perf_counter() - started) / len(tasks)
    scored = [episode for group in groups for episode in group.episodes if episode.reward is not None]
    played = [episode for group in groups for episode in group.episodes]
    if failed := [episode for episode in played if "teacher" in episode.notes]:
        yield Finding(
            "problem", f"The teacher failed at {failed[0].task.place}: {failed[0].notes['teacher']}"
        )
    if len(scored) < len(played):
        level: Any = "warning" if scored else "problem"
        yield Finding(
            level,
            f"Only {len(scored)} of {len(played)} episodes were scored. Mend this: {why_unscored(groups)}",
        )
    if calls := sum(episode.tool_calls for episode in played):
        failures = sum(len(episode.failed_calls) for episode in played)
        syntax = machine.language.chat.format.syntax
        form = syntax.name if syntax else "read by the tokenizer"
        yield Finding("ok", f"Tools: {failures} of {calls} calls failed. Their form is: {form}.")
    elif any(episode.tools for episode in played):
        yield Finding("warning", "No episode called a tool. Ask for it in the prompt, or add an example.")
    yield from (Finding("warning", text) for _, text in tool_warnings(played))
    for name, count in Counter(name for episode in played for name in episode.missing_rewards).items():
        yield Finding("warning", f"Reward `{name}` gave no number for {count} of {len(played)} episodes.")
    if not scored:
        return
    example = max(scored, key=lambda episode: (episode.reward, len(episode.turns)))
    yield Finding(
        "ok",
        f"An episode with reward {example.reward:.3g}. Only what is «marked» is trained:",
        machine.kind.pieces(example),
    )
    # With a critic, an attempt is compared with all others.
    compared = groups if machine.recipe.algorithm.name != "ppo" else [Group(tuple(scored))] * len(groups)
    if (least := machine.recipe.algorithm.min_reward) is None:
        yield from _signal(compared, scored)
        yield from _silent_rewards(compared, inputs.scorer.rewards)
    else:
        yield _screening(scored, least)

    # Timed as if every group had signal. The step that it takes is thrown away.
    some = [
        episode for group in groups[: rollout.prompts] for episode in group.episodes if episode in scored
    ] or scored
    targets = [
        Target(episode, (-1.0) ** index, 1 / episode.length / len(some)) for index, episode in enumerate(some)
    ]
    started = time.perf_counter()
    from sapwood.algorithms.sft import Supervised  # imports torch

    is_dpo = machine.recipe.algorithm.name == "dpo"  # whose targets are pairs
    update = machine.learner.update(Supervised(1) if is_dpo else machine.objective, targets, 1.0)
    updating = (time.perf_counter() - started) * len(played) / len(groups) / len(some)
    if (gap := update["logprob_gap"]) is not None:
        yield Finding("ok", f"Sampler and learner agree: log-probabilities differ by {gap:.1g} on average.")
    yield from _estimates(
        inputs, machine, (sampling + updating) * rollout.prompts, sampling, fmean(e.sampled for e in scored)
    )


def _screening(scored: Sequence[Episode], least: float) -> Finding:
    kept = sum(reaches(episode.reward, least) for episode in scored)
    text = f"Signal: {kept} of {len(scored)} episodes reach algorithm.min_reward."
    return Finding("ok", text) if kept else Finding("problem", f"{text} Lower it, or add a `demonstration`.")


def _signal(groups: Sequence[Group], scored: Sequence[Episode]) -> Iterator[Finding]:
    useful = sum(group.has_signal for group in groups)
    mean = fmean(episode.reward or 0 for episode in scored)
    text = (
        f"Signal: {useful} of {len(groups)} groups ({useful / len(groups):.0%}) have attempts that differ in "
        f"reward; the mean is {mean:.3g}."
    )
    advice = (
        " Add examples to the prompt, give partial credit, change how hard the tasks are, or raise "
        "rollout.group_size."
    )
    yield Finding("ok", text) if useful > 1 else Finding("warning" if useful else "problem", text + advice)
    if (cut := fmean(episode.stop in ("length", "context") for episode in scored)) > 0.5:
        yield Finding(
            "warning", f"{cut:.0%} of replies are cut off. Raise rollout.max_tokens, or ask for less."
        )


def _silent_rewards(groups: Sequence[Group], names: Iterable[str]) -> Iterator[Finding]:
    """A length penalty gives most groups a signal, and would hide that the task itself gives none."""
    for name in names if any(group.has_signal for group in groups) else ():
        values = [[episode.parts.get(name) for episode in group.episodes] for group in groups]
        if any(value is not None for own in values for value in own) and not any(map(differ, values)):
            yield Finding(
                "warning",
                f"None of that signal is from `{name}`, which scored the attempts of each group alike. "
                "If it is the reward that matters, add examples to the prompt, or use easier tasks.",
            )


def _estimates(
    inputs: StageInputs, machine: "StageRuntime", step_seconds: float, group_seconds: float, length: float
) -> Iterator[Finding]:
    recipe, device = machine.recipe, machine.facts["device"]
    held_out = sum(map(len, inputs.tasks.held_out.values()))
    evaluations = 2 + (recipe.steps // recipe.eval.every if recipe.eval.every else 0)
    total = recipe.steps * step_seconds + evaluations * held_out * group_seconds / 2
    yield Finding(
        "ok",
        f"Time: about {step_seconds:.2g} s a step, and {duration(total)} in all, "
        "if replies keep their length.",
    )
    peak, room = machine.learner.memory()
    text = f"Memory: a trial step peaked at {peak / 1e9:.1f} GB of {room / 1e9:.0f} GB on {device}."
    advice = " Lower update.pack_tokens, set update.activation_checkpointing, or use [lora]."
    yield Finding("ok", text) if peak < 0.8 * room else Finding("warning", text + advice)
    episodes = recipe.steps * recipe.rollout.prompts * recipe.rollout.group_size + evaluations * held_out
    needs = {"sampled_tokens": episodes * length, "minutes": total / 60}
    last = worst_cost(inputs, machine.player.longest_episode)
    for unit, cap in inputs.ledger.caps.items():
        trial = inputs.ledger.account.spent[unit] / (_GROUPS * recipe.rollout.group_size)
        if 2 * last.get(unit, 0) > cap:
            yield Finding(
                "problem", f"budget.{unit} cannot cover two evaluations. Raise it, or lower data.eval_limit."
            )
        elif (need := needs.get(unit, trial * episodes)) > cap:
            yield Finding(
                "warning",
                f"The run needs about {need:.3g} {unit}, so the cap of {cap:g} will end it early. "
                "Raise it, or lower `steps`.",
            )
