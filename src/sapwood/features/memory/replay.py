"""Recomputes the memories that a batch reads, by replaying the writes that led to them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn


class MemoryState(NamedTuple):
    """Identifies one memory within a `Replay`, before its contents have been computed."""

    writes: int  # The number of writes since its starting memory.
    number: int  # Its index among the states with that many writes.


def padded(rows: Sequence[Sequence[int]]) -> np.ndarray:
    """Returns the rows as one array, padded on the right with zeros."""
    tokens = np.zeros((len(rows), max(map(len, rows))), np.int64)
    for padded_row, row in zip(tokens, rows, strict=True):
        padded_row[: len(row)] = row
    return tokens


def embed(
    embeddings: nn.Module, texts: Sequence[Sequence[int]], device: torch.device
) -> tuple[Tensor, Tensor]:
    """Returns the padded texts' embeddings in float32, and a mask that is False for the padding."""
    tokens = torch.as_tensor(padded(texts), device=device)
    lengths = torch.tensor([len(text) for text in texts], device=device)
    return embeddings(tokens).float(), torch.arange(tokens.shape[1], device=device) < lengths[:, None]


class Replay:
    """A plan of writes, which `start` and `write` record and `run` computes.

    Conversations that begin alike share the writes that they have in common.
    """

    def __init__(self) -> None:
        self._starts: dict[bytes, int] = {}
        self._texts: dict[tuple[int, ...], int] = {}
        # Level n holds the states after n + 1 writes. It maps the numbers of the previous state and of the
        # text that was written to the number of the new state.
        self._levels: list[dict[tuple[int, int], int]] = []

    @property
    def size(self) -> int:
        """The number of tokens in the distinct texts that are written."""
        return sum(map(len, self._texts))

    def start(self, memory: np.ndarray | None) -> MemoryState:
        """Registers a starting memory, which is blank if None, and returns its state."""
        values = b"" if memory is None else memory.tobytes()
        return MemoryState(0, self._starts.setdefault(values, len(self._starts)))

    def write(self, state: MemoryState, texts: Sequence[Sequence[int]]) -> MemoryState:
        """Plans to write the tokenized texts to `state` in order, and returns the state after the last."""
        for text in texts:
            if state.writes == len(self._levels):
                self._levels.append({})
            level = self._levels[state.writes]
            text_number = self._texts.setdefault(tuple(text), len(self._texts))
            state_number = level.setdefault((state.number, text_number), len(level))
            state = MemoryState(state.writes + 1, state_number)
        return state

    def run(
        self, slots: Any, embeddings: nn.Module, states: Sequence[MemoryState], device: torch.device
    ) -> Tensor:
        """Computes the planned writes, and returns the memory at each of `states`.

        It computes in float32, since rounding errors would add up from write to write.
        """

        def select(source: Tensor, numbers: Sequence[int]) -> Tensor:
            # Unlike indexing, `index_select` adds up its gradients in the same order every time.
            return source.index_select(0, torch.tensor(numbers, device=device))

        starts = np.zeros((len(self._starts), slots.shape.slots * slots.shape.width), np.float32)
        for row, start in zip(starts, self._starts, strict=True):
            values = np.frombuffer(start, np.float32)
            row[: len(values)] = values
        memories = [torch.as_tensor(starts, device=device).unflatten(1, (slots.shape.slots, -1))]
        with torch.autocast(device.type, enabled=False):
            if self._texts:
                embedded, is_token = embed(embeddings, list(self._texts), device)
                encoded, gates = slots.write.encode(embedded, is_token)
            for level in self._levels:
                previous, texts = zip(*level, strict=True)
                memory = select(memories[-1], previous)
                memories.append(
                    slots.write(memory, select(encoded, texts), select(gates, texts), select(is_token, texts))
                )
        offsets = np.cumsum([0, *map(len, memories)]).tolist()
        return select(torch.cat(memories), [offsets[state.writes] + state.number for state in states])
