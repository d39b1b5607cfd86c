"""The built-in engine, which does continuous batching over a prefix cache."""

from collections import deque

import numpy as np
import torch

from sapwood.engines.cache import ROOT, PrefixCache
from sapwood.engines.decoding import SequenceState, extend
from sapwood.engines.model_runner import ModelRunner
from sapwood.models.attention import Layout
from sapwood.models.rotary import mark
from sapwood.models.tree import Branch

_PREFILL_TOKENS = 2048  # About this many prompt tokens join the decoded ones in one forward pass.


class TreeEngine:
    """Generates many sequences at once. Each forward pass computes only the tokens that are not cached."""

    def __init__(self, runner: ModelRunner, max_batch: int, cache_tokens: int) -> None:
        self.runner = runner
        self.max_batch = max_batch
        self.cache = PrefixCache(cache_tokens)
        self.waiting: deque[SequenceState] = deque()
        # Each running sequence maps to the cache slots of its tokens that have been computed so far.
        self.running: dict[SequenceState, np.ndarray] = {}
        self.tokens_computed = 0

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    def clear_cache(self) -> None:
        """Empties the cache. Unfinished sequences keep their tokens, and go back to be prefilled again."""
        self.waiting.extendleft(reversed(self.running))
        self.running.clear()
        self.cache.clear()

    def step(self, version: int) -> list[SequenceState]:
        """Adds one token to each running sequence in one forward pass, and returns those that finish."""
        forward_pass = _ForwardPass()
        for sequence in self.running:
            self._advance(sequence, forward_pass)
        self._admit(forward_pass)
        device = self.runner.device
        network = self.runner.network
        slots = torch.as_tensor(list(forward_pass.rows), device=device)
        layout = Layout(forward_pass.branches, device, self.cache.writer(slots))
        # Sequences that end at the same slot, as a group's do after its prompt, share one row of logits.
        last_rows = [forward_pass.rows[path[-1]] for path in self.running.values()]
        distinct_rows, logits_row_of = np.unique(last_rows, return_inverse=True)
        with self.runner.computing():
            logits = network.head(network.tree_body(np.array(forward_pass.tokens), layout)[distinct_rows])
        extend(list(self.running), logits[logits_row_of], version)
        self.tokens_computed += len(forward_pass.tokens)
        done = [sequence for sequence in self.running if sequence.done]
        for sequence in done:
            del self.running[sequence]
        # From here on, longrope rotates every key of these by its long factors, so they are prefilled again.
        at_switch = [sequence for sequence in self.running if len(sequence.tokens) - 1 == network.rope_switch]
        for sequence in at_switch:
            del self.running[sequence]
            self.waiting.appendleft(sequence)
        return done

    def _ids(self, sequence: SequenceState, start: int = 0) -> list[int]:
        """Returns the sequence's token ids from `start` on, with the longrope mark added if it needs one."""
        offset = mark(len(sequence.tokens), self.runner.network.rope_switch)
        return [token + offset for token in sequence.tokens[start:]] if offset else sequence.tokens[start:]

    def _admit(self, forward_pass: "_ForwardPass") -> None:
        """Moves waiting sequences into the forward pass, while the batch and the cache have room.

        A sequence starts only when its longest possible completion fits, so none is ever preempted.
        """
        reserved = sum(sequence.tokens_left for sequence in self.running)
        while self.waiting and len(self.running) < self.max_batch:
            sequence = self.waiting[0]
            ids = self._ids(sequence)
            uncached = len(ids) - len(self.cache.find(ROOT, ids))
            is_pass_full = len(forward_pass.tokens) + uncached > _PREFILL_TOKENS + self.max_batch
            if self.running and uncached and is_pass_full:
                break
            if reserved + uncached + sequence.tokens_left > self.cache.room:
                self.cache.keep_only(self.running.values())
                uncached = len(ids) - len(self.cache.find(ROOT, ids))
                if self.running and reserved + uncached + sequence.tokens_left > self.cache.room:
                    break
            self.running[self.waiting.popleft()] = np.zeros(0, np.int64)
            self._advance(sequence, forward_pass)
            reserved += sequence.tokens_left
        self.cache.planned = self.cache.capacity - self.cache.room + reserved

    def _advance(self, sequence: SequenceState, forward_pass: "_ForwardPass") -> None:
        """Gives cache slots to the sequence's new tokens, and adds those to compute to the forward pass."""
        known_slots = self.running[sequence]
        parent = int(known_slots[-1]) if len(known_slots) else ROOT
        cached_slots = self.cache.find(parent, self._ids(sequence, len(known_slots)))
        start = len(known_slots) + len(cached_slots)
        new_slots = self.cache.add(cached_slots[-1] if cached_slots else parent, self._ids(sequence, start))
        slots = np.concatenate([known_slots, cached_slots + new_slots])
        self.running[sequence] = slots
        if not new_slots and cached_slots[-1] not in forward_pass.rows:
            start -= 1  # The last token's keys are cached, but the logits that follow it are not.
        if start < len(slots):
            forward_pass.add(Branch(slots, start), self._ids(sequence, start))


class _ForwardPass:
    """The tokens that one forward pass will compute, collected sequence by sequence."""

    def __init__(self) -> None:
        self.branches: list[Branch] = []
        self.tokens: list[int] = []
        self.rows: dict[int, int] = {}  # Maps a cache slot to its index in `tokens`.

    def add(self, branch: Branch, tokens: list[int]) -> None:
        self.branches.append(branch)
        for slot in branch.slots[branch.start :].tolist():
            self.rows[slot] = len(self.rows)
        self.tokens += tokens
