"""Computes a long prompt once for several micro-batches, with the same gradient as if each had its own copy.

The prompt is run forward, and its keys and values are kept as leaves of the autograd graph. Each micro-batch
attends to them and runs its own backward pass, so the leaves gather gradient. One backward pass through the
prompt then takes that gradient to the weights. Memory holds the prompt and one micro-batch.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from itertools import groupby
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

T = TypeVar("T")


class SharedPrefix:
    """The tokens with which several micro-batches begin. Score those inside one `with` block."""

    def __init__(self, tokens: np.ndarray) -> None:
        self.tokens = tokens
        self._is_open = False
        self._anchor: Tensor | None = (
            None  # It depends on every layer's output. None until the prefix has run.
        )
        self._computed: list[Tensor] = []
        self._leaves: dict[nn.Module, list[Tensor]] = {}  # Each attention layer's keys and values.

    def __enter__(self) -> Self:
        self._is_open = True
        return self

    def __exit__(self, error_class: Any, *_: object) -> None:
        anchor, computed, leaves = self._anchor, self._computed, self._leaves
        self._is_open, self._anchor, self._computed, self._leaves = False, None, [], {}
        if error_class is not None or anchor is None or not anchor.requires_grad:
            return
        # A sharded block gathers its weights only when a gradient reaches its output, so the anchor gets one.
        tensors, grads = [anchor], [torch.zeros_like(anchor)]
        for tensor, leaf in zip(computed, (leaf for pair in leaves.values() for leaf in pair), strict=True):
            if leaf.grad is not None:
                tensors.append(tensor)
                grads.append(leaf.grad.to(tensor.dtype))
        torch.autograd.backward(tensors, grads)

    def compute_once(self, forward: Callable[[], Tensor]) -> None:
        """Runs the prefix, unless it has run in this block. `forward` must pass its keys to `record`."""
        assert self._is_open, "outside `with prefix`, its share of the gradient would be lost"
        if self._anchor is None:
            self._anchor = forward()

    def record(self, layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if self._is_open and layer not in self._leaves:  # Gradient checkpointing runs a layer again.
            self._computed += [key, value]
            # The leaves are in float32, since many small gradients are added up in them.
            self._leaves[layer] = [
                one.detach()
                .to(torch.promote_types(one.dtype, torch.float32))
                .requires_grad_(one.requires_grad)
                for one in (key, value)
            ]
        return key, value

    def prepend(self, layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        prefix_key, prefix_value = self._leaves[layer]
        return torch.cat([prefix_key, key]), torch.cat([prefix_value, value])


def sharing_prefixes(items: Iterable[T], prefix_of: Callable[[T], SharedPrefix | None]) -> Iterator[T]:
    """Yields micro-batches, or items that hold one, each within the `with` block of its prefix."""
    for prefix, neighbours in groupby(items, prefix_of):
        with prefix or nullcontext():
            yield from neighbours
