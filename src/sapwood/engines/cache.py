"""Keys and values of every distinct token, one slot each, found again by the path that leads to it."""

from collections.abc import Iterable, Sequence
from itertools import count

import numpy as np
import torch
from torch import Tensor

from sapwood.models.attention import Store

ROOT = -1


class PrefixCache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.clear()

    def clear(self) -> None:
        """Also frees the memory, which the update can then use."""
        self._children: dict[tuple[int, int], int] = {}
        self._free: list[int] = []
        self._layers: list[list[Tensor]] = []
        self._size = 0
        self.planned = 0  # slots to allocate at once, so that growing seldom copies

    @property
    def room(self) -> int:
        return self.capacity - len(self._children)

    def find(self, parent: int, tokens: Sequence[int]) -> list[int]:
        """The slots of as many of the tokens as are cached."""
        slots = []
        for token in tokens:
            if (slot := self._children.get((parent, token))) is None:
                break
            slots.append(parent := slot)
        return slots

    def add(self, parent: int, tokens: Sequence[int]) -> list[int]:
        slots = []
        for token in tokens:
            slot = self._free.pop() if self._free else self._size
            self._size = max(self._size, slot + 1)
            self._children[parent, token] = slot
            slots.append(parent := slot)
        return slots

    def keep_only(self, paths: Iterable[np.ndarray]) -> None:
        live = np.zeros(self._size, bool)
        for path in paths:
            live[path] = True
        self._children = {key: slot for key, slot in self._children.items() if live[slot]}
        self._free = np.flatnonzero(~live)[::-1].tolist()

    def writer(self, slots: Tensor) -> Store:
        """For one forward pass, whose attention layers call it in order."""
        layers = count()

        def store(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            if (index := next(layers)) == len(self._layers):
                self._layers.append([key[:0], value[:0]])
            pools = self._layers[index]
            for side, states in enumerate((key, value)):
                if (held := pools[side].shape[0]) < self._size:
                    size = max(self._size, min(self.capacity, max(self.planned, held * 3 // 2)))
                    grown = torch.empty((size, *states.shape[1:]), dtype=states.dtype, device=states.device)
                    grown[:held] = pools[side]
                    pools[side] = grown
                pools[side].index_copy_(0, slots, states)
            return pools[0], pools[1]

        return store
