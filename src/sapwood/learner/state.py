"""Weights and optimizer state as safetensors. Each rank writes its rows, and any number reads them."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from sapwood.errors import BadInput
from sapwood.learner.ranks import Ranks


def save(
    folder: Path, parameters: Mapping[str, Tensor], optimizer: torch.optim.Optimizer, ranks: Ranks
) -> None:
    moments = {
        f"{name}/{key}": value
        for name, parameter in parameters.items()
        for key, value in optimizer.state.get(parameter, {}).items()
    }
    for kind, tensors in (("weights", parameters), ("optimizer", moments)):
        parts = {name: ranks.part(tensor.detach()).contiguous() for name, tensor in tensors.items()}
        try:
            save_file(parts, folder / f"{kind}-{ranks.rank:04d}.safetensors")
        except SafetensorError as error:  # how a full disk arrives
            raise OSError(f"{folder}: {error}") from None


def _read(folder: Path, kind: str) -> Iterator[tuple[str, Tensor]]:
    shards = [safe_open(path, "pt") for path in sorted(folder.glob(f"{kind}-*.safetensors"))]
    if not shards:
        raise BadInput(f"{folder}: the checkpoint has no {kind} file")
    for name in list(shards[0].keys()):
        parts = [shard.get_tensor(name) for shard in shards]
        yield name, torch.cat(parts) if parts[0].ndim and len(parts) > 1 else parts[0]


@torch.no_grad()
def load_weights(folder: Path, parameters: Mapping[str, Tensor], ranks: Ranks) -> None:
    missing = set(parameters)
    for name, saved in _read(folder, "weights"):
        if name not in parameters or saved.shape != parameters[name].shape:
            raise BadInput(f"{folder}: its `{name}` does not fit the recipe's model and [lora]")
        parameters[name].copy_(ranks.spread(saved, parameters[name]))
        missing.remove(name)
    if missing:
        raise BadInput(f"{folder}: has no `{min(missing)}`, so it does not fit the recipe's model and [lora]")


def load_optimizer(
    folder: Path, parameters: Mapping[str, Tensor], optimizer: torch.optim.Optimizer, ranks: Ranks
) -> None:
    fused = optimizer.defaults.get("fused")
    for label, saved in _read(folder, "optimizer"):
        name, key = label.rsplit("/", 1)
        parameter = parameters[name]
        value = (
            ranks.spread(saved, parameter)
            if saved.ndim
            else saved.to(parameter.device if fused else "cpu", copy=True)
        )
        optimizer.state[parameter][key] = value
