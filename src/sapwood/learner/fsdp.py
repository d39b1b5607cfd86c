"""Shards every weight by rows over several learners with FSDP2, and divides the micro-batches among them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from sapwood.learner.ranks import AssignedBatch, Ranks
from sapwood.models.base import MicroBatch
from sapwood.models.prefix import SharedPrefix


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


def deal_units(units: Sequence[Sequence[MicroBatch]], ranks: int) -> list[list[AssignedBatch]]:
    """Gives each unit of micro-batches to one rank, with fillers so that all ranks make the same passes."""
    sizes = [sum(micro_batch.size for micro_batch in unit) for unit in units]
    smallest_unit = units[sizes.index(min(sizes))]
    by_rank: list[list[AssignedBatch]] = [[] for _ in range(ranks)]
    for indices in zip(*deal(sizes, ranks), strict=True):
        passes = max(len(units[index]) for index in indices if index is not None)
        for assigned, index in zip(by_rank, indices, strict=True):
            unit = () if index is None else units[index]
            filler = min(unit or smallest_unit, key=lambda micro_batch: micro_batch.size)
            if not unit and filler.prefix:  # The same object might be taken for part of the round before.
                filler = replace(filler, prefix=SharedPrefix(filler.prefix.tokens))
            assigned += map(AssignedBatch, unit)
            assigned += [AssignedBatch(filler, is_filler=True)] * (passes - len(unit))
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
        # Micro-batches with a prefix stay together, and make other passes, so they have rounds of their own.
        alone = [[micro_batch] for micro_batch in micro_batches if micro_batch.prefix is None]
        by_prefix = groupby(micro_batches, lambda micro_batch: micro_batch.prefix)
        together = [list(members) for prefix, members in by_prefix if prefix is not None]
        return [
            batch for units in (alone, together) if units for batch in deal_units(units, self.size)[self.rank]
        ]

    def add_up(self, values: Tensor) -> Tensor:
        dist.all_reduce(values)
        return values

    def part(self, tensor: Tensor) -> Tensor:
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor

    def whole(self, tensor: Tensor) -> Tensor:
        """Gathers a sharded tensor from all ranks."""
        assert isinstance(tensor, DTensor)
        return tensor.detach().full_tensor()  # type: ignore[attr-defined]
