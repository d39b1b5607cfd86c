"""Saves and loads weights and optimizer state as safetensors.

Each rank writes its own rows, and any number of ranks can read them back.
"""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from sapwood.errors import BadInput
from sapwood.learner.former_names import present_names
from sapwood.learner.parameters import group_of
from sapwood.learner.ranks import Ranks


def save(
    folder: Path, parameters: Mapping[str, Tensor], optimizer: torch.optim.Optimizer, ranks: Ranks
) -> None:
    """Writes this rank's rows of the weights, and of the optimizer's state, to one file each."""
    optimizer_state = {
        f"{name}/{key}": value
        for name, parameter in parameters.items()
        for key, value in optimizer.state.get(parameter, {}).items()
    }
    for prefix, tensors in (("weights", parameters), ("optimizer", optimizer_state)):
        parts = {name: ranks.part(tensor.detach()).contiguous() for name, tensor in tensors.items()}
        try:
            save_file(parts, folder / f"{prefix}-{ranks.rank:04d}.safetensors")
        except SafetensorError as error:  # safetensors reports a full disk in this way.
            raise OSError(f"{folder}: {error}") from None


class _SavedShards:
    """The files that all ranks wrote under one prefix, read as if they held whole tensors."""

    def __init__(self, folder: Path, prefix: str) -> None:
        self._shards = [safe_open(path, "pt") for path in sorted(folder.glob(f"{prefix}-*.safetensors"))]
        if not self._shards:
            raise BadInput(f"{folder}: the checkpoint has no {prefix} file")
        self.names = list(self._shards[0].keys())

    def shape(self, name: str) -> tuple[int, ...]:
        """Returns the shape of the whole tensor, whose rows the shards divide."""
        shapes = [shard.get_slice(name).get_shape() for shard in self._shards]
        return (sum(shape[0] for shape in shapes), *shapes[0][1:]) if shapes[0] else ()

    def scalar(self, name: str) -> Tensor:
        return self._shards[0].get_tensor(name)

    @torch.no_grad()
    def fill(self, name: str, tensor: Tensor, ranks: Ranks) -> Tensor:
        """Copies the saved values into `tensor` and returns it. Only this rank's rows are read."""
        if not tensor.ndim:
            return tensor.copy_(self.scalar(name))
        local_part = ranks.part(tensor)
        rows = ranks.rows(len(tensor))
        shard_start = 0
        for shard in self._shards:
            saved = shard.get_slice(name)
            shard_end = shard_start + saved.get_shape()[0]
            low = max(shard_start, rows.start)
            high = min(shard_end, rows.stop)
            if low < high:
                overlap = saved[low - shard_start : high - shard_start]
                local_part[low - rows.start : high - rows.start] = overlap
            shard_start = shard_end
        return tensor


def load_weights(
    folder: Path, parameters: Mapping[str, Tensor], ranks: Ranks, group: str | None = None
) -> None:
    """Fills the parameters from a checkpoint, and raises `BadInput` if it is of another model.

    With a `group`, the checkpoint's weights of other groups are ignored.
    """
    saved = _SavedShards(folder, "weights")
    saved_names = {name: saved_name for saved_name, name in present_names(saved.names, parameters).items()}
    for name in saved_names:
        if group is not None and group_of(name) != group:
            continue
        if name not in parameters or saved.shape(saved_names[name]) != parameters[name].shape:
            raise BadInput(f"{folder}: its `{name}` does not fit the recipe's model and [lora]")
    if missing := set(parameters) - set(saved_names):
        raise BadInput(f"{folder}: has no `{min(missing)}`, so it does not fit the recipe's model and [lora]")
    for name, parameter in parameters.items():
        saved.fill(saved_names[name], parameter, ranks)


def load_optimizer(
    folder: Path, parameters: Mapping[str, Tensor], optimizer: torch.optim.Optimizer, ranks: Ranks
) -> None:
    """Restores the optimizer's state for each parameter from a checkpoint."""
    saved = _SavedShards(folder, "optimizer")
    fused = optimizer.defaults.get("fused")
    names = present_names({entry.rsplit("/", 1)[0] for entry in saved.names}, parameters)
    for entry in saved.names:
        name, key = entry.rsplit("/", 1)
        if name not in names:
            continue
        parameter = parameters[names[name]]
        shape = saved.shape(entry)
        if not shape:
            # A step count lives on the CPU, unless the optimizer is fused.
            value = saved.scalar(entry).to(parameter.device if fused else "cpu", copy=True)
        elif shape == parameter.shape:
            value = saved.fill(entry, torch.empty_like(parameter), ranks)
        else:
            raise BadInput(f"{folder}: its `{entry}` does not fit the recipe's model and [lora]")
        optimizer.state[parameter][key] = value
