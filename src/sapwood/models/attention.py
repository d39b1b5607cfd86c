"""Attention from each token of a flat tree to its ancestors alone, for any model's attention layers.

Consecutive tokens form a tile, and a tile gathers only the keys that one of its tokens can see. So the cost
follows the depth of the tree, not its size.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from transformers import AttentionInterface

from sapwood.models.tree import Branch, shared_length

NAME = "sapwood_tree"

_TILE_TOKENS = 128
_TILE_BRANCHES = 8
_UNSEEN = np.iinfo(np.int32).max

Store = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class _Tile:
    keys: np.ndarray  # slots
    distance: np.ndarray  # from each query back to each key, or _UNSEEN

    @classmethod
    def over(cls, pieces: Sequence[Branch]) -> "_Tile":
        keys, columns, size = [], [], 0
        last = last_columns = np.zeros(0, np.int64)
        for piece in pieces:
            shared = shared_length(last, piece.slots)
            keys.append(piece.slots[shared:])
            last_columns = np.concatenate([last_columns[:shared], np.arange(size, size + len(keys[-1]))])
            columns.append(last_columns)
            last, size = piece.slots, size + len(keys[-1])
        rows = []
        for piece, own in zip(pieces, columns, strict=True):
            back = np.arange(piece.start, len(own))[:, None] - np.arange(len(own))
            rows.append(np.full((len(back), size), _UNSEEN, np.int32))
            rows[-1][:, own] = np.where(back >= 0, back, _UNSEEN)
        return cls(np.concatenate(keys), np.concatenate(rows))


def _tiles(branches: Sequence[Branch]) -> Iterator[_Tile]:
    pieces: list[Branch] = []
    room = 0
    for branch in branches:
        start = branch.start
        while start < len(branch.slots):
            if not pieces:
                # Deep tiles are longer, or gathering their ancestors would outweigh their own work.
                room = max(_TILE_TOKENS, min(start // 4, 8 * _TILE_TOKENS))
            end = min(len(branch.slots), start + room)
            pieces.append(Branch(branch.slots[:end], start))
            room, start = room - (end - start), end
            if not room or len(pieces) == _TILE_BRANCHES:
                yield _Tile.over(pieces)
                pieces = []
    if pieces:
        yield _Tile.over(pieces)


def _stacks(tiles: Iterator[_Tile]) -> list[list[_Tile]]:
    """Neighbouring tiles of nearly one shape are padded and computed together, as all are in decoding."""
    stacks: list[list[_Tile]] = []
    for tile in tiles:
        queries, keys = tile.distance.shape
        first = stacks[-1][0].distance.shape if stacks else (0, 1)
        if queries == first[0] and 0.6 < keys / first[1] < 1.6:
            stacks[-1].append(tile)
        else:
            stacks.append([tile])
    return stacks


class Layout:
    """One forward pass's plan. `store` adds the pass's keys and values to a cache, and returns the cache."""

    def __init__(self, branches: Sequence[Branch], device: torch.device, store: Store | None = None) -> None:
        self.store = store
        self.layers_seen = 0
        self.met_mask = False  # transformers makes none for this attention, so it would be the model's own
        self._stored = WeakIdKeyDictionary()
        positions = np.concatenate([np.arange(branch.start, len(branch.slots)) for branch in branches])
        self.positions = torch.as_tensor(positions, device=device)
        keys, distances = [], []
        for stack in _stacks(_tiles(branches)):
            width = max(len(tile.keys) for tile in stack)
            slots = np.empty((len(stack), width), np.int64)
            distance = np.full((len(stack), len(stack[0].distance), width), _UNSEEN, np.int32)
            for index, tile in enumerate(stack):
                slots[index] = tile.keys[0]  # padding must be a slot that holds finite numbers
                slots[index, : len(tile.keys)] = tile.keys
                distance[index, :, : len(tile.keys)] = tile.distance
            keys.append(slots.ravel())
            distances.append(distance)
        # In one transfer, since each makes the host wait for a GPU.
        joined = torch.as_tensor(np.concatenate([one.ravel() for one in distances]), device=device)
        parts = joined.split([one.size for one in distances])
        self.distances = [part.view(one.shape) for part, one in zip(parts, distances, strict=True)]
        self.keys = torch.as_tensor(np.concatenate(keys), device=device)
        self.key_counts = [len(slots) for slots in keys]
        self.query_counts = [len(distance) * distance.shape[1] for distance in self.distances]
        self._masks: dict[tuple[int, int, torch.dtype], list[Tensor]] = {}

    def with_cached(self, key: Tensor, value: Tensor, origin: Tensor | None) -> tuple[Tensor, Tensor]:
        """Layers whose keys have one `origin`, as Gemma 4's last ones do, share their part of the cache."""
        if self.store is None:
            return key, value
        if origin is None:
            return self.store(key, value)
        if origin not in self._stored:
            self._stored[origin] = self.store(key, value)
        return self._stored[origin]

    def masks(self, window: int, repeats: int, dtype: torch.dtype) -> list[Tensor]:
        if (window, repeats, dtype) not in self._masks:
            self._masks[window, repeats, dtype] = [
                torch.where(distance < window, 0.0, -torch.inf)
                .to(dtype)
                .repeat_interleave(repeats, 1)[:, None]
                for distance in self.distances
            ]
        return self._masks[window, repeats, dtype]


def window_of(module: nn.Module, given: dict[str, Any]) -> int:
    if "sliding_window" in given:
        return given["sliding_window"] or _UNSEEN
    if getattr(module, "ignores_window", False):
        return _UNSEEN
    # Some models apply their window through the mask alone.
    config: Any = getattr(module, "config", None)
    if getattr(config, "is_heterogeneous", False):
        config = config.per_layer_config[module.layer_idx]
    kinds = getattr(config, "layer_types", None)
    if kinds and kinds[module.layer_idx] != "sliding_attention":
        return _UNSEEN
    return getattr(config, "sliding_window", None) or _UNSEEN


def tree_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    layout: Layout,
    scaling: float | None = None,
    softcap: float | None = None,
    **given: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, width], and gives [1, tokens, heads, width], as transformers expects."""
    layout.met_mask |= attention_mask is not None
    origin, window = key, window_of(module, given)
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    return attend(query, key, value, layout, window, scaling, softcap, origin)[None], None


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: Layout,
    window: int,
    scaling: float | None,
    softcap: float | None = None,
    origin: Tensor | None = None,
) -> Tensor:
    """All are [tokens, heads, width]."""
    layout.layers_seen += 1
    device = query.device.type
    autocasts = torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device) if autocasts else query.dtype
    if device == "cpu" and query.requires_grad:
        dtype = torch.float32  # there, attention's backward pass is several times slower in bfloat16
    query = query.to(dtype)
    key, value = layout.with_cached(key.to(dtype), value.to(dtype), origin)
    key_heads, width = key.shape[1:]
    repeats = query.shape[1] // key_heads
    outputs = []
    for q, k, v, mask in zip(
        query.split_with_sizes(layout.query_counts),
        key.index_select(0, layout.keys).split_with_sizes(layout.key_counts),
        value.index_select(0, layout.keys).split_with_sizes(layout.key_counts),
        layout.masks(window, repeats, dtype),
        strict=True,
    ):
        tiles = mask.shape[0]
        # Query heads that share a key head are folded into its rows, so keys are never repeated.
        q = q.reshape(tiles, -1, key_heads, repeats, width).transpose(1, 2).flatten(2, 3)
        k, v = (one.view(tiles, -1, key_heads, one.shape[-1]).transpose(1, 2) for one in (k, v))
        if softcap:
            logits = torch.tanh(q @ k.mT * ((scaling or width**-0.5) / softcap)) * softcap
            output = torch.softmax(logits + mask, -1, dtype=torch.float32).to(dtype) @ v
        else:
            with torch.autocast(device, enabled=False) if autocasts else nullcontext():
                output = nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scaling)
        outputs.append(
            output.unflatten(2, (-1, repeats)).transpose(1, 2).reshape(-1, *query.shape[1:2], v.shape[-1])
        )
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


AttentionInterface.register(NAME, tree_attention)
