"""Reads the inputs of every stage, so that a mistake in the last shows before the first has run."""

from contextlib import ExitStack

from sapwood.config.recipe import Recipe
from sapwood.data.splits import overlap_warnings
from sapwood.trainer.inputs import StageInputs, naming_stage
from sapwood.trainer.mix_inputs import MixInputs


def read_stage(recipe: Recipe, stack: ExitStack, previous: StageInputs | None = None) -> StageInputs:
    if recipe.mix:
        return MixInputs(recipe, stack, previous)
    return StageInputs(recipe, stack, next(iter(previous.entries.values())) if previous else None)


def read_inputs(recipe: Recipe, stack: ExitStack) -> list[StageInputs]:
    stages: list[StageInputs] = []
    for number, stage_recipe in enumerate(recipe.each_stage()):
        with naming_stage(recipe, number):
            inputs = read_stage(stage_recipe, stack, stages[-1] if stages else None)
        earlier_tasks = {id(one.tasks): one.tasks for stage in stages for one in stage.entries.values()}
        for entry in inputs.entries.values():
            for earlier in earlier_tasks.values():
                if entry.recipe.data.train is not None and earlier is not entry.tasks:
                    inputs.warnings += overlap_warnings(earlier.train, entry.tasks.held_out, None)
        stages.append(inputs)
    first = stages[0]
    for unit in sorted(set(first.ledger.caps) - first.ledger.metered):
        first.warnings.append(f"budget.{unit} has no effect: no judge or teacher of this recipe spends it.")
    return stages
