"""Tree attention for prompts and for the update, in memory that grows only in line with the tree.

In depth-first order, the queries that see a key are consecutive. So a run of keys and the queries below it
form a block that is plain causal attention, and needs no mask. Each query's blocks are then joined by their
log-sum-exp. The backward pass computes the scores again, so nothing of a block's size is kept.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sapwood.models.attention.kernel import (
    HIDDEN,
    AttentionOptions,
    is_fused,
    partial_attention,
    partial_attention_backward,
)
from sapwood.models.tree import Branch, shared_length
from sapwood.utils.transfer import all_to_device, to_device

_SHORT_RUN = 24  # Shorter runs of keys share a masked block, because a call of its own would cost more.
_MASKED_KEYS = 64
_KEPT_MASK_AREA = 1 << 16
_PIECE_AREA = 1 << 20  # The most pairs of a query and a key for which a mask or scores are held at once.


@dataclass
class _KeyRun:
    """Consecutive keys with no fork among them, and the queries that see them."""

    key: int  # The index of its first key.
    position: int  # That key's position in its sequence.
    length: int
    first_query: int  # The first query that sees its first key.
    is_new: bool  # Its tokens are queries too, so each of its keys is first seen one query later.
    end_query: int = 0  # The first query after those that see it.

    def cut_off(self, position: int) -> "_KeyRun":
        """Shortens the run to end before that position, and returns the rest."""
        kept = position - self.position
        first_query = self.first_query + kept * self.is_new
        rest = replace(
            self, key=self.key + kept, position=position, length=self.length - kept, first_query=first_query
        )
        self.length = kept
        return rest


class _Block(NamedTuple):
    queries: slice
    keys: slice
    is_causal: bool
    needs_mask: bool


def _find_runs(branches: Sequence[Branch]) -> tuple[list[_KeyRun], np.ndarray]:
    """Returns the runs in the order of their keys, and each key's slot. Neighbours share common ancestors."""
    finished: list[_KeyRun] = []
    path: list[_KeyRun] = []  # The runs of the previous branch.
    slots = []
    key_count = query_count = 0
    previous = np.zeros(0, np.int64)

    def finish_from(position: int) -> None:
        while path and path[-1].position + path[-1].length > position:
            run = path.pop() if path[-1].position >= position else path[-1].cut_off(position)
            run.end_query = query_count
            finished.append(run)

    for branch in branches:
        shared = min(shared_length(previous, branch.slots), branch.start)
        finish_from(shared)
        for begin, end, is_new in ((shared, branch.start, False), (branch.start, len(branch.slots), True)):
            last = path[-1] if path else None
            if is_new and last and last.is_new and last.key + last.length == key_count:
                last.length += end - begin  # A later turn continues the turn before.
            elif end > begin:
                path.append(_KeyRun(key_count, begin, end - begin, query_count, is_new))
            key_count += end - begin
        slots.append(branch.slots[shared:])
        query_count += len(branch.slots) - branch.start
        previous = branch.slots
    finish_from(0)
    return sorted(finished, key=lambda run: run.key), np.concatenate(slots)


def _join_runs(runs: Sequence[_KeyRun]) -> list[_Block]:
    blocks: list[_Block] = []
    is_open = False  # The last block holds short runs, and may take more.
    for run in runs:
        queries, keys = slice(run.first_query, run.end_query), slice(run.key, run.key + run.length)
        is_short = run.length < _SHORT_RUN
        if is_short and is_open and keys.stop - blocks[-1].keys.start <= _MASKED_KEYS:
            last = blocks.pop()
            queries = slice(min(last.queries.start, queries.start), max(last.queries.stop, queries.stop))
            blocks.append(_Block(queries, slice(last.keys.start, keys.stop), False, True))
        else:
            blocks.append(_Block(queries, keys, run.is_new, False))
        is_open = is_short
    return blocks


@dataclass(frozen=True)
class Visibility:
    """Which queries see each key of a pass. A key that distant branches share may be listed twice."""

    runs: list[_KeyRun]
    slots: np.ndarray  # For each key, its slot.
    key_positions: np.ndarray
    first_query: np.ndarray  # For each key, the first query that sees it.
    end_query: np.ndarray  # For each key, the first query after those that see it.
    query_positions: np.ndarray

    @property
    def is_in_order(self) -> bool:
        return np.array_equal(self.slots, np.arange(len(self.slots)))


def visibility(branches: Sequence[Branch]) -> Visibility:
    runs, slots = _find_runs(branches)
    by_run = np.array([(run.key, run.position, run.first_query, run.is_new, run.end_query) for run in runs])
    key, position, first_query, is_new, end_query = np.repeat(by_run, [run.length for run in runs], 0).T
    within = np.arange(len(slots)) - key
    query_positions = np.concatenate([np.arange(one.start, len(one.slots)) for one in branches])
    return Visibility(
        runs, slots, position + within, first_query + within * is_new, end_query, query_positions
    )


class Blocks:
    """The blocks of one forward pass."""

    def __init__(self, branches: Sequence[Branch], device: torch.device) -> None:
        seen = visibility(branches)
        self._blocks = _join_runs(seen.runs)
        self._slots = slice(len(seen.slots)) if seen.is_in_order else to_device(seen.slots, device)
        self._key_positions, self._first_query = seen.key_positions, seen.first_query
        self._query_positions = seen.query_positions
        self._longest = int(self._query_positions.max()) + 1
        columns = [seen.key_positions, seen.first_query, seen.end_query, seen.query_positions]
        self._on_device = all_to_device(columns, device)
        self._small_masks: dict[Any, Tensor] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """The inputs and the output have the shape [tokens, heads, width]."""
        if isinstance(self._slots, slice):
            key, value = key[self._slots], value[self._slots]
        else:
            key, value = key.index_select(0, self._slots), value.index_select(0, self._slots)
        return _BlockAttention.apply(query, key, value, options.sinks, self, options)

    def pieces(
        self, query: Tensor, value: Tensor, options: AttentionOptions
    ) -> Iterator[tuple[slice, slice, Tensor | None, bool]]:
        """Yields the queries, the keys, the mask and the causality of each call of the kernel."""
        needs_no_mask = options.window >= self._longest and is_fused(query, value, options)
        for block in self._blocks:
            if needs_no_mask and not block.needs_mask:
                yield block.queries, block.keys, None, block.is_causal
                continue
            key_count = block.keys.stop - block.keys.start
            step = max(1, _PIECE_AREA // min(key_count, options.window + 1024))
            for start in range(block.queries.start, block.queries.stop, step):
                queries = slice(start, min(start + step, block.queries.stop))
                # Keys that come after these queries, or lie before all their windows, are left out.
                oldest = self._query_positions[queries].min() - options.window
                may_be_seen = (self._first_query[block.keys] < queries.stop) & (
                    self._key_positions[block.keys] > oldest
                )
                if len(seen := np.flatnonzero(may_be_seen)):
                    keys = slice(block.keys.start + seen[0], block.keys.start + seen[-1] + 1)
                    yield queries, keys, self._mask(queries, keys, options.window, query.dtype), False

    def _mask(self, queries: slice, keys: slice, window: int, dtype: torch.dtype) -> Tensor:
        name = (queries.start, queries.stop, keys.start, keys.stop, window, dtype)
        if (mask := self._small_masks.get(name)) is not None:
            return mask
        key_positions, first_query, end_query, query_positions = self._on_device
        index = torch.arange(queries.start, queries.stop, device=first_query.device)[:, None]
        is_seen = (first_query[keys] <= index) & (index < end_query[keys])
        if window < self._longest:
            is_seen &= key_positions[keys] > query_positions[queries, None] - window
        mask = torch.where(is_seen, 0.0, HIDDEN).to(dtype)[None, None]
        if mask.numel() <= _KEPT_MASK_AREA:  # The next layer needs it too. Larger ones would add up.
            self._small_masks[name] = mask
        return mask


def _by_head(*tensors: Tensor) -> list[Tensor]:
    """Views [tokens, heads, ...] as [1, heads, tokens, ...]."""
    return [tensor.transpose(0, 1)[None] for tensor in tensors]


class _BlockAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        blocks: Blocks,
        options: AttentionOptions,
    ) -> Tensor:
        exact = torch.promote_types(query.dtype, torch.float32)
        output = query.new_zeros((*query.shape[:2], value.shape[-1]), dtype=exact)
        total = query.new_full(query.shape[:2], -torch.inf, dtype=exact)
        if sinks is not None:
            total[:] = sinks
        q, k, v, outputs, totals = _by_head(query, key, value, output, total)
        for queries, keys, mask, causal in blocks.pieces(query, value, options):
            part, part_total = partial_attention(
                q[:, :, queries], k[:, :, keys], v[:, :, keys], mask, causal, options
            )
            so_far = totals[:, :, queries]
            outputs[:, :, queries].lerp_(part.to(exact), torch.sigmoid(part_total - so_far)[..., None])
            so_far.copy_(torch.logaddexp(so_far, part_total))
        output = output.to(query.dtype)
        context.save_for_backward(query, key, value, sinks, output, total)
        context.blocks, context.options = blocks, options._replace(sinks=None)
        return output

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, total = context.saved_tensors
        grads = [torch.zeros(one.shape, dtype=total.dtype, device=one.device) for one in (query, key, value)]
        q, k, v, grad_output, outputs, totals = _by_head(query, key, value, grad.contiguous(), output, total)
        for queries, keys, mask, causal in context.blocks.pieces(query, value, context.options):
            inputs = (q[:, :, queries], k[:, :, keys], v[:, :, keys])
            results = (outputs[:, :, queries], totals[:, :, queries])
            parts = partial_attention_backward(
                grad_output[:, :, queries], inputs, *results, mask, causal, context.options
            )
            for whole, rows, part in zip(grads, (queries, keys, keys), parts, strict=True):
                whole[rows].add_(part[0].transpose(0, 1))
        grad_sinks = None
        if sinks is not None:
            grad_sinks = (
                -((sinks - total).exp() * (grad.to(total.dtype) * output).sum(-1)).sum(0).to(sinks.dtype)
            )
        return (*(whole.to(query.dtype) for whole in grads), grad_sinks, None, None)
