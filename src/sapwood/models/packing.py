"""Divides a step's episodes among micro-batches, so that long prompts are computed once."""

from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from sapwood.models.tree import added_tokens, cut, shared_length, sort_key

# A forward and a backward pass of its own cost about as much as this many tokens, so fewer are not saved.
_PASS_COST = 256

Paths = Sequence[np.ndarray]


class Packing(NamedTuple):
    """Micro-batches, as lists of episode indices, whose first `prefix_length` tokens are computed once."""

    prefix_length: int
    batches: list[list[int]]


class _Choice(NamedTuple):
    packings: list[Packing]
    loose: list[int]  # The episodes that are in none of those, and go into ordinary micro-batches.


def pack_episodes(
    episodes: Sequence[Paths], prompts: Sequence[np.ndarray], budget: int, shares: int, can_carry: bool
) -> list[Packing]:
    """Returns the packings with the fewest tokens to compute.

    `prompts` has, for each episode, the tokens with which all its paths begin and which predict no action. A
    micro-batch has at most `budget` tokens or, after a long prompt, a quarter of that and the prompt. Without
    `can_carry`, keys cannot be carried between passes, so each micro-batch computes its prompt itself.
    """
    packer = _Packer(episodes, prompts, budget, can_carry)
    choice = packer.best(sorted(range(len(episodes)), key=lambda index: sort_key(prompts[index])))
    loose = [Packing(0, packer.cut(choice.loose, 0, budget, shares))] if choice.loose else []
    return choice.packings + loose


class _Packer:
    def __init__(
        self, episodes: Sequence[Paths], prompts: Sequence[np.ndarray], budget: int, can_carry: bool
    ) -> None:
        self._episodes, self._prompts, self._budget, self._can_carry = episodes, prompts, budget, can_carry

    def best(self, members: list[int]) -> _Choice:
        """Shares either the prefix that all these episodes have, or the longer ones of some, or none."""
        choices = [_Choice([], members)]
        if len(members) == 1 or self._size(members) <= self._budget:
            return choices[0]
        prompts = self._prompts
        common = shared_length(prompts[members[0]], prompts[members[-1]])  # They are sorted.
        if common:
            batches = self.cut(members, common, max(self._budget - common, self._budget // 4, 1), 1)
            is_carried = self._can_carry and len(batches) > 1
            choices.append(_Choice([Packing(common if is_carried else 0, batches)], []))
        # The cut is made only at forks after which some prompts share enough to matter.
        overlaps = [shared_length(prompts[one], prompts[other]) for one, other in pairwise(members)]
        subgroup_of = np.cumsum([0, *(overlap < common + _PASS_COST // 8 for overlap in overlaps)])
        if subgroup_of[-1] < len(members) - 1:
            subgroups = groupby(zip(subgroup_of, members, strict=True), lambda pair: pair[0])
            below = [self.best([member for _, member in subgroup]) for _, subgroup in subgroups]
            choices.append(
                _Choice(
                    [one for choice in below for one in choice.packings],
                    [one for choice in below for one in choice.loose],
                )
            )
        return min(choices, key=self._cost)

    def cut(self, members: list[int], skipped: int, budget: int, shares: int) -> list[list[int]]:
        """Cuts the episodes into trees, counting only their tokens after the first `skipped`."""
        members = sorted(members)
        trees = cut([[path[skipped:] for path in self._episodes[index]] for index in members], budget, shares)
        return [[members[index] for index in tree] for tree in trees]

    def _size(self, members: list[int]) -> int:
        return sum(added_tokens([self._episodes[index] for index in members]))

    def _cost(self, choice: _Choice) -> int:
        loose = self.cut(choice.loose, 0, self._budget, 1) if choice.loose else []
        cost = sum(map(self._size, loose))
        for prefix_length, batches in choice.packings:
            cost += _PASS_COST + prefix_length + sum(self._size(batch) - prefix_length for batch in batches)
        return cost
