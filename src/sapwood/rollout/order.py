"""Decides the order in which tasks are trained on. They are shuffled anew for each epoch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from sapwood.episode import Task
from sapwood.utils.seeds import keyed_seed


@lru_cache(maxsize=2)
def _shuffle(seed: int, count: int) -> np.ndarray:
    return np.random.default_rng(seed).permutation(count)


class TaskOrder:
    """Hands out tasks in a seeded order, which a resumed run continues.

    A draw is a position in the endless sequence of shuffled epochs, counted from 0. Draws that were handed
    out but never trained on are handed out first after a resume.
    """

    def __init__(self, tasks: Sequence[Task], seed: int, state: Mapping[str, Any] | None = None) -> None:
        self._tasks = tasks
        self._seed = seed
        self._next_draw: int = state["next"] if state else 0
        self._to_redraw: list[int] = list(state["untrained"]) if state else []
        # Every draw below `_trained_up_to` has been trained on, except those in `_untrained`.
        self._trained_up_to = self._next_draw
        self._untrained = set(self._to_redraw)

    def draw(self, count: int) -> list[int]:
        """Returns the next `count` draws."""
        redrawn = self._to_redraw[:count]
        self._to_redraw = self._to_redraw[count:]
        start = self._next_draw
        self._next_draw += count - len(redrawn)
        return redrawn + list(range(start, self._next_draw))

    def task(self, draw: int) -> Task:
        """Returns the task of a draw, with a seed that belongs to that draw."""
        epoch, position = divmod(draw, len(self._tasks))
        index = _shuffle(keyed_seed(self._seed, "order", epoch), len(self._tasks))[position]
        return replace(self._tasks[index], seed=keyed_seed(self._seed, "draw", draw))

    def finish(self, draws: Sequence[int]) -> None:
        """Records that these draws have been trained on. They may finish in any order."""
        end = max(self._trained_up_to, max(draws) + 1)
        self._untrained = (self._untrained | set(range(self._trained_up_to, end))) - set(draws)
        self._trained_up_to = end

    def state(self) -> dict[str, Any]:
        """Returns what a checkpoint must save, which the constructor takes as `state`."""
        return {"next": self._trained_up_to, "untrained": sorted(self._untrained)}
