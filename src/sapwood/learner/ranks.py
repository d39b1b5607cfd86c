"""The operations in which several learners cooperate, in their trivial form for a single learner."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sapwood.models.base import MicroBatch


@dataclass(frozen=True)
class AssignedBatch:
    """A micro-batch that one rank computes.

    All ranks must make the same number of passes, so a rank that is short of work computes a filler, whose
    results are discarded.
    """

    micro_batch: MicroBatch
    is_filler: bool = False


class Ranks:
    """The group of learners that share an update. This base class is a group of one."""

    rank = 0
    size = 1

    def share(self, micro_batches: Sequence[MicroBatch]) -> list[AssignedBatch]:
        """Returns the micro-batches that this rank computes."""
        return [AssignedBatch(micro_batch) for micro_batch in micro_batches]

    def add_up(self, values: Tensor) -> Tensor:
        """Returns the sum of `values` over all ranks. It may overwrite `values`."""
        return values

    def gradient_norm(self, gradients: Iterable[Tensor]) -> float:
        """Returns the L2 norm of all these gradients together, over all ranks."""
        squares = torch.stack([self.part(gradient).norm() for gradient in gradients]).square().sum()
        return float(self.add_up(squares).sqrt())

    def part(self, tensor: Tensor) -> Tensor:
        """Returns the rows of the tensor that this rank holds."""
        return tensor

    def rows(self, count: int) -> slice:
        """Returns which of a tensor's `count` rows this rank holds.

        The last ranks may have fewer, or none.
        """
        per_rank = math.ceil(count / self.size)
        return slice(min(self.rank * per_rank, count), min((self.rank + 1) * per_rank, count))
