"""The sampler's copy of the policy, which shares the learner's weights where it can and has faster layers."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sapwood.engines.delta_net import shorten_delta_nets
from sapwood.engines.linear import Linear, Lora, Quantized
from sapwood.engines.llama import shorten_blocks
from sapwood.models.attention import Layout
from sapwood.models.loading import copy_with
from sapwood.models.lora import PLAIN_LINEAR, is_plain_lora
from sapwood.models.multimodal import towers
from sapwood.models.network import Network, disagreement
from sapwood.models.quantized import Nf4Linear
from sapwood.models.tree import Tree
from sapwood.utils.hardware import compute_in

_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 0.1}


class ModelRunner:
    """Holds an inference-only copy of a network, and takes in new weights after each update.

    With `own_weights` it copies the trainable weights instead of sharing them, so that it can sample while
    the learner steps.
    """

    def __init__(self, network: Network, dtype: torch.dtype, own_weights: bool) -> None:
        self.dtype = dtype
        self.device = network.device
        self._own_weights = own_weights
        self._build(network, fast=network.why_no_tree is None)
        if network.why_no_tree is None and not self._agrees(network):
            self._build(network, fast=False)

    def _build(self, network: Network, fast: bool) -> None:
        """Copies the network, with the faster layers if `fast`, and records where each weight must be set."""
        self.network = copy_with(network, lambda parameter: parameter)
        self._names = {id(parameter): name for name, parameter in self.network.named_parameters()}
        # For each weight's name, these hold the functions that install a new value, and the layers that
        # may keep a converted copy of it.
        self._setters: dict[str, list[Callable[[Tensor], Any]]] = {name: [] for name in self._names.values()}
        self._layers: dict[str, list[Linear]] = {name: [] for name in self._names.values()}
        # Text never runs through an image tower, so its layers need no converted copy.
        self._towers = set(towers(self.network.model).values())
        if fast:
            self._speed_up(self.network)
            shorten_blocks(self.network)
            shorten_delta_nets(self.network)
        for parameter in self.network.parameters():
            self._setters[self._names[id(parameter)]].append(partial(setattr, parameter, "data"))
        if self._own_weights:
            self.load({name: weight for name, weight in network.named_parameters() if weight.requires_grad})

    def _speed_up(self, parent: nn.Module) -> None:
        """Replaces the plain linear and LoRA layers below `parent` with their inference-only versions."""
        for key, child in list(parent.named_children()):
            # Mamba multiplies by the weight of `dt_proj` itself, and never calls the layer.
            if child in self._towers or key == "dt_proj":
                continue
            if isinstance(child, Nf4Linear):
                setattr(parent, key, Quantized(child, self.dtype))
            elif isinstance(child, nn.Linear) and type(child) in PLAIN_LINEAR:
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
        """Returns whether the copy with faster layers gives the original network's logits on the probe.

        It does not if the model reads a layer's weight directly instead of calling the layer.
        """
        tree = Tree.grow(network.probe_paths())

        def logits(candidate: Network) -> Tensor:
            with torch.no_grad(), compute_in(self.dtype, self.device):
                on_tree = candidate.head(candidate.tree_body(tree.tokens, Layout(tree.branches, self.device)))
                return torch.cat([on_tree, candidate.decode_probe()]) if candidate.is_recurrent else on_tree

        try:
            return disagreement(logits(self.network), logits(network)) < _TOLERANCE[self.dtype]
        except Exception:  # Any failure in the model's code rules the faster layers out.
            return False

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Turns on inference mode and the runner's precision inside the block."""
        with torch.inference_mode(), compute_in(self.dtype, self.device):
            yield

    def drop(self, names: Iterable[str]) -> None:
        """Frees the converted copies of these weights. They must be loaded again before the next pass."""
        for name in names:
            for layer in self._layers[name]:
                layer.matrix = layer.weight

    def load(self, weights: Mapping[str, Tensor]) -> None:
        """Sets these weights, by parameter name, in every layer that uses them."""
        for name, weight in weights.items():
            value = weight.detach().to(self.device, copy=self._own_weights)
            for setter in self._setters[name]:
                setter(value)
