"""The order in which tasks are drawn: a fresh shuffle for each pass over the data."""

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
    """Draws are numbered. One that was handed out but never trained on is handed out first after a resume."""

    def __init__(self, tasks: Sequence[Task], seed: int, state: Mapping[str, Any] | None = None) -> None:
        self._tasks, self._seed = tasks, seed
        self._next: int = state["next"] if state else 0
        self._returned: list[int] = list(state["untrained"]) if state else []
        self._done_below, self._gaps = self._next, set(self._returned)

    def draw(self, count: int) -> list[int]:
        again, self._returned = self._returned[:count], self._returned[count:]
        start, self._next = self._next, self._next + count - len(again)
        return again + list(range(start, self._next))

    def task(self, draw: int) -> Task:
        epoch, position = divmod(draw, len(self._tasks))
        index = _shuffle(keyed_seed(self._seed, "order", epoch), len(self._tasks))[position]
        return replace(self._tasks[index], seed=keyed_seed(self._seed, "draw", draw))

    def finish(self, draws: Sequence[int]) -> None:
        end = max(self._done_below, max(draws) + 1)
        self._gaps = (self._gaps | set(range(self._done_below, end))) - set(draws)
        self._done_below = end

    def state(self) -> dict[str, Any]:
        return {"next": self._done_below, "untrained": sorted(self._gaps)}
