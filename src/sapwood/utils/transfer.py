"""Sends arrays to a device. Unlike `torch.as_tensor`, these functions never make the host wait for a GPU."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:  # The algorithms use this module, and a recipe is checked before torch is imported.
    import torch
    from torch import Tensor


def to_device(values: Any, device: "torch.device", dtype: "torch.dtype | None" = None) -> "Tensor":
    import torch

    tensor = torch.as_tensor(values, dtype=dtype)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def all_to_device(arrays: Sequence[np.ndarray], device: "torch.device") -> tuple["Tensor", ...]:
    """Sends several flat arrays in one transfer."""
    return to_device(np.concatenate(arrays), device).split([len(array) for array in arrays])


def tensor_like(tensor: "Tensor", values: Any) -> "Tensor":
    """Returns the values with the tensor's device and dtype."""
    return to_device(values, tensor.device, tensor.dtype)
