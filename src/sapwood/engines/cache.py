"""The KV cache of the built-in engine, in which sequences with a common prefix share its keys and values.

It is a tree of pages. A page holds consecutive tokens of one path, and a sequence that goes another way after
any of them continues on a page of its own. So sharing is exact to the token, and no operation here takes
longer for a larger cache.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import count

import numpy as np
import torch
from torch import Tensor

from sapwood.models.attention import PAGE_SIZE, Store


class _Page:
    __slots__ = ("children", "number", "parent", "start", "tokens", "users")

    def __init__(self, number: int, parent: "_Page | None", start: int) -> None:
        self.number = number  # Its place in the pools.
        self.parent = parent
        self.start = start  # The position of its first token in a sequence.
        self.tokens: list[int] = []
        self.children: dict[tuple[int, int], _Page] = {}  # By their `start` and their first token.
        self.users = 0


class CachedPath:
    """The part of the cache that one running sequence holds, which cannot be evicted until it is released."""

    def __init__(self, root: _Page) -> None:
        self.last = root
        self.length = 0
        self.numbers = np.zeros(0, np.int64)  # Of its pages, as are `starts`.
        self.starts = np.zeros(0, np.int64)

    @property
    def last_slot(self) -> int:
        """The place of its last token in the pools."""
        return self.last.number * PAGE_SIZE + self.length - 1 - self.last.start

    def slots(self) -> np.ndarray:
        counts = np.diff(self.starts, append=self.length)
        return np.repeat(self.numbers * PAGE_SIZE - self.starts, counts) + np.arange(self.length)

    @property
    def room(self) -> int:
        """How many tokens can be added without a new page."""
        is_at_end = self.last.parent is not None and self.length == self.last.start + len(self.last.tokens)
        return PAGE_SIZE - len(self.last.tokens) if is_at_end else 0


class PrefixCache:
    """`capacity` returns the most tokens to hold. It is asked whenever the cache begins to fill."""

    def __init__(self, capacity: Callable[[], int]) -> None:
        self._capacity = capacity
        self.clear()

    def clear(self) -> None:
        """Empties the cache and frees its memory, which the learner's update can then use."""
        self._root = _Page(-1, None, 0)
        self._idle: OrderedDict[_Page, None] = OrderedDict()  # Unused pages, each before its parent.
        self._layers: list[list[Tensor]] = []  # Each layer has a pool of keys and a pool of values.
        self._page_limit = 0
        self.page_count = 0  # How many pages the pools must have.

    def available_pages(self) -> int:
        """Returns how many more pages can be taken, counting those that would be evicted."""
        self._page_limit = self._page_limit or max(1, self._capacity() // PAGE_SIZE)
        return self._page_limit - self.page_count + len(self._idle)

    def new_path(self) -> CachedPath:
        return CachedPath(self._root)

    def follow(self, path: CachedPath, tokens: list[int]) -> int:
        """Extends the path by as many of `tokens` as the cache holds after it, and returns how many."""
        found = 0
        entered = []
        while found < len(tokens):
            page = path.last
            offset = path.length - page.start
            if offset < len(page.tokens) and page.tokens[offset] == tokens[found]:
                matched = _common_length(page.tokens[offset:], tokens[found : found + PAGE_SIZE])
                found += matched
                path.length += matched
            elif (child := page.children.get((path.length, tokens[found]))) is not None:
                entered.append(child)
                path.last = child
            else:
                break
        self._enter(path, entered)
        return found

    def add(self, path: CachedPath, tokens: list[int]) -> None:
        """Extends the path by tokens that `follow` did not find. It takes pages even beyond the capacity."""
        room = path.room
        path.last.tokens += tokens[:room]
        entered = []
        for first in range(room, len(tokens), PAGE_SIZE):
            page = _Page(self._take_number(), path.last, path.length + first)
            page.tokens = tokens[first : first + PAGE_SIZE]
            path.last.children[page.start, tokens[first]] = page
            path.last = page
            entered.append(page)
        path.length += len(tokens)
        self._enter(path, entered)

    def append(self, path: CachedPath, token: int) -> int | None:
        """Adds a token to the path's last page and returns its slot, if that is all that is needed.

        This is a short cut for `follow` and `add`, which serves nearly every decoded token.
        """
        page = path.last
        offset = len(page.tokens)
        if offset == PAGE_SIZE or path.length != page.start + offset or page.children:
            return None
        page.tokens.append(token)
        path.length += 1
        return page.number * PAGE_SIZE + offset

    def release(self, path: CachedPath) -> None:
        """Lets the path's pages be evicted, the last one first. Until then, they can be found again."""
        page = path.last
        while page.parent is not None:
            page.users -= 1
            if not page.users:
                self._idle[page] = None
            page = page.parent

    def _enter(self, path: CachedPath, pages: Sequence[_Page]) -> None:
        if not pages:
            return
        for page in pages:
            page.users += 1
            self._idle.pop(page, None)
        path.numbers = np.append(path.numbers, [page.number for page in pages])
        path.starts = np.append(path.starts, [page.start for page in pages])

    def _take_number(self) -> int:
        if self.available_pages() <= len(self._idle) and self._idle:
            evicted, _ = self._idle.popitem(last=False)
            assert evicted.parent is not None
            del evicted.parent.children[evicted.start, evicted.tokens[0]]
            return evicted.number
        self.page_count += 1
        return self.page_count - 1

    def writer(self, slots: Tensor) -> Store:
        """Returns a function that writes one layer's new keys and values to `slots`, and returns its pools.

        The function serves one forward pass, whose attention layers must call it in order.
        """
        layer_indices = count()

        def store(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            index = next(layer_indices)
            if index == len(self._layers):
                self._layers.append([key[:0], value[:0]])
            pools = self._layers[index]
            for side, states in enumerate((key, value)):
                if len(pools[side]) < self.page_count * PAGE_SIZE:
                    pools[side] = self._grown(pools[side])
                pools[side].index_copy_(0, slots, states)
            return pools[0], pools[1]

        return store

    def _grown(self, pool: Tensor) -> Tensor:
        pages = max(self.page_count, min(self._page_limit, self.page_count * 3 // 2))
        # Decoding reads whole pages, and masking does not hide a NaN, so the new part must hold numbers.
        grown = torch.zeros((pages * PAGE_SIZE, *pool.shape[1:]), dtype=pool.dtype, device=pool.device)
        grown[: len(pool)] = pool
        return grown


def _common_length(one: list[int], other: list[int]) -> int:
    length = min(len(one), len(other))
    if one[:length] == other[:length]:
        return length
    return next(index for index in range(length) if one[index] != other[index])
