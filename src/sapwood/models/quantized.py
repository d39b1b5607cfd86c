"""QLoRA: the frozen linear layers are kept in 4 bits, through bitsandbytes."""

import importlib.util
import logging
import sys
from functools import cache
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from sapwood.errors import missing_extra

_BLOCK = 64  # So many weights share one float32 scale, which makes 4.5 bits for each.


def has_bitsandbytes() -> bool:
    return importlib.util.find_spec("bitsandbytes") is not None


@cache
def bitsandbytes() -> Any:
    """Imports bitsandbytes, without the program that it would download from the Hub for some CPUs."""
    if not has_bitsandbytes():
        raise missing_extra("lora.quantize", "qlora")
    kernels, log = sys.modules.get("kernels"), logging.getLogger("bitsandbytes.backends.cpu.ops")
    sys.modules["kernels"] = None  # type: ignore[assignment]  # Importing it now fails.
    try:
        with mock.patch.object(log, "disabled", True):  # It would advise installing that program.
            return importlib.import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if kernels is not None:
            sys.modules["kernels"] = kernels


class Nf4Linear(nn.Linear):
    """A frozen linear layer in NF4. Its `weight` is empty, and only tells models the dtype and the device."""

    packed: Tensor
    scales: Tensor

    def forward(self, x: Tensor) -> Tensor:
        device = x.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32
        if not x.numel():
            return x.new_empty((*x.shape[:-1], self.out_features), dtype=dtype)
        library, shape = bitsandbytes(), torch.Size([self.out_features, self.in_features])
        state = library.functional.QuantState(self.scales, shape, None, _BLOCK, "nf4", dtype)
        bias = None if self.bias is None else self.bias.to(dtype)
        return library.matmul_4bit(x.to(dtype).contiguous(), self.packed, state, bias=bias)


def quantize(model: Any, left_out: set[nn.Module], device: torch.device) -> int:
    """Turns the frozen linear layers into `Nf4Linear`s on the device, one by one. Returns their number."""
    count = 0
    for name, layer in model.named_modules():
        # Mamba multiplies by the weight of `dt_proj` itself, and never calls the layer.
        is_plain = type(layer) is nn.Linear and "dt_proj" not in name.split(".")
        if not is_plain or layer in left_out or layer.weight.requires_grad:
            continue
        weight = layer.weight.detach().to(device, torch.float32)
        packed, state = bitsandbytes().functional.quantize_4bit(weight, blocksize=_BLOCK, quant_type="nf4")
        layer.__class__ = Nf4Linear
        layer.weight = nn.Parameter(torch.empty(0), requires_grad=False)
        # As parameters, and not buffers, they are shared by the sampler's and the reference's copies.
        layer.packed = nn.Parameter(packed, requires_grad=False)
        layer.scales = nn.Parameter(state.absmax, requires_grad=False)
        count += 1
    return count


def is_quantized(model: nn.Module) -> bool:
    return any(isinstance(layer, Nf4Linear) for layer in model.modules())


def weight_count(model: nn.Module) -> int:
    """Returns the number of weights, in which a quantized layer counts as its original does."""
    count = sum(parameter.numel() for parameter in model.parameters())
    for layer in model.modules():
        if isinstance(layer, Nf4Linear):
            count += layer.in_features * layer.out_features - layer.packed.numel() - layer.scales.numel()
    return count


def restore(model: nn.Module, original: nn.Module, linear_class: type[nn.Linear]) -> None:
    """Gives each `Nf4Linear` its weight from the original model, and makes it a `linear_class` again."""
    for name, layer in model.named_modules():
        if isinstance(layer, Nf4Linear):
            del layer.packed, layer.scales
            weight = original.get_parameter(f"{name.replace('.base_layer', '')}.weight")
            layer.weight = nn.Parameter(weight.detach(), requires_grad=False)
            layer.__class__ = linear_class  # type: ignore[assignment]
