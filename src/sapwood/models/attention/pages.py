"""Attention for decoding, which reads the KV cache in place.

The cache is a pool of pages. Instead of gathering each sequence's keys, this brings the queries to the pages:
each page is attended to by all the sequences that use it, in one batched call over neighbouring pages. A
sequence's results from its pages are then joined by their log-sum-exp.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sapwood.models.attention.kernel import HIDDEN, AttentionOptions, partial_attention
from sapwood.models.tree import Branch
from sapwood.utils.transfer import to_device

PAGE_SIZE = 64
_LARGEST_GAP = 4  # A call runs over this many unwanted pages in a row, to save another call.
_MOST_SPANS = 8  # Pages that lie in more spans than this are copied together instead.


@dataclass(frozen=True)
class PageTable:
    """The pages of the sequences that each decode one token. A sequence uses a beginning of each page."""

    page_size: int
    pages: np.ndarray  # The numbers of the pages, sequence after sequence.
    starts: np.ndarray  # For each of those, the position of its first token in the sequence.
    page_counts: np.ndarray  # For each sequence, how many pages it has.
    positions: np.ndarray  # For each sequence, the position of the token that it decodes.

    def as_branches(self) -> list[Branch]:
        """Returns the same sequences with a slot for each token."""
        slots = (self.pages[:, None] * self.page_size + np.arange(self.page_size))[
            np.arange(self.page_size) < self.key_counts()[:, None]
        ]
        by_sequence = np.split(slots, np.cumsum(self.positions + 1)[:-1])
        return [Branch(path, len(path) - 1) for path in by_sequence]

    def key_counts(self) -> np.ndarray:
        """Returns, for each entry of `pages`, how many of that page's keys its sequence uses."""
        ends = np.append(self.starts[1:], 0)
        ends[np.cumsum(self.page_counts) - 1] = self.positions + 1
        return ends - self.starts


class _PageSpan(NamedTuple):
    """Pages that have the same number of readers, and that one call covers."""

    pages: slice | Tensor
    page_count: int
    readers: int


class Pages:
    """The calls of one decoding pass. A seat is one reader's place at one page of one call."""

    def __init__(self, table: PageTable, device: torch.device) -> None:
        self._size = table.page_size
        rows = np.repeat(np.arange(len(table.positions)), table.page_counts)
        last_entries = np.cumsum(table.page_counts) - 1
        seats, self._spans, seat_count = _take_seats(table.pages, device)

        # For each seat: its sequence, how many of the page's keys it sees, and how far back the page begins.
        by_seat = np.zeros((3, seat_count), np.int64)
        by_seat[:, seats] = rows, table.key_counts(), table.positions[rows] - table.starts
        # For each sequence: its seats, padded with its last one, and which of them are real.
        columns = np.arange(table.page_counts.max())
        is_real = columns < table.page_counts[:, None]
        entries = np.minimum((last_entries - table.page_counts + 1)[:, None] + columns, last_entries[:, None])
        parts = [*by_seat, seats[entries].ravel(), is_real.ravel()]
        on_device = to_device(np.concatenate(parts), device).split([len(part) for part in parts])
        self._rows, self._seen, self._distance, self._seats, real = on_device
        self._padding = torch.where(real > 0, 0.0, HIDDEN).view(*is_real.shape, 1)
        self._seat_counts = [span.page_count * span.readers for span in self._spans]
        self._masks: dict[tuple[int, int, torch.dtype], list[Tensor]] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """`key` and `value` are the whole pools. All tensors have the shape [tokens, heads, width]."""
        rows, heads, width = query.shape
        key_heads = key.shape[1]
        key, value = (pool.view(-1, self._size, *pool.shape[1:]).transpose(1, 2) for pool in (key, value))
        masks = self._span_masks(options.window, heads // key_heads, query.dtype)
        by_span = query.index_select(0, self._rows).split_with_sizes(self._seat_counts)
        outputs, totals = [], []
        for (pages, count, readers), queries, mask in zip(self._spans, by_span, masks, strict=True):
            # Query heads that share a key head are folded into its rows, so that each key is read once.
            folded = queries.view(count, readers, key_heads, -1, width).transpose(1, 2).flatten(2, 3)
            output, total = partial_attention(folded, key[pages], value[pages], mask, False, options)
            outputs.append(
                output.unflatten(2, (readers, -1)).transpose(1, 2).reshape(count * readers, heads, -1)
            )
            totals.append(total.unflatten(2, (readers, -1)).transpose(1, 2).reshape(count * readers, heads))

        total = torch.cat(totals).index_select(0, self._seats).view(rows, -1, heads).add_(self._padding)
        if options.sinks is None:
            shares = total.softmax(1)
        else:
            shares = torch.cat([total, options.sinks.expand(rows, 1, heads)], 1).softmax(1)[:, :-1]
        output = torch.cat(outputs).index_select(0, self._seats).view(*shares.shape, -1)
        return (output * shares[..., None]).sum(1).to(query.dtype)

    def _span_masks(self, window: int, repeats: int, dtype: torch.dtype) -> list[Tensor]:
        if (window, repeats, dtype) not in self._masks:
            index = torch.arange(self._size, device=self._seen.device)
            is_seen = (index < self._seen[:, None]) & (index > self._distance[:, None] - window)
            mask = torch.where(is_seen, 0.0, HIDDEN).to(dtype)[:, None].expand(-1, repeats, -1)
            self._masks[window, repeats, dtype] = [
                part.reshape(span.page_count, 1, -1, self._size)
                for span, part in zip(self._spans, mask.split_with_sizes(self._seat_counts), strict=True)
            ]
        return self._masks[window, repeats, dtype]


def _take_seats(pages: np.ndarray, device: torch.device) -> tuple[np.ndarray, list[_PageSpan], int]:
    """Returns the seat of each entry of a page table, the spans, and the number of seats."""
    order = np.argsort(pages, kind="stable")
    distinct, first_entries, reader_counts = np.unique(pages[order], return_index=True, return_counts=True)
    first_seats = np.zeros(len(distinct), np.int64)
    spans = []
    seat_count = 0
    for readers in np.unique(reader_counts).tolist():
        members = np.flatnonzero(reader_counts == readers)
        groups = np.split(members, np.flatnonzero(np.diff(distinct[members]) > _LARGEST_GAP + 1) + 1)
        is_scattered = len(groups) > _MOST_SPANS
        for group in [members] if is_scattered else groups:
            numbers = distinct[group]
            places = np.arange(len(group)) if is_scattered else numbers - numbers[0]
            wanted = to_device(numbers, device) if is_scattered else slice(numbers[0], numbers[-1] + 1)
            spans.append(_PageSpan(wanted, int(places[-1]) + 1, readers))
            first_seats[group] = seat_count + places * readers
            seat_count += spans[-1].page_count * readers
    seats = np.empty(len(pages), np.int64)
    seats[order] = np.repeat(first_seats - first_entries, reader_counts) + np.arange(len(pages))
    return seats, spans, seat_count
