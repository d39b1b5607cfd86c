"""Attention on a GPU through FlexAttention, which computes its mask inside the kernel.

The host sends a few numbers for each token or page. From those, the device builds the table of the blocks
that the kernel must visit.
"""

import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental import _config as shape_config
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad

from sapwood.models.attention.blocks import visibility
from sapwood.models.attention.kernel import NO_WINDOW, AttentionOptions
from sapwood.models.attention.pages import PAGE_SIZE, PageTable
from sapwood.models.tree import Branch
from sapwood.utils.transfer import all_to_device, to_device

BLOCK = 128
_MOST_COMPILATIONS = 64
# While the sampler's thread compiles, a compiled function would raise on the learner's, and the reverse.
_COMPILER_LOCK = threading.Lock()


def _flex(
    query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, scale: float | None, paged: bool
) -> Any:
    # In decoding, a tile has few queries, and its keys must not reach into the next page. One kernel serves
    # every batch size, so that it is the one that was tested. As arguments, these would be made variables.
    paged_options = {"BLOCK_M": 16, "BLOCK_N": PAGE_SIZE, "num_warps": 4, "BACKEND": "TRITON"}
    options: Any = paged_options if paged else None
    return flex_attention(query, key, value, None, mask, scale, enable_gqa=True, kernel_options=options)


@cache
def _compiled() -> Callable[..., Any]:
    # With `fullgraph`, what cannot be compiled raises. Otherwise it would run unfused, in quadratic memory.
    return torch.compile(_flex, dynamic=True, fullgraph=True)


def kernel(
    query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, scale: float | None, paged: bool
) -> Tensor:
    """The inputs and the output have the shape [batch, heads, tokens, width]."""
    # With "duck" shapes, sizes that are equal by chance in the first call would have to stay equal.
    with (
        _COMPILER_LOCK,
        torch._dynamo.config.patch(recompile_limit=_MOST_COMPILATIONS),
        shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
    ):
        return _compiled()(query, key, value, mask, scale, paged)


def _padded_length(length: int) -> int:
    """The compiler treats a single block as a special case, so there are always at least two."""
    return max(2, -(-length // BLOCK)) * BLOCK


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Turns a table of booleans into each row's count, and its true columns first."""
    table = blocks.to(torch.int32)[None, None]
    return table.sum(-1, dtype=torch.int32), table.argsort(dim=-1, descending=True, stable=True).int()


class FlexTree:
    """A pass over a tree, in which the queries that see a key are one range."""

    def __init__(self, branches: Sequence[Branch], device: torch.device) -> None:
        seen = visibility(branches)
        self._slots = None if seen.is_in_order else to_device(seen.slots, device)
        self._key_count, self._query_count = len(seen.slots), len(seen.query_positions)
        # A key that is padding gets an empty range, and no range reaches a query that is padding.
        columns = [seen.key_positions, seen.first_query, seen.end_query, seen.query_positions]
        padded = [np.pad(one, (0, _padded_length(len(one)) - len(one))).astype(np.int32) for one in columns]
        # Each is copied, because the compiled kernel needs the tensors that it reads to be aligned and apart.
        self._columns = [column.clone() for column in all_to_device(padded, device)]
        self._masks: dict[int, BlockMask] = {}

    def mask(self, window: int) -> BlockMask:
        if window not in self._masks:
            self._masks[window] = self._build_mask(window)
        return self._masks[window]

    def _build_mask(self, window: int) -> BlockMask:
        key_positions, first_query, end_query, query_positions = self._columns
        oldest = query_positions - window  # For each query, the position just before its window.

        def is_seen(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (
                (first_query[key] <= query) & (query < end_query[key]) & (key_positions[key] > oldest[query])
            )

        first, end, position = (one.view(-1, BLOCK) for one in (first_query, end_query, key_positions))
        starts = torch.arange(0, len(oldest), BLOCK, device=oldest.device)[:, None]
        is_padding = first == end
        may_see = (first.masked_fill(is_padding, NO_WINDOW).amin(1) < starts + BLOCK) & (end.amax(1) > starts)
        may_see &= position.amax(1) > oldest.view(-1, BLOCK).amin(1, keepdim=True)
        sees_all = (first.amax(1) <= starts) & (end.amin(1) >= starts + BLOCK)
        sees_all &= position.amin(1) > oldest.view(-1, BLOCK).amax(1, keepdim=True)
        return BlockMask.from_kv_blocks(
            *_listed(may_see & ~sees_all), *_listed(sees_all), BLOCK_SIZE=BLOCK, mask_mod=is_seen
        )

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """The inputs and the output have the shape [tokens, heads, width]."""
        key, value = (
            one[: self._key_count] if self._slots is None else one.index_select(0, self._slots)
            for one in (key, value)
        )
        query, key, value = (
            pad(one, (0, 0, 0, 0, 0, _padded_length(len(one)) - len(one)))[None].transpose(1, 2)
            for one in (query, key, value)
        )
        output = kernel(query, key, value, mask=self.mask(options.window), scale=options.scaling, paged=False)
        return output[0, :, : self._query_count].transpose(0, 1)


class FlexPages:
    """A decoding pass. Each sequence is one row of the batch, and its blocks are its pages in the pool."""

    def __init__(self, table: PageTable, device: torch.device) -> None:
        assert table.page_size == PAGE_SIZE
        self._row_count = len(table.positions)
        rows = np.repeat(np.arange(self._row_count), table.page_counts)
        columns = np.arange(len(rows)) - np.repeat(
            np.cumsum(table.page_counts) - table.page_counts, table.page_counts
        )
        distances = table.positions[rows] - table.starts  # How far back each page begins.
        self._entries = all_to_device([rows, columns, table.pages, table.key_counts(), distances], device)
        self._counts = to_device(table.page_counts.astype(np.int32), device)
        self._masks: dict[tuple[int, int, int], BlockMask] = {}

    def mask(self, window: int, pool_pages: int, query_count: int = 1) -> BlockMask:
        shape = (window, pool_pages, query_count)
        if shape not in self._masks:
            self._masks[shape] = self._build_mask(*shape)
        return self._masks[shape]

    def _build_mask(self, window: int, pool_pages: int, query_count: int) -> BlockMask:
        rows, columns, pages, key_counts, distances = self._entries

        def table(places: Tensor, values: Tensor) -> Tensor:
            zeros = self._counts.new_zeros(self._row_count * pool_pages)
            return zeros.scatter_(0, rows * pool_pages + places, values.int()).view(-1, pool_pages)

        # For each sequence and page, the range of the page's keys that the sequence sees.
        first = table(pages, (distances - window + 1).clamp(min=0))
        end = table(pages, key_counts)

        def is_seen(row: Tensor, _head: Tensor, _query: Tensor, key: Tensor) -> Tensor:
            page, offset = key // PAGE_SIZE, key % PAGE_SIZE
            return (first[row, page] <= offset) & (offset < end[row, page])

        return BlockMask.from_kv_blocks(
            self._counts.view(-1, 1, 1),
            table(columns, pages).view(self._row_count, 1, 1, -1),
            BLOCK_SIZE=(BLOCK, PAGE_SIZE),
            mask_mod=is_seen,
            seq_lengths=(query_count, pool_pages * PAGE_SIZE),
            compute_q_blocks=False,  # Only a backward pass needs them.
        )

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """`key` and `value` are the whole pools. All tensors have the shape [tokens, heads, width]."""
        # Query heads that share a key head become its queries, so that each key is read once.
        query = query.contiguous().unflatten(1, (key.shape[1], -1))
        mask = self.mask(options.window, len(key) // PAGE_SIZE, query.shape[2])
        key, value = (pool[None].transpose(1, 2) for pool in (key, value))
        return kernel(query, key, value, mask=mask, scale=options.scaling, paged=True).flatten(1, 2)
