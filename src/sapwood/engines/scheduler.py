"""Decides which sequences each forward pass advances. It admits by what the cache holds now.

No room is reserved for a completion's `max_tokens`. If the cache fills up, the newest sequences go back to
the queue with their tokens and their random generators, so what they sample does not change.
"""

import math
from collections import deque

import numpy as np

from sapwood.engines.cache import PAGE_SIZE, CachedPath, PrefixCache
from sapwood.engines.decoding import SequenceState
from sapwood.models.attention import PageTable
from sapwood.models.rotary import mark
from sapwood.models.tree import Branch

_PREFILL_TOKENS = 2048  # About this many prompt tokens join the decoded ones in one forward pass.


class ForwardPass:
    """The tokens that one forward pass computes: first one for each decoding sequence, and then prompts."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.rows: dict[int, int] = {}  # Maps a cache slot to its index in `tokens`.
        self.decoding: list[CachedPath] = []
        self.branches: list[Branch] = []
        self.last_rows: list[int] = []  # For each running sequence, the row whose logits it samples from.

    def page_table(self) -> PageTable | None:
        if not self.decoding:
            return None
        return PageTable(
            PAGE_SIZE,
            pages=np.concatenate([path.numbers for path in self.decoding]),
            starts=np.concatenate([path.starts for path in self.decoding]),
            page_counts=np.array([len(path.numbers) for path in self.decoding]),
            positions=np.array([path.length - 1 for path in self.decoding]),
        )


class Scheduler:
    def __init__(self, cache: PrefixCache, max_batch: int, rope_switch: int | None = None) -> None:
        self.cache, self.max_batch, self._rope_switch = cache, max_batch, rope_switch
        self.waiting: deque[SequenceState] = deque()
        self.running: dict[SequenceState, CachedPath] = {}  # The oldest comes first.
        self._is_full = False  # The first waiting sequence did not fit, and none has ended since.

    def clear_cache(self) -> None:
        """Empties the cache. Unfinished sequences keep their tokens, and go back to be prefilled again."""
        self.waiting.extendleft(reversed(self.running))
        self.running.clear()
        self.cache.clear()
        self._is_full = False

    def schedule(self) -> ForwardPass:
        """Gives cache slots to the tokens of the next pass. Afterwards `running` holds its sequences."""
        forward_pass = ForwardPass()
        for sequence in list(self.running):
            if sequence in self.running:  # An earlier one may have needed its pages.
                self._decode(sequence, forward_pass)
        while self.waiting and len(self.running) < self.max_batch and not self._is_full:
            if not self._admit(self.waiting[0], forward_pass):
                break
            self.waiting.popleft()
        return forward_pass

    def retire(self) -> list[SequenceState]:
        """Removes and returns the sequences that the last pass has finished."""
        done = [sequence for sequence in self.running if sequence.done]
        for sequence in done:
            self.cache.release(self.running.pop(sequence))
        if self._rope_switch is not None:
            # From here on, longrope rotates every key of these by its long factors, so they start again.
            for sequence in [one for one in self.running if len(one.tokens) - 1 == self._rope_switch]:
                self._requeue(sequence)
        if done or not self.running:
            self._is_full = False
        return done

    def _decode(self, sequence: SequenceState, forward_pass: ForwardPass) -> None:
        path, rows = self.running[sequence], forward_pass.rows
        token = sequence.tokens[-1] + mark(len(sequence.tokens), self._rope_switch)
        slot = self.cache.append(path, token)
        if slot is None:
            if not self.cache.follow(path, [token]):
                if not path.room and not self._free_a_page_for(sequence):
                    return
                self.cache.add(path, [token])
            slot = path.last_slot
        if slot not in rows:  # Sequences that have sampled the same tokens so far share a row.
            rows[slot] = len(rows)
            forward_pass.tokens.append(token)
            forward_pass.decoding.append(path)
        forward_pass.last_rows.append(rows[slot])

    def _free_a_page_for(self, sequence: SequenceState) -> bool:
        """Requeues the newest sequences until a page is available. Returns False if this one had to go."""
        # A sequence that is alone may exceed the capacity, or it could never finish.
        while self.cache.available_pages() < 1 and len(self.running) > 1:
            self._is_full = True
            self._requeue(newest := next(reversed(self.running)))
            if newest is sequence:
                return False
        return True

    def _admit(self, sequence: SequenceState, forward_pass: ForwardPass) -> bool:
        offset = mark(len(sequence.tokens), self._rope_switch)
        tokens = [token + offset for token in sequence.tokens] if offset else sequence.tokens
        path = self.cache.new_path()
        start = self.cache.follow(path, tokens)
        uncached = len(tokens) - start
        if self.running:
            # Every running sequence should find one more page, or this one would soon be sent back.
            pages = math.ceil(max(0, uncached - path.room) / PAGE_SIZE) + len(self.running) + 1
            self._is_full = pages > self.cache.available_pages()
            is_pass_full = uncached and len(forward_pass.tokens) + uncached > _PREFILL_TOKENS + self.max_batch
            if self._is_full or is_pass_full:
                self.cache.release(path)
                return False
        self.cache.add(path, tokens[start:])
        self.running[sequence] = path
        rows = forward_pass.rows
        if path.last_slot not in rows:
            start = min(start, len(tokens) - 1)  # The last token may be cached, but its logits never are.
            slots = path.slots()
            forward_pass.branches.append(Branch(slots, start))
            forward_pass.tokens += tokens[start:]
            rows.update(zip(slots[start:].tolist(), range(len(rows), len(forward_pass.tokens)), strict=True))
        forward_pass.last_rows.append(rows[path.last_slot])
        return True

    def _requeue(self, sequence: SequenceState) -> None:
        self.cache.release(self.running.pop(sequence))
        self.waiting.appendleft(sequence)
