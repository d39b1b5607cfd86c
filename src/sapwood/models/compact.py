"""Saves memory by keeping large frozen weights in bfloat16, while every other weight is float32."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

_ALIGNED = 8  # `grouped_mm` needs rows that are whole multiples of 16 bytes.


class CompactLinear(nn.Linear):
    """A frozen linear layer that stores its weight in bfloat16, and computes in float32 outside autocast."""

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_autocast_enabled(x.device.type):
            return super().forward(x)
        return nn.functional.linear(x.float(), self.weight.float(), self.bias)


def settle_dtypes(model: Any) -> None:
    """Converts a model's parameters to float32 in place, except frozen bfloat16 linears and experts."""
    embeddings = model.get_input_embeddings().weight
    experts = set()
    for name, module in model.named_modules():
        # Mamba multiplies by this layer's weight itself, and never calls the layer.
        is_linear = type(module) is nn.Linear and "dt_proj" not in name.split(".")
        for key, parameter in module.named_parameters(recurse=False):
            if not parameter.is_floating_point():
                continue
            is_frozen_bfloat16 = not parameter.requires_grad and parameter.dtype == torch.bfloat16
            if is_linear and key == "weight" and is_frozen_bfloat16 and parameter is not embeddings:
                module.__class__ = CompactLinear
                continue
            is_frozen_expert = is_frozen_bfloat16 and _is_stacked_experts(module, parameter)
            if is_frozen_expert:
                experts.add(module)
            dtype = torch.bfloat16 if is_frozen_expert else torch.float32
            # The tensor is always copied, since the loaded one may map the file at any alignment.
            parameter.data = parameter.data.to(dtype, copy=True)
    # Parents come first, so this finds the outermost of peft's wrappers.
    for module in model.modules():
        inner = module.get_base_layer() if hasattr(module, "base_layer") else module
        if inner in experts:
            experts.remove(inner)
            module.forward = partial(_experts_forward, module, inner)


def _is_stacked_experts(module: nn.Module, parameter: Tensor) -> bool:
    """Returns whether the parameter holds the matrices of all experts of a mixture-of-experts layer."""
    is_experts = hasattr(module, "num_experts") or "Experts" in type(module).__name__
    return is_experts and parameter.ndim == 3


def _experts_forward(module: Any, experts: nn.Module, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Runs a layer of frozen bfloat16 experts, with temporary float32 weights where those are needed.

    `grouped_mm` ignores autocast and computes in the dtype of its weights. `module` is `experts` itself, or
    peft's wrapper around it.
    """
    forward = partial(type(module).forward, module)
    stacked = {
        key: weight
        for key, weight in experts.named_parameters(recurse=False)
        if weight.dtype == torch.bfloat16
    }
    is_aligned = not any(size % _ALIGNED for weight in stacked.values() for size in weight.shape[1:])
    # peft adds an adapter to the weights themselves, and in bfloat16 its small steps would round away.
    if module is experts and is_aligned and torch.is_autocast_enabled(x.device.type):
        return forward(x, *args, **kwargs)

    def forward_in_float32(*inputs: Any) -> Any:
        originals = {key: getattr(experts, key) for key in stacked}
        try:
            for key, weight in originals.items():
                setattr(experts, key, nn.Parameter(weight.float(), requires_grad=False))
            return forward(*inputs, **kwargs)
        finally:
            for key, weight in originals.items():
                setattr(experts, key, weight)

    if not torch.is_grad_enabled():
        return forward_in_float32(x, *args)
    # The backward pass computes this again, or it would keep the float32 copies of every layer alive.
    return checkpoint(forward_in_float32, x, *args, use_reentrant=False)
