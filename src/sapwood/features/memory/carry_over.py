"""Lets a training episode begin with the memory of an earlier one, instead of an empty memory."""

import base64
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from sapwood.episode import Group, Task
from sapwood.features.memory.actor import TaskWithMemory
from sapwood.features.memory.config import BLANK, MemoryConfig
from sapwood.utils.seeds import keyed_seed


def _final_memory(group: Group) -> np.ndarray:
    """Returns the memory that the group's first episode read in its last turn."""
    turns = group.episodes[0].turns
    return turns[-1].payload.get("read", BLANK) if turns else BLANK


class MemoryCarryOver:
    """Gives each group the memory of the group at the same position in the previous step, unless it resets.

    `epoch_of` maps a step to its epoch, and `state` is what the method `state` returned for a checkpoint.
    """

    def __init__(
        self, config: MemoryConfig, epoch_of: Callable[[int], int], state: Mapping[str, Any] | None
    ) -> None:
        self._config = config
        self._epoch_of = epoch_of
        encoded = (state or {}).get("memories", ())
        self._memories = [np.frombuffer(base64.b64decode(text), "<f4") for text in encoded]

    def hand_on(self, tasks: list[Task], step: int) -> list[Task]:
        if not self._memories or self._epoch_of(step) < self._config.reset_from:
            return tasks
        tasks = list(tasks)
        for index, (task, memory) in enumerate(zip(tasks, self._memories, strict=False)):
            draw = np.random.default_rng(keyed_seed(task.seed, "reset")).random()
            if draw >= self._config.reset_probability:
                tasks[index] = TaskWithMemory(
                    task.place, task.prompt, task.answer, task.columns, task.seed, memory
                )
        return tasks

    def keep(self, groups: Sequence[Group]) -> None:
        self._memories = [_final_memory(group) for group in groups]

    def state(self) -> dict[str, Any]:
        encoded = [base64.b64encode(memory.astype("<f4").tobytes()).decode() for memory in self._memories]
        return {"memories": encoded}
