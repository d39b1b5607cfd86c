"""Reads and checks all of a recipe's stages before any weights load."""

from contextlib import ExitStack
from typing import Any

from sapwood.config.recipe import Recipe
from sapwood.runs.terminal import Terminal
from sapwood.trainer.all_inputs import read_inputs
from sapwood.trainer.callbacks import load_callback
from sapwood.trainer.inputs import naming_stage
from sapwood.trainer.manifest import Manifest, new_manifest
from sapwood.trainer.resume import RunPlan
from sapwood.trainer.starting_model import starting_model
from sapwood.trainer.user_data import UserData


class Stages:
    """Each stage's inputs, callbacks and runtime, in lists by the stage's number."""

    def __init__(self, recipe: Recipe, terminal: Terminal, stack: ExitStack, is_trial: bool = False) -> None:
        """If `model` names another run, its weights are copied into `out`, unless this `is_trial`."""
        self.inputs = read_inputs(recipe, stack)
        self.user_data = UserData(self.inputs)
        self._callbacks: dict[Any, Any] = {}
        self.callbacks = [list(map(self._callback, inputs.recipe.callbacks)) for inputs in self.inputs]
        self.all_callbacks = list(self._callbacks.values())

        model = starting_model(recipe, terminal, stack, keep=not is_trial)
        recipe = recipe.model_copy(update={"model": model})
        for inputs in self.inputs:
            inputs.set_model(model)

        from sapwood.trainer.runtime import StageRuntime  # Only now, since torch takes seconds to import.

        self.runtimes: list[StageRuntime] = []
        for number, inputs in enumerate(self.inputs):
            with naming_stage(recipe, number):
                runtime = StageRuntime(inputs, terminal, stack)
                runtime.prepare_algorithm()
            self.runtimes.append(runtime)
        # A default that depends on the settings of a stage or of a mix's entry cannot be recorded above it.
        self.recipe = recipe if recipe.stages or recipe.mix else self.runtimes[0].recipe

    def _callback(self, entry: Any) -> Any:
        """Makes each callback once, so that one which several stages name keeps its state."""
        key = entry if isinstance(entry, str) else id(entry)
        if key not in self._callbacks:
            self._callbacks[key] = load_callback(entry)
        return self._callbacks[key]

    def plan(self, earlier: Manifest | None) -> RunPlan:
        """Returns what the recipe asks of a folder with that manifest. This hashes the model's files."""
        changed_data = self.user_data.compare(earlier) if earlier else {}
        return RunPlan(
            manifest=new_manifest(self.inputs, self.recipe) | {"user_data": self.user_data.record()},
            changed_data=self.user_data.describe(changed_data, named=False),
            changed_data_of_files=self.user_data.describe(changed_data, named=True),
            stage_steps=[inputs.recipe.steps for inputs in self.inputs],
            last_eval=self.inputs[-1].recipe.eval,
            accept_changes=self.recipe.accept_changes,
            has_stages=bool(self.recipe.stages),
        )
