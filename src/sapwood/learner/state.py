"""Weights and optimizer state as safetensors. Each rank writes its rows, and any number reads them."""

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


class _Saved:
    def __init__(self, folder: Path, kind: str) -> None:
        self._shards = [safe_open(path, "pt") for path in sorted(folder.glob(f"{kind}-*.safetensors"))]
        if not self._shards:
            raise BadInput(f"{folder}: the checkpoint has no {kind} file")
        self.names = list(self._shards[0].keys())

    def shape(self, name: str) -> tuple[int, ...]:
        shapes = [shard.get_slice(name).get_shape() for shard in self._shards]
        return (sum(shape[0] for shape in shapes), *shapes[0][1:]) if shapes[0] else ()

    def scalar(self, name: str) -> Tensor:
        return self._shards[0].get_tensor(name)

    @torch.no_grad()
    def fill(self, name: str, tensor: Tensor, ranks: Ranks) -> Tensor:
        """Reads only this rank's rows."""
        if not tensor.ndim:
            return tensor.copy_(self.scalar(name))
        own, rows, start = ranks.part(tensor), ranks.rows(len(tensor)), 0
        for shard in self._shards:
            saved = shard.get_slice(name)
            end = start + saved.get_shape()[0]
            if (low := max(start, rows.start)) < (high := min(end, rows.stop)):
                own[low - rows.start : high - rows.start] = saved[low - start : high - start]
            start = end
        return tensor


def load_weights(
    folder: Path, parameters: Mapping[str, Tensor], ranks: Ranks, group: str | None = None
) -> None:
    """With a `group`, the checkpoint may hold others too."""
    saved = _Saved(folder, "weights")
    labels = {name: label for label, name in present_names(saved.names, parameters).items()}
    for name in (name for name in labels if group in (None, group_of(name))):
        if name not in parameters or saved.shape(labels[name]) != parameters[name].shape:
            raise BadInput(f"{folder}: its `{name}` does not fit the recipe's model and [lora]")
    if missing := set(parameters) - set(labels):
        raise BadInput(f"{folder}: has no `{min(missing)}`, so it does not fit the recipe's model and [lora]")
    for name, parameter in parameters.items():
        saved.fill(labels[name], parameter, ranks)


def load_optimizer(
    folder: Path, parameters: Mapping[str, Tensor], optimizer: torch.optim.Optimizer, ranks: Ranks
) -> None:
    saved, fused = _Saved(folder, "optimizer"), optimizer.defaults.get("fused")
    names = present_names({label.rsplit("/", 1)[0] for label in saved.names}, parameters)
    for label in saved.names:
        name, key = label.rsplit("/", 1)
        if name not in names:
            continue
        parameter = parameters[names[name]]
        if not (shape := saved.shape(label)):
            value = saved.scalar(label).to(parameter.device if fused else "cpu", copy=True)
        elif shape == parameter.shape:
            value = saved.fill(label, torch.empty_like(parameter), ranks)
        else:
            raise BadInput(f"{folder}: its `{label}` does not fit the recipe's model and [lora]")
        optimizer.state[parameter][key] = value
