"""Ranks that divide every weight by rows, with FSDP2."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from sapwood.learner.ranks import Ranks
from sapwood.models.base import MicroBatch


def deal(sizes: Sequence[int], ranks: int) -> list[list[int | None]]:
    """Each rank's packs, round by round. A round lasts as long as its largest, so like goes with like."""
    order = sorted(range(len(sizes)), key=lambda index: -sizes[index])
    hands: list[list[int | None]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for start in range(0, len(order), ranks):
        waiting = iter(order[start : start + ranks])
        for rank in sorted(range(ranks), key=loads.__getitem__):
            hands[rank].append(index := next(waiting, None))
            loads[rank] += 0 if index is None else sizes[index]
    return hands


class FsdpRanks(Ranks):
    """Those of the process group, which must have been started."""

    def __init__(self, device: torch.device) -> None:
        self.rank, self.size, self.device = dist.get_rank(), dist.get_world_size(), device
        self.mesh = init_device_mesh(device.type, (self.size,))

    def shard(self, model: nn.Module, blocks: Sequence[nn.Module]) -> None:
        """A block is gathered only while it runs. All else, such as tied embeddings, is gathered as one."""
        uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
        apart = [block for block in blocks if all(uses[id(weight)] == 1 for weight in block.parameters())]
        for module in [*apart, model]:
            # The root too, or after a pass without a backward it would keep weights that go stale.
            unit: Any = fully_shard(module, mesh=self.mesh, reshard_after_forward=True)
            # Each loss already holds the whole step's denominator, so gradients add up.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            if hasattr(unit, "set_reduce_scatter_unused_params"):  # not in the oldest supported torch
                unit.set_reduce_scatter_unused_params(True)  # ranks may use different experts

    def share(self, packs: Sequence[MicroBatch]) -> list[tuple[MicroBatch, bool]]:
        smallest = min(packs, key=lambda pack: pack.size)
        hand = deal([pack.size for pack in packs], self.size)[self.rank]
        return [(smallest, False) if index is None else (packs[index], True) for index in hand]

    def add_up(self, values: Tensor) -> Tensor:
        dist.all_reduce(values)
        return values

    def part(self, tensor: Tensor) -> Tensor:
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor

    def whole(self, tensor: Tensor) -> Tensor:
        assert isinstance(tensor, DTensor)
        return tensor.detach().full_tensor()  # type: ignore[attr-defined]
