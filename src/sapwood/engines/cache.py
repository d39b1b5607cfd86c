"""The KV cache of the built-in engine, in which sequences with a common prefix share its keys and values."""

from collections.abc import Iterable, Sequence
from itertools import count

import numpy as np
import torch
from torch import Tensor

from sapwood.models.attention import Store

ROOT = -1  # The parent of a sequence's first token.


class PrefixCache:
    """A trie of tokens. Each node has one slot, which holds its keys and values in every layer."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.clear()

    def clear(self) -> None:
        """Empties the cache and frees its memory, which the learner's update can then use."""
        self._children: dict[tuple[int, int], int] = {}  # Maps a parent's slot and a token to a slot.
        self._free: list[int] = []
        self._layers: list[list[Tensor]] = []  # Each layer has a pool of keys and a pool of values.
        self._size = 0
        self.planned = 0  # How many slots to allocate at once, so that growing seldom copies.

    @property
    def room(self) -> int:
        """The number of tokens that can still be added."""
        return self.capacity - len(self._children)

    def find(self, parent: int, tokens: Sequence[int]) -> list[int]:
        """Returns the slots of the longest prefix of `tokens` that is cached below the slot `parent`."""
        slots = []
        for token in tokens:
            slot = self._children.get((parent, token))
            if slot is None:
                break
            slots.append(slot)
            parent = slot
        return slots

    def add(self, parent: int, tokens: Sequence[int]) -> list[int]:
        """Allocates slots for tokens that follow the slot `parent`, and returns them."""
        slots = []
        for token in tokens:
            slot = self._free.pop() if self._free else self._size
            self._size = max(self._size, slot + 1)
            self._children[parent, token] = slot
            slots.append(slot)
            parent = slot
        return slots

    def keep_only(self, paths: Iterable[np.ndarray]) -> None:
        """Evicts every token whose slot is on none of these paths."""
        live = np.zeros(self._size, bool)
        for path in paths:
            live[path] = True
        self._children = {key: slot for key, slot in self._children.items() if live[slot]}
        self._free = np.flatnonzero(~live)[::-1].tolist()

    def writer(self, slots: Tensor) -> Store:
        """Returns a function that writes one layer's new keys and values to `slots`, and returns its pools.

        The function serves one forward pass, whose attention layers must call it in order.
        """
        layer_indices = count()

        def store(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            index = next(layer_indices)
            if index == len(self._layers):
                self._layers.append([key[:0], value[:0]])
            pools = self._layers[index]
            for side, states in enumerate((key, value)):
                allocated = pools[side].shape[0]
                if allocated < self._size:
                    size = max(self._size, min(self.capacity, max(self.planned, allocated * 3 // 2)))
                    grown = torch.empty((size, *states.shape[1:]), dtype=states.dtype, device=states.device)
                    grown[:allocated] = pools[side]
                    pools[side] = grown
                pools[side].index_copy_(0, slots, states)
            return pools[0], pools[1]

        return store
