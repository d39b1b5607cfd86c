"""Work on whole matrices whose rows FSDP2 has spread over ranks. Each matrix visits one rank."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def ranks_of(tensor: Any) -> int:
    """How many ranks divide its rows."""
    placements = getattr(tensor, "placements", [])
    return tensor.device_mesh.size() if len(placements) == 1 and placements[0].is_shard(0) else 1


def share_out(matrices: Sequence[Any], transform: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """`transform` of a stack of whole matrices of one shape, laid out as they were. Nothing has to divide."""
    first = matrices[0]
    mesh, (rows, *rest) = first.device_mesh, first.shape
    ranks, held = mesh.size(), len(first.to_local())
    each, most_rows = -(-len(matrices) // ranks), -(-rows // ranks)

    def exchange(sent: Tensor) -> Tensor:
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=mesh.get_group())
        return received

    # Matrix i goes to rank i % ranks. The padding gives every message one size.
    outgoing = first.to_local().new_zeros(ranks, each, most_rows, *rest)
    for index, matrix in enumerate(matrices):
        outgoing[index % ranks, index // ranks, :held] = matrix.to_local()
    whole = exchange(outgoing).transpose(0, 1).flatten(1, 2)
    if own := len(matrices[mesh.get_local_rank() :: ranks]):
        whole[:own, :rows] = transform(whole[:own, :rows].contiguous())
    back = exchange(whole.unflatten(1, (ranks, most_rows)).transpose(0, 1).contiguous())
    return [
        type(first).from_local(
            back[index % ranks, index // ranks, :held],
            mesh,
            first.placements,
            shape=first.shape,
            stride=first.stride(),
        )
        for index in range(len(matrices))
    ]
