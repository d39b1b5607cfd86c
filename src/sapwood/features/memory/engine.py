"""Sampling for a memory policy. It keeps nothing between requests: each brings its memory along."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from sapwood.engines.plain_engine import PlainEngine
from sapwood.features.memory.replay import Replay


class MemoryEngine(PlainEngine):
    """A request's payload has its `memory` and its `writes`. The result's has the memory that was `read`."""

    def _around_model(self) -> AbstractContextManager[None]:
        network: Any = self.replica.network
        new = [sequence for sequence in (*self._batch, *self.waiting) if "read" not in sequence.payload]
        for start in range(0, len(new), self.max_batch):
            sequences, replay = new[start : start + self.max_batch], Replay()
            payloads = [sequence.request.payload for sequence in sequences]
            states = [
                replay.write(replay.start(payload["memory"]), payload["writes"]) for payload in payloads
            ]
            written = network.remember(replay, states).cpu().numpy()
            for sequence, memory in zip(sequences, written, strict=True):
                sequence.payload["read"] = memory.copy()
        memories = np.array([sequence.payload["read"] for sequence in self._batch])
        return network.reading(torch.as_tensor(memories, device=self.replica.device))
