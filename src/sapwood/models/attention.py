"""Tree attention, in which each token of a flattened prefix tree attends only to its ancestors.

It is registered with transformers, so it works in any model's attention layers. Consecutive tokens form a
tile, and a tile gathers only the keys that one of its tokens can see. So the cost follows the depth of the
tree, not its size.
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
_UNSEEN = np.iinfo(np.int32).max  # The distance to a hidden key, and the size of an unlimited window.

# Adds one layer's new keys and values to a cache, and returns all that the cache holds for that layer.
Store = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class _Tile:
    """A run of consecutive query tokens, with the keys that any of them can see."""

    keys: np.ndarray  # The slots of the keys.
    distance: np.ndarray  # How many positions each key lies before each query, or _UNSEEN.

    @classmethod
    def over(cls, pieces: Sequence[Branch]) -> "_Tile":
        """Builds the tile of these pieces of branches. Ancestors that neighbours share are listed once."""
        keys = []
        columns_by_piece = []
        key_count = 0
        previous_slots = previous_columns = np.zeros(0, np.int64)
        for piece in pieces:
            shared = shared_length(previous_slots, piece.slots)
            new_keys = piece.slots[shared:]
            new_columns = np.arange(key_count, key_count + len(new_keys))
            columns = np.concatenate([previous_columns[:shared], new_columns])
            keys.append(new_keys)
            columns_by_piece.append(columns)
            key_count += len(new_keys)
            previous_slots = piece.slots
            previous_columns = columns
        distances = []
        for piece, columns in zip(pieces, columns_by_piece, strict=True):
            steps_back = np.arange(piece.start, len(columns))[:, None] - np.arange(len(columns))
            distance = np.full((len(steps_back), key_count), _UNSEEN, np.int32)
            distance[:, columns] = np.where(steps_back >= 0, steps_back, _UNSEEN)
            distances.append(distance)
        return cls(np.concatenate(keys), np.concatenate(distances))


def _tiles(branches: Sequence[Branch]) -> Iterator[_Tile]:
    """Cuts the tokens that a forward pass computes into tiles, in order."""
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
            room -= end - start
            start = end
            if not room or len(pieces) == _TILE_BRANCHES:
                yield _Tile.over(pieces)
                pieces = []
    if pieces:
        yield _Tile.over(pieces)


def _stacks(tiles: Iterator[_Tile]) -> list[list[_Tile]]:
    """Groups neighbouring tiles of nearly one shape, so that each group is padded and computed at once.

    In decoding, nearly all tiles have one shape.
    """
    stacks: list[list[_Tile]] = []
    for tile in tiles:
        queries, keys = tile.distance.shape
        stack_queries, stack_keys = stacks[-1][0].distance.shape if stacks else (0, 1)
        if queries == stack_queries and 0.6 < keys / stack_keys < 1.6:
            stacks[-1].append(tile)
        else:
            stacks.append([tile])
    return stacks


class Layout:
    """The plan of one forward pass over a tree: each token's position, and the keys that it attends to.

    A sampler passes `store`, which adds the new keys and values to its cache and returns the whole cache.
    """

    def __init__(self, branches: Sequence[Branch], device: torch.device, store: Store | None = None) -> None:
        self.branches = branches
        self.store = store
        # These two record what the model did, so that a caller can check that tree attention took effect.
        self.layers_seen = 0
        self.met_mask = False  # transformers makes no mask for this attention, so any is the model's own.
        self._stored = WeakIdKeyDictionary()
        positions = np.concatenate([np.arange(branch.start, len(branch.slots)) for branch in branches])
        self.positions = torch.as_tensor(positions, device=device)
        keys = []
        distances = []
        for stack in _stacks(_tiles(branches)):
            width = max(len(tile.keys) for tile in stack)
            slots = np.empty((len(stack), width), np.int64)
            distance = np.full((len(stack), len(stack[0].distance), width), _UNSEEN, np.int32)
            for index, tile in enumerate(stack):
                slots[index] = tile.keys[0]  # Padding must point at a slot that holds finite numbers.
                slots[index, : len(tile.keys)] = tile.keys
                distance[index, :, : len(tile.keys)] = tile.distance
            keys.append(slots.ravel())
            distances.append(distance)
        # The distances move in one transfer, since each transfer makes the host wait for a GPU.
        flat = np.concatenate([distance.ravel() for distance in distances])
        parts = torch.as_tensor(flat, device=device).split([distance.size for distance in distances])
        self.distances = [part.view(distance.shape) for part, distance in zip(parts, distances, strict=True)]
        self.keys = torch.as_tensor(np.concatenate(keys), device=device)
        self.key_counts = [len(slots) for slots in keys]
        self.query_counts = [len(distance) * distance.shape[1] for distance in self.distances]
        self._masks: dict[tuple[int, int, torch.dtype], list[Tensor]] = {}

    def with_cached(self, key: Tensor, value: Tensor, origin: Tensor | None) -> tuple[Tensor, Tensor]:
        """Stores a layer's new keys and values, and returns them together with the cached ones.

        `origin` is the key tensor as the model made it. Layers that pass the same one, as Gemma 4's last
        layers do, share their part of the cache.
        """
        if self.store is None:
            return key, value
        if origin is None:
            return self.store(key, value)
        if origin not in self._stored:
            self._stored[origin] = self.store(key, value)
        return self._stored[origin]

    def masks(self, window: int, repeats: int, dtype: torch.dtype) -> list[Tensor]:
        """Returns the additive attention mask of each stack of tiles.

        Each query's row is repeated `repeats` times, once for every query head that shares a key head.
        """
        if (window, repeats, dtype) not in self._masks:
            self._masks[window, repeats, dtype] = [
                torch.where(distance < window, 0.0, -torch.inf)
                .to(dtype)
                .repeat_interleave(repeats, 1)[:, None]
                for distance in self.distances
            ]
        return self._masks[window, repeats, dtype]


def window_of(module: nn.Module, arguments: dict[str, Any]) -> int:
    """Returns the size of an attention layer's sliding window, which is a huge number if it has none."""
    if "sliding_window" in arguments:
        return arguments["sliding_window"] or _UNSEEN
    if getattr(module, "ignores_window", False):
        return _UNSEEN
    # Some models apply their window through the mask alone.
    config: Any = getattr(module, "config", None)
    if getattr(config, "is_heterogeneous", False):
        config = config.per_layer_config[module.layer_idx]
    layer_types = getattr(config, "layer_types", None)
    if layer_types and layer_types[module.layer_idx] != "sliding_attention":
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
    **arguments: Any,
) -> tuple[Tensor, None]:
    """Computes tree attention behind the interface that transformers expects of an attention function.

    The inputs have the shape [1, heads, tokens, width], and the output has [1, tokens, heads, width].
    """
    layout.met_mask |= attention_mask is not None
    origin = key  # The cache recognises layers that share their keys by this tensor's identity.
    window = window_of(module, arguments)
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
    """Lets each query attend to its ancestors within `window`, following the layout's tiles.

    The inputs and the output have the shape [tokens, heads, width].
    """
    layout.layers_seen += 1
    device = query.device.type
    autocasts = torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device) if autocasts else query.dtype
    if device == "cpu" and query.requires_grad:
        # On a CPU, attention's backward pass is several times slower in bfloat16.
        dtype = torch.float32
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
        k = k.view(tiles, -1, key_heads, k.shape[-1]).transpose(1, 2)
        v = v.view(tiles, -1, key_heads, v.shape[-1]).transpose(1, 2)
        if softcap:
            logits = torch.tanh(q @ k.mT * ((scaling or width**-0.5) / softcap)) * softcap
            output = torch.softmax(logits + mask, -1, dtype=torch.float32).to(dtype) @ v
        else:
            with torch.autocast(device, enabled=False) if autocasts else nullcontext():
                output = nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scaling)
        output = output.unflatten(2, (-1, repeats)).transpose(1, 2)
        outputs.append(output.reshape(-1, query.shape[1], v.shape[-1]))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


AttentionInterface.register(NAME, tree_attention)
