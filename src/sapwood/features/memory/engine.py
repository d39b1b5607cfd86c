"""Sampling for a memory policy. It keeps nothing between requests: each brings its memory along."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from sapwood.engines.plain_engine import PlainEngine
from sapwood.features.memory.replay import Replay


class MemoryEngine(PlainEngine):
    def _around_model(self) -> AbstractContextManager[None]:
        network: Any = self.replica.network
        if new := [draft for draft in (*self._batch, *self.waiting) if draft.memory is None]:
            for start in range(0, len(new), self.max_batch):
                replay, some = Replay(), new[start : start + self.max_batch]
                states = [replay.write(replay.start(one.request.memory), one.request.writes) for one in some]
                for draft, memory in zip(some, network.remember(replay, states).cpu().numpy(), strict=True):
                    draft.memory = memory.copy()
        memories = np.array([draft.memory for draft in self._batch])
        return network.reading(torch.as_tensor(memories, device=self.replica.device))
