"""Keeps large frozen weights in the bfloat16 of their file, and everything else in float32."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

_ALIGNED = 8  # `grouped_mm` needs rows of whole multiples of 16 bytes


class CompactLinear(nn.Linear):
    """A frozen layer that stays in the bfloat16 of its file, and still computes in float32 when asked."""

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_autocast_enabled(x.device.type):
            return super().forward(x)
        return nn.functional.linear(x.float(), self.weight.float(), self.bias)


def settle_dtypes(model: Any) -> None:
    embeddings = model.get_input_embeddings().weight
    experts = set()
    for name, module in model.named_modules():
        # Mamba multiplies by this layer's weight itself, and never calls the layer.
        is_linear = type(module) is nn.Linear and "dt_proj" not in name.split(".")
        for key, parameter in module.named_parameters(recurse=False):
            frozen_half = not parameter.requires_grad and parameter.dtype == torch.bfloat16
            if is_linear and key == "weight" and frozen_half and parameter is not embeddings:
                module.__class__ = CompactLinear
                continue
            stays = frozen_half and _is_stacked_experts(module, parameter)
            if stays:
                experts.add(module)
            # A copy in any case: the loaded tensor may map the file, at any alignment.
            parameter.data = parameter.data.to(torch.bfloat16 if stays else torch.float32, copy=True)
    for module in model.modules():  # parents come first, so this finds the outermost of peft's wrappers
        inner = module.get_base_layer() if hasattr(module, "base_layer") else module
        if inner in experts:
            experts.remove(inner)
            module.forward = partial(_experts_forward, module, inner)


def _is_stacked_experts(module: nn.Module, parameter: Tensor) -> bool:
    is_experts = hasattr(module, "num_experts") or "Experts" in type(module).__name__
    return is_experts and parameter.ndim == 3


def _experts_forward(module: Any, experts: nn.Module, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`grouped_mm` ignores autocast and computes in its weights' dtype, so here they get the right one."""
    forward = partial(type(module).forward, module)
    stacked = {key: p for key, p in experts.named_parameters(recurse=False) if p.dtype == torch.bfloat16}
    is_aligned = not any(size % _ALIGNED for weight in stacked.values() for size in weight.shape[1:])
    # peft adds an adapter to the weights themselves, and in bfloat16 its small steps would round away.
    if module is experts and is_aligned and torch.is_autocast_enabled(x.device.type):
        return forward(x, *args, **kwargs)

    def widened(*inputs: Any) -> Any:
        narrow = {key: getattr(experts, key) for key in stacked}
        try:
            for key, weight in narrow.items():
                setattr(experts, key, nn.Parameter(weight.float(), requires_grad=False))
            return forward(*inputs, **kwargs)
        finally:
            for key, weight in narrow.items():
                setattr(experts, key, weight)

    if not torch.is_grad_enabled():
        return widened(x, *args)
    # Computed again in the backward pass, or the float32 copies of every layer would be kept for it.
    return checkpoint(widened, x, *args, use_reentrant=False)
