"""What a learner does together with other learners. One learner alone has nothing to do."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from sapwood.models.base import MicroBatch


class Ranks:
    rank = 0
    size = 1

    def share(self, packs: Sequence[MicroBatch]) -> list[tuple[MicroBatch, bool]]:
        """This rank's packs, each with whether it counts or only keeps the ranks in step."""
        return [(pack, True) for pack in packs]

    def add_up(self, values: Tensor) -> Tensor:
        return values

    def gradient_norm(self, gradients: Iterable[Tensor]) -> float:
        squares = torch.stack([self.part(gradient).norm() for gradient in gradients]).square().sum()
        return float(self.add_up(squares).sqrt())

    def part(self, tensor: Tensor) -> Tensor:
        """The rows that this rank holds."""
        return tensor

    def rows(self, count: int) -> slice:
        """Which of a tensor's rows are this rank's. The last ranks may have fewer, or none."""
        each = -(-count // self.size)
        return slice(min(self.rank * each, count), min((self.rank + 1) * each, count))
