"""Continuous batching on the prefix tree: each forward pass computes only tokens that no one has yet."""

from collections import deque

import numpy as np
import torch

from sapwood.engines.cache import ROOT, PrefixCache
from sapwood.engines.decoding import SequenceState, extend
from sapwood.engines.model_runner import ModelRunner
from sapwood.models.attention import Layout
from sapwood.models.rotary import mark
from sapwood.models.tree import Branch

_PREFILL_TOKENS = 2048


class TreeEngine:
    def __init__(self, replica: ModelRunner, max_batch: int, cache_tokens: int) -> None:
        self.replica, self.max_batch = replica, max_batch
        self.cache = PrefixCache(cache_tokens)
        self.waiting: deque[SequenceState] = deque()
        self.running: dict[SequenceState, np.ndarray] = {}  # with the slots of the tokens computed so far
        self.tokens_computed = 0

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    def forget(self) -> None:
        """Empties the cache. Unfinished drafts keep their tokens, and read them again."""
        self.waiting.extendleft(reversed(self.running))
        self.running.clear()
        self.cache.clear()

    def step(self, version: int) -> list[SequenceState]:
        """One forward pass and one token for each running draft. Returns those that are done."""
        work = _ForwardPass()
        for draft in self.running:
            self._advance(draft, work)
        self._admit(work)
        device, network = self.replica.device, self.replica.network
        slots = torch.as_tensor(list(work.rows), device=device)
        layout = Layout(work.branches, device, self.cache.writer(slots))
        wanted, owners = np.unique(
            [work.rows[path[-1]] for path in self.running.values()], return_inverse=True
        )
        with self.replica.computing():
            logits = network.head(network.tree_body(np.array(work.tokens), layout)[wanted])
        extend(list(self.running), logits[owners], version)
        self.tokens_computed += len(work.tokens)
        done = [draft for draft in self.running if draft.done]
        for draft in done:
            del self.running[draft]
        # Longrope now turns every key of these by its long factors, so they start again as prompts.
        for draft in [draft for draft in self.running if len(draft.tokens) - 1 == network.rope_switch]:
            del self.running[draft]
            self.waiting.appendleft(draft)
        return done

    def _ids(self, draft: SequenceState, start: int = 0) -> list[int]:
        """The draft's tokens from `start` on, as the cache and the network know them."""
        offset = mark(len(draft.tokens), self.replica.network.rope_switch)
        return [token + offset for token in draft.tokens[start:]] if offset else draft.tokens[start:]

    def _admit(self, work: "_ForwardPass") -> None:
        """A draft starts only when its longest reply fits, so none is ever put back for lack of room."""
        promised = sum(draft.tokens_left for draft in self.running)
        while self.waiting and len(self.running) < self.max_batch:
            draft = self.waiting[0]
            ids = self._ids(draft)
            new = len(ids) - len(self.cache.find(ROOT, ids))
            if self.running and new and len(work.tokens) + new > _PREFILL_TOKENS + self.max_batch:
                break
            if promised + new + draft.tokens_left > self.cache.room:
                self.cache.keep_only(self.running.values())
                new = len(ids) - len(self.cache.find(ROOT, ids))
                if self.running and promised + new + draft.tokens_left > self.cache.room:
                    break
            self.running[self.waiting.popleft()] = np.zeros(0, np.int64)
            self._advance(draft, work)
            promised += draft.tokens_left
        self.cache.planned = self.cache.capacity - self.cache.room + promised

    def _advance(self, draft: SequenceState, work: "_ForwardPass") -> None:
        known = self.running[draft]
        parent = int(known[-1]) if len(known) else ROOT
        cached = self.cache.find(parent, self._ids(draft, len(known)))
        start = len(known) + len(cached)
        new = self.cache.add(cached[-1] if cached else parent, self._ids(draft, start))
        self.running[draft] = slots = np.concatenate([known, cached + new])
        if not new and cached[-1] not in work.rows:
            start -= 1  # its keys are cached, but the logits that follow it are not
        if start < len(slots):
            work.add(Branch(slots, start), self._ids(draft, start))


class _ForwardPass:
    def __init__(self) -> None:
        self.branches: list[Branch] = []
        self.tokens: list[int] = []
        self.rows: dict[int, int] = {}  # from slot to place in `tokens`

    def add(self, branch: Branch, tokens: list[int]) -> None:
        self.branches.append(branch)
        for slot in branch.slots[branch.start :].tolist():
            self.rows[slot] = len(self.rows)
        self.tokens += tokens
