"""Sampling through the model's own cache, for models that the tree cannot serve."""

from collections import deque
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from sapwood.engines.decoding import SequenceState, extend
from sapwood.engines.model_runner import ModelRunner

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class PlainEngine:
    """A batch holds drafts of one length, because padding would leak into a recurrent state."""

    def __init__(self, replica: ModelRunner, max_batch: int) -> None:
        self.replica, self.max_batch = replica, max_batch
        self.waiting: deque[SequenceState] = deque()
        self._batch: list[SequenceState] = []
        self._cache: dict[str, Any] = {}

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self._batch)

    def forget(self) -> None:
        self._cache = {}

    def _around_model(self) -> AbstractContextManager[None]:
        return nullcontext()

    def step(self, version: int) -> list[SequenceState]:
        if not self._batch:
            length = len(self.waiting[0].tokens)
            self._batch = [draft for draft in self.waiting if len(draft.tokens) == length][: self.max_batch]
            self.waiting = deque(draft for draft in self.waiting if draft not in self._batch)
        if max(len(draft.tokens) for draft in self._batch) - 1 == self.replica.network.rope_switch:
            self.forget()  # longrope now turns every key by its long factors
        if not self._cache:
            self._batch = [draft for draft in self._batch if not draft.done]
        # A finished draft keeps its row, since not every kind of cache can drop one.
        rows = [draft.tokens[-1:] if self._cache else draft.tokens for draft in self._batch]
        network, tokens = self.replica.network, torch.tensor(rows, device=self.replica.device)
        only_last = network.model.get_output_embeddings().register_forward_pre_hook(lambda _, x: x[0][:, -1:])
        with self.replica.computing(), only_last, self._around_model():
            output = network.model(input_ids=tokens, use_cache=True, **self._cache)
        self._cache = next(({name: output[name]} for name in _CACHE_NAMES if name in output), {})
        live = [index for index, draft in enumerate(self._batch) if not draft.done]
        drafts = [self._batch[index] for index in live]
        extend(drafts, output.logits[live, -1, : network.vocabulary].float(), version)
        if all(draft.done for draft in drafts):
            self._batch, self._cache = [], {}
        return [draft for draft in drafts if draft.done]
