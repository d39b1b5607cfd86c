"""Tree attention for short passes, through torch's own attention with a mask.

Consecutive tokens form a tile, and a tile gathers only the keys that one of its tokens can see. The masks and
the gathered keys are kept for the backward pass, so memory grows with the square of a sequence's length.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from sapwood.models.attention.kernel import NO_WINDOW, AttentionOptions
from sapwood.models.tree import Branch, shared_length
from sapwood.utils.transfer import to_device

_TILE_TOKENS = 128
_TILE_BRANCHES = 8
_UNSEEN = NO_WINDOW  # The distance to a hidden key.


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
    """Groups neighbouring tiles of nearly one shape, so that each group is padded and computed at once."""
    stacks: list[list[_Tile]] = []
    for tile in tiles:
        queries, keys = tile.distance.shape
        stack_queries, stack_keys = stacks[-1][0].distance.shape if stacks else (0, 1)
        if queries == stack_queries and 0.6 < keys / stack_keys < 1.6:
            stacks[-1].append(tile)
        else:
            stacks.append([tile])
    return stacks


class Tiles:
    """The tiles of one forward pass."""

    def __init__(self, branches: Sequence[Branch], device: torch.device) -> None:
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
        flat = np.concatenate([distance.ravel() for distance in distances])
        parts = to_device(flat, device).split([distance.size for distance in distances])
        self.distances = [part.view(distance.shape) for part, distance in zip(parts, distances, strict=True)]
        self.keys = to_device(np.concatenate(keys), device)
        self.key_counts = [len(slots) for slots in keys]
        self.query_counts = [len(distance) * distance.shape[1] for distance in self.distances]
        self._masks: dict[tuple[int, int, torch.dtype], list[Tensor]] = {}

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

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """The inputs and the output have the shape [tokens, heads, width]."""
        key_heads, width = key.shape[1:]
        repeats = query.shape[1] // key_heads
        outputs = []
        for q, k, v, mask in zip(
            query.split_with_sizes(self.query_counts),
            key.index_select(0, self.keys).split_with_sizes(self.key_counts),
            value.index_select(0, self.keys).split_with_sizes(self.key_counts),
            self.masks(options.window, repeats, query.dtype),
            strict=True,
        ):
            tiles = mask.shape[0]
            # Query heads that share a key head are folded into its rows, so keys are never repeated.
            q = q.reshape(tiles, -1, key_heads, repeats, width).transpose(1, 2).flatten(2, 3)
            k = k.view(tiles, -1, key_heads, k.shape[-1]).transpose(1, 2)
            v = v.view(tiles, -1, key_heads, v.shape[-1]).transpose(1, 2)
            output = nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=options.scaling)
            output = output.unflatten(2, (-1, repeats)).transpose(1, 2)
            outputs.append(output.reshape(-1, query.shape[1], v.shape[-1]))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)
