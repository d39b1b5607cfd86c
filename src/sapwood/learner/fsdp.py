"""Shards every weight by rows over several learners with FSDP2, and divides the micro-batches among them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from sapwood.learner.ranks import AssignedBatch, Ranks
from sapwood.models.base import MicroBatch


def deal(sizes: Sequence[int], ranks: int) -> list[list[int | None]]:
    """Returns, for each rank, the index of its micro-batch in each round, or None where it gets none.

    A round lasts as long as its largest micro-batch, so micro-batches of similar size go in the same round.
    """
    largest_first = sorted(range(len(sizes)), key=lambda index: -sizes[index])
    by_rank: list[list[int | None]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for start in range(0, len(largest_first), ranks):
        this_round = iter(largest_first[start : start + ranks])
        for rank in sorted(range(ranks), key=lambda rank: loads[rank]):
            index = next(this_round, None)
            by_rank[rank].append(index)
            if index is not None:
                loads[rank] += sizes[index]
    return by_rank


class FsdpRanks(Ranks):
    """The ranks of torch's default process group, which must have been started already."""

    def __init__(self, device: torch.device) -> None:
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self.device = device
        self.mesh = init_device_mesh(device.type, (self.size,))

    def shard(self, model: nn.Module, blocks: Sequence[nn.Module]) -> None:
        """Shards the model in place.

        Each block is gathered only while it runs. Everything else, and any block with tied weights, is
        gathered as one unit.
        """
        uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
        untied_blocks = [
            block for block in blocks if all(uses[id(weight)] == 1 for weight in block.parameters())
        ]
        for module in [*untied_blocks, model]:
            # The root reshards too, or after a pass with no backward it would keep weights that go stale.
            unit: Any = fully_shard(module, mesh=self.mesh, reshard_after_forward=True)
            # Each loss already holds the whole step's denominator, so gradients add up.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            if hasattr(unit, "set_reduce_scatter_unused_params"):  # The oldest supported torch lacks it.
                unit.set_reduce_scatter_unused_params(True)  # Ranks may use different experts.

    def share(self, micro_batches: Sequence[MicroBatch]) -> list[AssignedBatch]:
        smallest = min(micro_batches, key=lambda micro_batch: micro_batch.size)
        sizes = [micro_batch.size for micro_batch in micro_batches]
        assigned = []
        for index in deal(sizes, self.size)[self.rank]:
            if index is None:
                assigned.append(AssignedBatch(smallest, is_filler=True))
            else:
                assigned.append(AssignedBatch(micro_batches[index]))
        return assigned

    def add_up(self, values: Tensor) -> Tensor:
        dist.all_reduce(values)
        return values

    def part(self, tensor: Tensor) -> Tensor:
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor

    def whole(self, tensor: Tensor) -> Tensor:
        """Gathers a sharded tensor from all ranks."""
        assert isinstance(tensor, DTensor)
        return tensor.detach().full_tensor()  # type: ignore[attr-defined]
