"""The prefix tree of a batch, laid flat so that each distinct token appears once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


def shared_length(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differs = np.flatnonzero(a[:length] != b[:length])
    return int(differs[0]) if len(differs) else length


def sort_key(path: np.ndarray) -> bytes:
    """Paths in this order visit the tree depth first."""
    return path.astype(">u4").tobytes()


@dataclass(frozen=True)
class Branch:
    """A path from a root, as the slots of its tokens. Those from `start` on are computed now."""

    slots: np.ndarray
    start: int


@dataclass(frozen=True)
class Tree:
    tokens: np.ndarray
    branches: list[Branch]
    slots: list[np.ndarray]  # for each given path, where its tokens are

    @classmethod
    def grow(cls, paths: Sequence[np.ndarray]) -> "Tree":
        pieces, branches, size = [], [], 0
        last = last_slots = np.zeros(0, np.int64)
        slots = [last] * len(paths)
        for index in sorted(range(len(paths)), key=lambda index: sort_key(paths[index])):
            path = paths[index]
            shared = shared_length(last, path)
            new = np.arange(size, size + len(path) - shared)
            slots[index] = last_slots = np.concatenate([last_slots[:shared], new])
            last, size = path, size + len(new)
            if len(new):
                pieces.append(path[shared:])
                branches.append(Branch(last_slots, shared))
        return cls(np.concatenate(pieces).astype(np.int64), branches, slots)


def added_tokens(episodes: Sequence[Sequence[np.ndarray]]) -> list[int]:
    """At most how many tokens each episode's paths add to a tree that ends with the episode before."""
    counts: list[int] = []
    before: Sequence[np.ndarray] = []
    for paths in episodes:
        count = 0
        for index, path in enumerate(paths):
            neighbours = [*before[-1:], *before[index : index + 1], *paths[:index][-1:]]
            count += len(path) - max((shared_length(path, other) for other in neighbours), default=0)
        counts.append(count)
        before = paths
    return counts


def cut(episodes: Sequence[Sequence[np.ndarray]], budget: int, shares: int = 1) -> list[list[int]]:
    """Splits episodes into trees of at most `budget` tokens. A longer episode gets a tree of its own."""
    order = sorted(range(len(episodes)), key=lambda index: [sort_key(path) for path in episodes[index]])
    added = added_tokens([episodes[index] for index in order])
    count = shares * max(1, -(-sum(added) // (budget * shares)))
    even = sum(added) / count
    trees: list[list[int]] = []
    size = passed = 0
    for index, tokens in zip(order, added, strict=True):
        if not trees or size + tokens > budget or passed + tokens / 2 > even * len(trees):
            trees.append([])
            size = added_tokens([episodes[index]])[0]
        else:
            size += tokens
        passed += tokens
        trees[-1].append(index)
    return trees
