"""What a learner does together with other learners. One learner alone has nothing to do."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from sapwood.policies.base import Pack


class Ranks:
    rank = 0
    size = 1

    def share(self, packs: Sequence[Pack]) -> list[tuple[Pack, bool]]:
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

    def whole(self, tensor: Tensor) -> Tensor:
        return tensor

    def spread(self, whole: Tensor, like: Tensor) -> Tensor:
        """Lays a whole tensor out as the parameter `like` is."""
        return whole.to(like.device, copy=True)

    def unsharded(self) -> AbstractContextManager[None]:
        return nullcontext()
