"""All of a recipe's stages, read and checked before any weights load."""

from contextlib import ExitStack
from typing import Any

from sapwood.config.recipe import Recipe
from sapwood.runs.terminal import Terminal
from sapwood.trainer import provenance
from sapwood.trainer.callbacks import load_callback
from sapwood.trainer.inputs import naming_stage, read_inputs


class Stages:
    def __init__(self, recipe: Recipe, terminal: Terminal, stack: ExitStack) -> None:
        self.inputs = read_inputs(recipe, stack)
        self.steps = [inputs.recipe.steps for inputs in self.inputs]
        self._made: dict[Any, Any] = {}  # one that several stages name is made once, and keeps its state
        self.callbacks = [list(map(self._callback, inputs.recipe.callbacks)) for inputs in self.inputs]
        self.all_callbacks = list(self._made.values())

        from sapwood.trainer.runtime import StageRuntime  # only now, since torch takes seconds to import

        self.machines: list[StageRuntime] = []
        for number, inputs in enumerate(self.inputs):
            with naming_stage(recipe, number):
                self.machines.append(StageRuntime(inputs, terminal, stack))
        # Defaults that depend on a stage's other settings cannot be written above the stages.
        self.recipe = recipe if recipe.stages else self.machines[0].recipe

    def _callback(self, entry: Any) -> Any:
        if (key := entry if isinstance(entry, str) else id(entry)) not in self._made:
            self._made[key] = load_callback(entry)
        return self._made[key]

    def manifest(self) -> dict[str, Any]:
        return provenance.new_manifest(self.inputs, self.recipe)
