"""Estimates a stage's time, memory and spending from the trial that `sapwood check` has made."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import psutil

from sapwood.runs.terminal import duration
from sapwood.trainer.evaluation import worst_cost
from sapwood.trainer.findings import Finding

if TYPE_CHECKING:
    from sapwood.trainer.runtime import StageRuntime


@dataclass(frozen=True)
class TrialTimes:
    groups: int  # How many groups the trial had.
    step: float  # The seconds that a whole step would take.
    group: float  # The seconds that one group took to sample.


def _export_bytes(runtime: "StageRuntime") -> int:
    """Returns the host memory in use while the export is written and loaded again. No trial does that."""
    from sapwood.utils.hardware import return_free_memory  # This imports torch.

    return_free_memory()
    lora = runtime.recipe.lora
    per_weight = 6 if lora and lora.quantize else 4  # A float32 copy, and for QLoRA the original layers.
    return psutil.Process().memory_info().rss + per_weight * runtime.facts.get("parameters", 0)


def estimate_costs(runtime: "StageRuntime", times: TrialTimes, episode_tokens: float) -> Iterator[Finding]:
    """`episode_tokens` is the mean number of tokens that an episode of the trial sampled."""
    recipe, ledger = runtime.recipe, runtime.inputs.ledger
    evaluations = 2 + (recipe.steps // recipe.eval.every if recipe.eval.every else 0)
    samples = 1 if runtime.inputs.data.by_likelihood else recipe.eval.samples
    eval_tasks = evaluations * len(runtime.inputs.data.held_out_tasks)
    eval_episodes = eval_tasks * samples
    # A single rollout takes about half as long as a group, most of which goes on the prompt.
    task_seconds = times.group * (1 + (samples - 1) / max(1, recipe.rollout.group_size - 1)) / 2
    seconds = recipe.steps * times.step + eval_tasks * task_seconds
    yield Finding(
        "ok",
        f"Time: about {times.step:.2g} s a step, and {duration(seconds)} in all, "
        "if replies keep their length.",
    )

    device = runtime.facts["device"]
    peak, size = runtime.learner.memory()
    advice = " Lower update.pack_tokens, set update.activation_checkpointing, or use [lora]."
    if device == "cpu" and recipe.cluster is None and (for_export := _export_bytes(runtime)) > peak:
        peak, advice = for_export, " That is for the export, so the checkpoints would be saved before it."
    text = f"Memory: a run will peak at about {peak / 1e9:.1f} GB of {size / 1e9:.0f} GB on {device}."
    yield Finding("ok", text) if peak < 0.8 * size else Finding("warning", text + advice)

    episodes = recipe.steps * recipe.rollout.prompts * recipe.rollout.group_size + eval_episodes
    known_needs = {"sampled_tokens": episodes * episode_tokens, "minutes": seconds / 60}
    one_evaluation = worst_cost(runtime.inputs, runtime.player.longest_episode)
    for unit, cap in ledger.caps.items():
        per_episode = ledger.account.spent[unit] / (times.groups * recipe.rollout.group_size)
        need = known_needs.get(unit, per_episode * episodes)
        if 2 * one_evaluation.get(unit, 0) > cap:
            yield Finding(
                "problem",
                f"budget.{unit} cannot cover two evaluations. Raise it, or lower data.eval_limit"
                f"{' or eval.samples' if samples > 1 else ''}.",
            )
        elif need > cap:
            yield Finding(
                "warning",
                f"The run needs about {need:.3g} {unit}, so the cap of {cap:g} will end it early. "
                "Raise it, or lower `steps`.",
            )
