"""The fallback engine for models that cannot run on a prefix tree. It samples with the model's own cache."""

from collections import deque
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from sapwood.engines.decoding import SequenceState, extend
from sapwood.engines.model_runner import ModelRunner

# Model families return their cache, and take it back, under one of these names.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class PlainEngine:
    """Generates one batch at a time, to its end.

    All sequences in a batch have the same length, because padding would leak into a recurrent state.
    """

    def __init__(self, runner: ModelRunner, max_batch: int) -> None:
        self.runner = runner
        self.max_batch = max_batch
        self.waiting: deque[SequenceState] = deque()
        self._batch: list[SequenceState] = []
        self._cache: dict[str, Any] = {}

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self._batch)

    def clear_cache(self) -> None:
        """Drops the cache, so that the next step reads the unfinished sequences again from their start."""
        self._cache = {}

    def _around_model(self) -> AbstractContextManager[None]:
        """Returns a context in which each forward pass runs. A subclass can install hooks with it."""
        return nullcontext()

    def step(self, version: int) -> list[SequenceState]:
        """Samples one token for each sequence of the batch, and returns the sequences that have finished."""
        network = self.runner.network
        if not self._batch:
            self._start_batch()
        if max(len(sequence.tokens) for sequence in self._batch) - 1 == network.rope_switch:
            self.clear_cache()  # From here on, longrope rotates every key by its long factors.
        if self._cache:
            # A finished sequence keeps its row, since not every type of cache can drop one.
            rows = [sequence.tokens[-1:] for sequence in self._batch]
        else:
            self._batch = [sequence for sequence in self._batch if not sequence.done]
            rows = [sequence.tokens for sequence in self._batch]
        tokens = torch.tensor(rows, device=self.runner.device)
        head = network.model.get_output_embeddings()
        only_last_position = head.register_forward_pre_hook(lambda _, inputs: inputs[0][:, -1:])
        with self.runner.computing(), only_last_position, self._around_model():
            output = network.model(input_ids=tokens, use_cache=True, **self._cache)
        cache_name = next((name for name in _CACHE_NAMES if name in output), None)
        self._cache = {cache_name: output[cache_name]} if cache_name else {}
        live_rows = [row for row, sequence in enumerate(self._batch) if not sequence.done]
        sequences = [self._batch[row] for row in live_rows]
        extend(sequences, output.logits[live_rows, -1, : network.vocabulary].float(), version)
        if all(sequence.done for sequence in sequences):
            self._batch = []
            self._cache = {}
        return [sequence for sequence in sequences if sequence.done]

    def _start_batch(self) -> None:
        """Takes the first waiting sequence, and as many others of its length as a batch can hold."""
        length = len(self.waiting[0].tokens)
        same_length = [sequence for sequence in self.waiting if len(sequence.tokens) == length]
        self._batch = same_length[: self.max_batch]
        self.waiting = deque(sequence for sequence in self.waiting if sequence not in self._batch)
