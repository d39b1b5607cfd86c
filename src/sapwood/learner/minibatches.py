"""Divides an update's episodes into mini-batches, each of which gets an optimizer step of its own."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sapwood.episode import Episode
from sapwood.learner.ranks import AssignedBatch, Ranks


@dataclass(frozen=True)
class Minibatch:
    """Some of an update's episodes, packed into micro-batches whose `members` count over the whole update."""

    members: list[int]
    assigned: Sequence[AssignedBatch]  # This rank's micro-batches.
    passes: int  # The number of micro-batches, over all ranks.
    tokens: int  # The distinct tokens in all of those.
    largest: int  # The tokens in the largest of them.


def by_task(episodes: Sequence[Episode]) -> list[list[int]]:
    """Returns the indices of each task's episodes. They stay together, since they share a prompt."""
    indices: dict[tuple[str, int], list[int]] = {}
    for index, episode in enumerate(episodes):
        indices.setdefault((episode.task.place, episode.task.seed), []).append(index)
    return list(indices.values())


def split(episodes: Sequence[Episode], count: int) -> list[list[int]]:
    """Deals whole tasks out to `count` mini-batches, or to fewer if there are fewer tasks."""
    tasks = by_task(episodes)
    dealt = [tasks[first::count] for first in range(min(count, len(tasks)))]
    return [sorted(index for task in share for index in task) for share in dealt]


class TokenValues:
    """A number for each action token of an update. Each rank fills in the episodes that it computes."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self._lengths = list(lengths)
        self._values = torch.zeros(sum(lengths), device=device)
        self._by_episode = self._values.split(self._lengths)

    def put(self, batch: AssignedBatch, values: Tensor) -> None:
        if not batch.is_filler:
            members = batch.micro_batch.members
            pieces = values.detach().split([self._lengths[index] for index in members])
            torch._foreach_copy_([self._by_episode[index] for index in members], pieces)

    def share(self, ranks: Ranks) -> None:
        """Gives every rank the values of all episodes."""
        self._values.copy_(ranks.add_up(self._values))

    def of(self, members: Sequence[int]) -> Tensor:
        return torch.cat([self._by_episode[index] for index in members])

    def arrays(self) -> list[np.ndarray]:
        return np.split(self._values.cpu().numpy(), np.cumsum(self._lengths)[:-1])
