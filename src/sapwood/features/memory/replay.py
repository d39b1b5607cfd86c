"""Plans the writes that lead to a batch's memories. Conversations that began alike share theirs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sapwood.features.memory.slots import Slots


class State(NamedTuple):
    writes: int  # since its start
    number: int  # among the states with as many


def padded(rows: Sequence[Sequence[int]]) -> np.ndarray:
    tokens = np.zeros((len(rows), max(map(len, rows))), np.int64)
    for own, row in zip(tokens, rows, strict=True):
        own[: len(row)] = row
    return tokens


class Replay:
    def __init__(self) -> None:
        self._starts: dict[bytes, int] = {}
        self._texts: dict[tuple[int, ...], int] = {}
        self._levels: list[dict[tuple[int, int], int]] = []  # from the state before, and the text

    @property
    def size(self) -> int:
        return sum(map(len, self._texts))

    def start(self, memory: np.ndarray | None) -> State:
        values = b"" if memory is None else memory.tobytes()
        return State(0, self._starts.setdefault(values, len(self._starts)))

    def write(self, state: State, texts: Sequence[Sequence[int]]) -> State:
        for text in texts:
            if state.writes == len(self._levels):
                self._levels.append({})
            level, number = self._levels[state.writes], self._texts.setdefault(tuple(text), len(self._texts))
            state = State(state.writes + 1, level.setdefault((state.number, number), len(level)))
        return state

    def run(
        self, slots: Slots, embeddings: nn.Module, wanted: Sequence[State], device: torch.device
    ) -> Tensor:
        """In float32, since rounding would add up from write to write."""

        def picked(source: Tensor, numbers: Sequence[int]) -> Tensor:
            # Unlike indexing, it adds up its gradients in the same order every time.
            return source.index_select(0, torch.tensor(numbers, device=device))

        starts = np.zeros((len(self._starts), slots.shape.slots * slots.shape.width), np.float32)
        for row, start in zip(starts, self._starts, strict=True):
            row[: len(start) // 4] = np.frombuffer(start, np.float32)
        levels = [torch.as_tensor(starts, device=device).unflatten(1, (slots.shape.slots, -1))]
        with torch.autocast(device.type, enabled=False):
            if self._texts:
                tokens = torch.as_tensor(padded([*self._texts]), device=device)
                lengths = torch.tensor([*map(len, self._texts)], device=device)
                real = torch.arange(tokens.shape[1], device=device) < lengths[:, None]
                encoded = (*slots.write.encode(embeddings(tokens).float(), real), real)
            for level in self._levels:
                before, texts = zip(*level, strict=True)
                levels.append(
                    slots.write(picked(levels[-1], before), *(picked(one, texts) for one in encoded))
                )
        firsts = np.cumsum([0, *map(len, levels)]).tolist()
        return picked(torch.cat(levels), [firsts[state.writes] + state.number for state in wanted])
