"""The sampler's copy of the policy: frozen weights are shared, and linear layers are laid out for speed."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sapwood.hardware import compute_in
from sapwood.policies.causal.attention import Layout
from sapwood.policies.causal.loading import CompactLinear, copy_with
from sapwood.policies.causal.network import Network
from sapwood.policies.causal.tree import Tree

_TYPICAL_ROWS = 32
_SMALLEST_PACKED = 1 << 16
_LINEAR = (nn.Linear, CompactLinear)


class _Linear(nn.Module):
    """On a CPU, a weight packed once for oneDNN is much faster at the few rows of a decoding step."""

    def __init__(self, layer: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype, self.offset = dtype, None
        self.packed = layer.weight.is_cpu and layer.weight.numel() >= _SMALLEST_PACKED and _can_pack(dtype)
        self.set_weight(layer.weight)
        if layer.bias is not None:
            self.set_bias(layer.bias)
        self.weight = layer.weight.new_empty(0)  # models read its type and device

    def set_weight(self, weight: Tensor) -> None:
        matrix = weight.detach().to(self.dtype)
        if self.packed:
            matrix = torch.ops.mkldnn._reorder_linear_weight(matrix, _TYPICAL_ROWS)
        self.matrix = matrix

    def set_bias(self, bias: Tensor) -> None:
        self.offset = bias.detach().to(self.dtype)  # type: ignore[assignment]

    def forward(self, x: Tensor) -> Tensor:
        if not x.numel():
            return x.new_empty((*x.shape[:-1], self.matrix.shape[0]))
        if self.packed:
            return torch.ops.mkldnn._linear_pointwise(
                x.to(self.dtype), self.matrix, self.offset, "none", [], ""
            )
        return nn.functional.linear(x, self.matrix, self.offset)


class _Lora(nn.Module):
    """Plain LoRA without peft's work on each call. Merged into bfloat16, small steps would round away."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.base, self.scale = layer.base_layer, layer.scaling["default"]
        self.down, self.up = layer.lora_A["default"], layer.lora_B["default"]

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.down.dtype)
        return torch.add(self.base.forward(x), self.up.forward(self.down.forward(x)), alpha=self.scale)


def _can_pack(dtype: torch.dtype) -> bool:
    x86 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return x86 and (dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _is_plain_lora(module: nn.Module) -> bool:
    return type(getattr(module, "base_layer", None)) in _LINEAR and not getattr(module, "lora_variant", True)


class Replica:
    """With `own_weights` it keeps a copy of what trains, so that it can sample while the learner steps."""

    def __init__(self, network: Network, dtype: torch.dtype, own_weights: bool) -> None:
        self.dtype, self.device, self._own_weights = dtype, network.device, own_weights
        self._build(network, fast=network.no_tree is None)
        if network.no_tree is None and not self._runs():
            self._build(network, fast=False)

    def _build(self, network: Network, fast: bool) -> None:
        self.network = copy_with(network, lambda parameter: parameter)
        self._names = {id(parameter): name for name, parameter in self.network.named_parameters()}
        self._setters: dict[str, list[Callable[[Tensor], Any]]] = {name: [] for name in self._names.values()}
        self._layers: dict[str, list[_Linear]] = {name: [] for name in self._names.values()}
        if fast:
            self._speed_up(self.network)
        for parameter in self.network.parameters():
            self._setters[self._names[id(parameter)]].append(partial(setattr, parameter, "data"))
        if self._own_weights:
            self.load({name: p for name, p in network.named_parameters() if p.requires_grad})

    def _speed_up(self, parent: nn.Module) -> None:
        for key, child in list(parent.named_children()):
            if isinstance(child, nn.Linear) and type(child) in _LINEAR:
                fast = _Linear(child, self.dtype)
                self._setters[self._names[id(child.weight)]].append(fast.set_weight)
                self._layers[self._names[id(child.weight)]].append(fast)
                if child.bias is not None:
                    self._setters[self._names[id(child.bias)]].append(fast.set_bias)
                setattr(parent, key, fast)
            elif _is_plain_lora(child):
                self._speed_up(child)
                setattr(parent, key, _Lora(child))
            elif not hasattr(child, "base_layer"):
                self._speed_up(child)

    def _runs(self) -> bool:
        """A model that reads a layer's weight directly, instead of calling the layer, needs the real one."""
        tree = Tree.grow(self.network.probe_paths())
        try:
            with self.computing():
                self.network.head(self.network.tree_body(tree.tokens, Layout(tree.branches, self.device)))
        except (RuntimeError, AttributeError, IndexError, ValueError):
            return False
        return True

    @contextmanager
    def computing(self) -> Iterator[None]:
        with torch.no_grad(), compute_in(self.dtype, self.device):
            yield

    def drop(self, names: Iterable[str]) -> None:
        """Frees its converted copies of these weights. They must be loaded again before it computes."""
        for name in names:
            for layer in self._layers[name]:
                layer.matrix = layer.weight

    def load(self, weights: Mapping[str, Tensor]) -> None:
        for name, weight in weights.items():
            value = weight.detach().to(self.device, copy=self._own_weights)
            for setter in self._setters[name]:
                setter(value)
