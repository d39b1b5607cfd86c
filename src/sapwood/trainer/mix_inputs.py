"""Joins the inputs of a `[[mix]]`'s entries into those of one stage."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from sapwood.config.recipe import Recipe
from sapwood.data.splits import overlap_warnings
from sapwood.data.tasks import TaskSets
from sapwood.episode import Task
from sapwood.errors import BadInput
from sapwood.rewards.mix import MixScorer
from sapwood.rollout.stage_data import StageData
from sapwood.runs.hashes import hash_value
from sapwood.runs.journal import MAIN_SET
from sapwood.trainer.inputs import StageInputs, naming
from sapwood.trainer.task_sets import have_same_tasks


@dataclass(frozen=True)
class _MixData(StageData):
    @property
    def held_out_tasks(self) -> list[Task]:
        """The main set only gathers the entries' own, so it is left out."""
        return [task for name, tasks in self.tasks.held_out.items() if name != MAIN_SET for task in tasks]


class MixInputs(StageInputs):
    """Each entry has a held-out set under its own name, and the main set holds all of those."""

    def __init__(self, recipe: Recipe, stack: ExitStack, previous: StageInputs | None = None) -> None:
        known = list(previous.entries.values()) if previous else []
        self._entries: dict[str | None, StageInputs] = {}
        for name, own in recipe.each_entry().items():
            # Rows from an iterator can be read only once, so entries with the same data share their tasks.
            earlier = next((one for one in known if have_same_tasks(one.recipe, own)), None)
            with naming(f"mix.{name}"):
                self._entries[name] = StageInputs(own, stack, earlier or next(iter(known), None))
            known.append(self._entries[name])
        first = next(iter(self._entries.values()))
        for name, one in self._entries.items():
            if (one.data.origin, one.data.by_likelihood) != (first.data.origin, first.data.by_likelihood):
                raise BadInput(
                    f"mix.{name}: the entries must all be played or all be read from their rows, and all be "
                    "scored by rewards or all by likelihood"
                )

        self.background, self.ledger = first.background, first.ledger
        self.scorer = MixScorer({name: one.scorer for name, one in self._entries.items()})
        self.eval_scorer = MixScorer({name: one.eval_scorer for name, one in self._entries.items()})
        self.brancher = self.program = None
        self._join_tasks(recipe)
        self.data = replace(_MixData(**vars(first.data)), tasks=self.tasks)
        self.recipe = self._with_steps(recipe)
        self.warnings = [f"mix.{name}: {text}" for name, one in self.entries.items() for text in one.warnings]
        for name, one in self._entries.items():
            others = [other.tasks for other in self._entries.values() if other.tasks is not one.tasks]
            overlaps = overlap_warnings(
                [task for own in others for task in own.train], one.tasks.held_out, None
            )
            self.warnings += [f"mix.{name}: {text}" for text in overlaps]

    def _join_tasks(self, recipe: Recipe) -> None:
        train: list[Task] = []
        held_out: dict[str, list[Task]] = {}
        self._sets: dict[str, tuple[StageInputs, str]] = {}
        self.rows_by_value = {}
        for name, weight in recipe.mix_weights.items():
            entry = self._entries[name]
            train += _of_entry(name, entry.tasks.train) if weight else []
            for own_name, tasks in entry.tasks.held_out.items():
                set_name = name if own_name == MAIN_SET else f"{name}.{own_name}"
                held_out[set_name] = _of_entry(name, tasks)
                self._sets[set_name] = (entry, own_name)
                self.rows_by_value[set_name] = entry.rows_by_value[own_name]
        if gathered := [task for name in self._entries if name in held_out for task in held_out[name]]:
            held_out[MAIN_SET] = gathered
            self.rows_by_value[MAIN_SET] = {
                name: [row for row, task in enumerate(gathered) if task.source == name]
                for name in self.parts_of(MAIN_SET)
            }
        self.tasks = TaskSets(train, held_out, [])

    @property
    def entries(self) -> dict[str | None, StageInputs]:
        return self._entries

    def parts_of(self, name: str) -> list[str]:
        return [own for own in self._sets if own in self._entries] if name == MAIN_SET else []

    def owner_of(self, name: str) -> tuple[StageInputs, str]:
        return self._sets[name]

    def basis(self, name: str) -> str:
        if parts := self.parts_of(name):
            return hash_value([[part, self.basis(part)] for part in parts])
        entry, own_name = self._sets[name]
        return entry.basis(own_name)


def _of_entry(name: str, tasks: Sequence[Task]) -> list[Task]:
    return [replace(task, place=f"{name}: {task.place}", source=name) for task in tasks]
