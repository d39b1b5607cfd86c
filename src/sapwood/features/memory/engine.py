"""Samples from a memory policy. Each request brings its memory, so the engine keeps no conversation."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from sapwood.engines.plain_engine import PlainEngine
from sapwood.features.memory.replay import Replay


class MemoryEngine(PlainEngine):
    """Updates each request's memory, and then lets the model read that memory while it samples.

    A request's payload has its `memory`, and the `writes` to apply to it. The result's payload has the
    updated memory as `read`.
    """

    def _around_model(self) -> AbstractContextManager[None]:
        """Applies the writes of new sequences, and returns a context in which the batch reads its memory."""
        network: Any = self.runner.network
        pending = [sequence for sequence in (*self._batch, *self.waiting) if "read" not in sequence.payload]
        for start in range(0, len(pending), self.max_batch):
            sequences = pending[start : start + self.max_batch]
            replay = Replay()
            payloads = [sequence.request.payload for sequence in sequences]
            states = [
                replay.write(replay.start(payload["memory"]), payload["writes"]) for payload in payloads
            ]
            updated_memories = network.remember(replay, states).cpu().numpy()
            for sequence, memory in zip(sequences, updated_memories, strict=True):
                sequence.payload["read"] = memory.copy()
        memories = np.array([sequence.payload["read"] for sequence in self._batch])
        prompts = [sequence.request.prompt for sequence in self._batch]
        return network.reading(torch.as_tensor(memories, device=self.runner.device), prompts)
