"""The prefix tree of a batch, flattened so that a prefix which sequences share is computed only once.

A path is a sequence of token ids, and a slot is the index of a token in the flattened tree.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


def shared_length(a: np.ndarray, b: np.ndarray) -> int:
    """Returns the length of the longest common prefix of two arrays."""
    length = min(len(a), len(b))
    differs = np.flatnonzero(a[:length] != b[:length])
    return int(differs[0]) if len(differs) else length


def sort_key(path: np.ndarray) -> bytes:
    """Returns a key that sorts paths in the depth-first order of their tree."""
    return path.astype(">u4").tobytes()


@dataclass(frozen=True)
class Branch:
    """A path from a root, given as the slots of its tokens. The tokens from `start` on are new to it.

    The earlier ones are computed by another branch, or are already in the cache.
    """

    slots: np.ndarray
    start: int


@dataclass(frozen=True)
class Tree:
    """A flattened prefix tree, which holds each token once for all the paths that share it."""

    tokens: np.ndarray
    branches: list[Branch]
    slots: list[np.ndarray]  # For each path that was given to `grow`, the slots of its tokens.

    @classmethod
    def grow(cls, paths: Sequence[np.ndarray]) -> "Tree":
        """Builds the tree of these paths, with its tokens in depth-first order."""
        pieces = []
        branches = []
        size = 0
        previous_path = previous_slots = np.zeros(0, np.int64)
        slots = [previous_slots] * len(paths)
        for index in sorted(range(len(paths)), key=lambda index: sort_key(paths[index])):
            path = paths[index]
            shared = shared_length(previous_path, path)
            new_slots = np.arange(size, size + len(path) - shared)
            slots[index] = np.concatenate([previous_slots[:shared], new_slots])
            if len(new_slots):
                pieces.append(path[shared:])
                branches.append(Branch(slots[index], shared))
            size += len(new_slots)
            previous_path = path
            previous_slots = slots[index]
        return cls(np.concatenate(pieces).astype(np.int64), branches, slots)


def added_tokens(episodes: Sequence[Sequence[np.ndarray]]) -> list[int]:
    """Returns, for each episode, an upper bound on the tokens that its paths add after the episode before."""
    counts: list[int] = []
    previous_paths: Sequence[np.ndarray] = []
    for paths in episodes:
        count = 0
        for index, path in enumerate(paths):
            # The likeliest to share a prefix are the previous episode's last path, its path of the same
            # turn, and this episode's path of the turn before.
            neighbours = [*previous_paths[-1:], *previous_paths[index : index + 1], *paths[:index][-1:]]
            count += len(path) - max((shared_length(path, other) for other in neighbours), default=0)
        counts.append(count)
        previous_paths = paths
    return counts


def cut(episodes: Sequence[Sequence[np.ndarray]], budget: int, shares: int = 1) -> list[list[int]]:
    """Splits episodes into trees of at most `budget` tokens, and returns the episode indices of each tree.

    It aims for trees of one size, in a number that `shares` divides. An episode that is over the budget
    gets a tree of its own.
    """
    order = sorted(range(len(episodes)), key=lambda index: [sort_key(path) for path in episodes[index]])
    added = added_tokens([episodes[index] for index in order])
    tree_count = shares * max(1, math.ceil(sum(added) / (budget * shares)))
    even_size = sum(added) / tree_count
    trees: list[list[int]] = []
    tree_size = 0
    tokens_placed = 0
    for index, tokens in zip(order, added, strict=True):
        is_over_budget = tree_size + tokens > budget
        has_even_share = tokens_placed + tokens / 2 > even_size * len(trees)
        if not trees or is_over_budget or has_even_share:
            trees.append([])
            tree_size = added_tokens([episodes[index]])[0]
        else:
            tree_size += tokens
        tokens_placed += tokens
        trees[-1].append(index)
    return trees
