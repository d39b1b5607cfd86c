"""The sampler's copy of the policy: it shares the weights where it can, and has faster layers."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sapwood.engines.linear import Linear, Lora
from sapwood.engines.llama import shorten_blocks
from sapwood.models.attention import Layout
from sapwood.models.loading import copy_with
from sapwood.models.lora import PLAIN_LINEAR, is_plain_lora
from sapwood.models.multimodal import towers
from sapwood.models.network import Network, disagreement
from sapwood.models.tree import Tree
from sapwood.utils.hardware import compute_in

_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 0.1}


class ModelRunner:
    """With `own_weights` it keeps a copy of what trains, so that it can sample while the learner steps."""

    def __init__(self, network: Network, dtype: torch.dtype, own_weights: bool) -> None:
        self.dtype, self.device, self._own_weights = dtype, network.device, own_weights
        self._build(network, fast=network.no_tree is None)
        if network.no_tree is None and not self._agrees(network):
            self._build(network, fast=False)

    def _build(self, network: Network, fast: bool) -> None:
        self.network = copy_with(network, lambda parameter: parameter)
        self._names = {id(parameter): name for name, parameter in self.network.named_parameters()}
        self._setters: dict[str, list[Callable[[Tensor], Any]]] = {name: [] for name in self._names.values()}
        self._layers: dict[str, list[Linear]] = {name: [] for name in self._names.values()}
        self._towers = set(towers(self.network.model).values())  # text never runs them, so they need no copy
        if fast:
            self._speed_up(self.network)
            shorten_blocks(self.network)
        for parameter in self.network.parameters():
            self._setters[self._names[id(parameter)]].append(partial(setattr, parameter, "data"))
        if self._own_weights:
            self.load({name: p for name, p in network.named_parameters() if p.requires_grad})

    def _speed_up(self, parent: nn.Module) -> None:
        for key, child in list(parent.named_children()):
            if child in self._towers:
                continue
            if isinstance(child, nn.Linear) and type(child) in PLAIN_LINEAR:
                fast = Linear(child, self.dtype)
                self._setters[self._names[id(child.weight)]].append(fast.set_weight)
                self._layers[self._names[id(child.weight)]].append(fast)
                if child.bias is not None:
                    self._setters[self._names[id(child.bias)]].append(fast.set_bias)
                setattr(parent, key, fast)
            elif is_plain_lora(child):
                self._speed_up(child)
                setattr(parent, key, Lora(child))
            elif not hasattr(child, "base_layer"):
                self._speed_up(child)

    def _agrees(self, network: Network) -> bool:
        """A model that reads a layer's weight directly, instead of calling the layer, needs the real one."""
        tree = Tree.grow(network.probe_paths())

        def logits(of: Network) -> Tensor:
            with torch.no_grad(), compute_in(self.dtype, self.device):
                return of.head(of.tree_body(tree.tokens, Layout(tree.branches, self.device)))

        try:
            return disagreement(logits(self.network), logits(network)) < _TOLERANCE[self.dtype]
        except Exception:  # any failure of foreign code means the same thing
            return False

    @contextmanager
    def computing(self) -> Iterator[None]:
        with torch.inference_mode(), compute_in(self.dtype, self.device):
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
