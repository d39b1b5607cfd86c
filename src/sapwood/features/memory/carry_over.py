"""Random resets: a group may begin with the memory that the group in its place left, a step before."""

import base64
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from sapwood.episode import Group, Task
from sapwood.features.memory.actor import TaskWithMemory
from sapwood.features.memory.config import BLANK, MemoryConfig
from sapwood.utils.seeds import keyed_seed


def _left_by(group: Group) -> np.ndarray:
    turns = group.episodes[0].turns
    return turns[-1].payload.get("read", BLANK) if turns else BLANK


class MemoryCarryOver:
    def __init__(
        self, config: MemoryConfig, epoch_of: Callable[[int], int], state: Mapping[str, Any] | None
    ) -> None:
        self._config, self._epoch_of = config, epoch_of
        kept = (state or {}).get("memories", ())
        self._left = [np.frombuffer(base64.b64decode(text), "<f4") for text in kept]

    def hand_on(self, tasks: list[Task], step: int) -> list[Task]:
        if not self._left or self._epoch_of(step) < self._config.reset_from:
            return tasks
        return [
            task
            if np.random.default_rng(keyed_seed(task.seed, "reset")).random() < self._config.reset_probability
            else TaskWithMemory(task.place, task.prompt, task.answer, task.columns, task.seed, memory)
            for task, memory in zip(tasks, self._left, strict=False)
        ] + [*tasks[len(self._left) :]]

    def keep(self, groups: Sequence[Group]) -> None:
        self._left = [*map(_left_by, groups)]

    def state(self) -> dict[str, Any]:
        return {"memories": [base64.b64encode(one.astype("<f4").tobytes()).decode() for one in self._left]}
