"""Applies a function to whole matrices whose rows FSDP2 has sharded. Each matrix is sent to one rank."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def ranks_of(tensor: Any) -> int:
    """Returns how many ranks the tensor's rows are sharded over, which is 1 for an ordinary tensor."""
    placements = getattr(tensor, "placements", [])
    return tensor.device_mesh.size() if len(placements) == 1 and placements[0].is_shard(0) else 1


def share_out(matrices: Sequence[Any], transform: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """Applies `transform` to sharded matrices of one shape, and returns results that are sharded alike.

    Each rank gathers its share of the matrices, transforms them as one stack, and sends the rows back.
    Neither the number of matrices nor their number of rows has to be a multiple of the number of ranks.
    """
    first = matrices[0]
    mesh = first.device_mesh
    rows, *other_dimensions = first.shape
    ranks = mesh.size()
    local_rows = len(first.to_local())
    matrices_per_rank = math.ceil(len(matrices) / ranks)
    rows_per_rank = math.ceil(rows / ranks)

    def exchange(sent: Tensor) -> Tensor:
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=mesh.get_group())
        return received

    # Matrix i goes to rank i % ranks. The padding gives every message one size.
    outgoing = first.to_local().new_zeros(ranks, matrices_per_rank, rows_per_rank, *other_dimensions)
    for index, matrix in enumerate(matrices):
        outgoing[index % ranks, index // ranks, :local_rows] = matrix.to_local()
    whole = exchange(outgoing).transpose(0, 1).flatten(1, 2)
    local_count = len(matrices[mesh.get_local_rank() :: ranks])
    if local_count:
        whole[:local_count, :rows] = transform(whole[:local_count, :rows].contiguous())
    returned = exchange(whole.unflatten(1, (ranks, rows_per_rank)).transpose(0, 1).contiguous())
    return [
        type(first).from_local(
            returned[index % ranks, index // ranks, :local_rows],
            mesh,
            first.placements,
            shape=first.shape,
            stride=first.stride(),
        )
        for index in range(len(matrices))
    ]
