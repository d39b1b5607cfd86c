"""The plan of a forward pass over a tree, and the attention function that transformers calls with it."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from transformers import AttentionInterface

from sapwood.models.attention.blocks import Blocks
from sapwood.models.attention.flex import FlexPages, FlexTree
from sapwood.models.attention.fused import has_fused_path, try_fused
from sapwood.models.attention.kernel import NO_WINDOW, AttentionOptions
from sapwood.models.attention.pages import PAGE_SIZE, Pages, PageTable
from sapwood.models.attention.tiles import Tiles
from sapwood.models.tree import Branch
from sapwood.utils.transfer import to_device

NAME = "sapwood_tree"

_TILED_DEVICES = ("cuda", "mps")
_TILED_AREA = 1 << 22  # Tiles serve a pass with at most this many pairs of a query and one of its ancestors.
_GATHERED_KEYS = 3000  # They also serve decoding, up to this many tokens in all sequences together.

# Adds one layer's new keys and values to a cache, and returns all that the cache holds for that layer.
Store = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class Layout:
    """The plan of one forward pass over a tree: each token's position, and the keys that it attends to.

    A sampler passes `store`, which adds the new keys and values to its cache and returns the whole cache. The
    tokens of `decoding` come before those of `branches`.
    """

    def __init__(
        self,
        branches: Sequence[Branch],
        device: torch.device,
        store: Store | None = None,
        decoding: PageTable | None = None,
    ) -> None:
        self.branches, self.store, self._device = branches, store, device
        # The update sets this to carry keys and values from one pass to another. See `models/prefix.py`.
        self.carry: Callable[[nn.Module, Tensor, Tensor], tuple[Tensor, Tensor]] | None = None
        # These two record what the model did, so that a caller can check that tree attention took effect.
        self.layers_seen = 0
        self.met_mask = False  # transformers makes no mask for this attention, so any is the model's own.
        self._stored = WeakIdKeyDictionary()
        self._decoding = decoding
        # Gathering a few keys is quicker than the several calls that read them in place.
        self.reads_in_place = decoding is not None and decoding.positions.sum() > _GATHERED_KEYS
        self._decoded_count = len(decoding.positions) if decoding else 0
        positions = [decoding.positions] if decoding else []
        positions += [np.arange(branch.start, len(branch.slots)) for branch in branches]
        self.positions = to_device(np.concatenate(positions), device)
        area = sum(int(some.sum()) for some in positions[bool(decoding) :])
        # Tiles suit branches of one token each, as an engine without pages decodes them, at any length.
        self._decodes_branches = store is not None and all(
            len(one.slots) == one.start + 1 for one in branches
        )
        self._prefers_tiles = self._decodes_branches or (
            device.type in _TILED_DEVICES and area <= _TILED_AREA
        )

    @cached_property
    def _pages(self) -> Pages:
        assert self._decoding is not None
        return Pages(self._decoding, self._device)

    @cached_property
    def _gathered_pages(self) -> Tiles:
        assert self._decoding is not None
        return Tiles(self._decoding.as_branches(), self._device)

    @cached_property
    def _blocks(self) -> Blocks:
        return Blocks(self.branches, self._device)

    @cached_property
    def _tiles(self) -> Tiles:
        return Tiles(self.branches, self._device)

    @cached_property
    def _flex_pages(self) -> FlexPages:
        assert self._decoding is not None
        return FlexPages(self._decoding, self._device)

    @cached_property
    def _flex_tree(self) -> FlexTree:
        return FlexTree(self.branches, self._device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        # The fused kernel reads each head's numbers as neighbours, and does not check that they are.
        query, key, value = (one if one.stride(-1) == 1 else one.contiguous() for one in (query, key, value))
        decoded = self._decoded_count
        outputs = []
        if decoded:
            outputs.append(self._attend_to_pages((query[:decoded], key, value), options))
        if self.branches:
            outputs.append(self._attend_on_tree((query[decoded:] if decoded else query, key, value), options))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _attend_to_pages(self, states: tuple[Tensor, Tensor, Tensor], options: AttentionOptions) -> Tensor:
        assert self._decoding is not None
        if self._decoding.page_size == PAGE_SIZE:
            output = try_fused(lambda: self._flex_pages, True, states, options)
            if output is not None:
                return output
        plan = self._gathered_pages if _fits_tiles(options) and not self.reads_in_place else self._pages
        return plan.attend(*states, options)

    def _attend_on_tree(self, states: tuple[Tensor, Tensor, Tensor], options: AttentionOptions) -> Tensor:
        if not self._decodes_branches:
            output = try_fused(lambda: self._flex_tree, False, states, options)
            if output is not None:
                return output
        plan = self._tiles if _fits_tiles(options) and self._prefers_tiles else self._blocks
        return plan.attend(*states, options)

    def with_cached(self, key: Tensor, value: Tensor, origin: Tensor | None) -> tuple[Tensor, Tensor]:
        """Stores a layer's new keys and values, and returns them together with the cached ones.

        `origin` is the key tensor as the model made it. Layers that pass the same one, as Gemma 4's last
        layers do, share their part of the cache.
        """
        if self.store is None:
            return key, value
        if origin is None:
            return self.store(key, value)
        if origin not in self._stored:
            self._stored[origin] = self.store(key, value)
        return self._stored[origin]


def _fits_tiles(options: AttentionOptions) -> bool:
    return options.sinks is None and not options.softcap


def window_of(module: nn.Module, arguments: dict[str, Any]) -> int:
    """Returns the size of an attention layer's sliding window, which is a huge number if it has none."""
    if "sliding_window" in arguments:
        return arguments["sliding_window"] or NO_WINDOW
    if getattr(module, "ignores_window", False):
        return NO_WINDOW
    # Some models apply their window through the mask alone.
    config: Any = getattr(module, "config", None)
    if getattr(config, "is_heterogeneous", False):
        config = config.per_layer_config[module.layer_idx]
    layer_types = getattr(config, "layer_types", None)
    if layer_types and layer_types[module.layer_idx] != "sliding_attention":
        return NO_WINDOW
    return getattr(config, "sliding_window", None) or NO_WINDOW


def tree_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    layout: Layout,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **arguments: Any,
) -> tuple[Tensor, None]:
    """Computes tree attention behind the interface that transformers expects of an attention function.

    The inputs have the shape [1, heads, tokens, width], and the output has [1, tokens, heads, width].
    """
    layout.met_mask |= attention_mask is not None
    origin = key  # The cache recognises layers that share their keys by this tensor's identity.
    options = AttentionOptions(window_of(module, arguments), scaling, softcap, sinks=s_aux)
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    if layout.carry:
        key, value = layout.carry(module, key, value)
    return attend(query, key, value, layout, options, origin)[None], None


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: Layout,
    options: AttentionOptions,
    origin: Tensor | None = None,
) -> Tensor:
    """Lets each query attend to its ancestors. The inputs and the output are [tokens, heads, width]."""
    layout.layers_seen += 1
    device = query.device.type
    autocasts = torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device) if autocasts else query.dtype
    if autocasts and device == "cpu" and torch.is_grad_enabled() and not has_fused_path(query):
        dtype = torch.float32  # On a CPU, attention's backward pass is several times slower in bfloat16.
    key, value = layout.with_cached(key.to(dtype), value.to(dtype), origin)
    with torch.autocast(device, enabled=False) if autocasts else nullcontext():
        return layout.attend(query.to(dtype), key, value, options)


AttentionInterface.register(NAME, tree_attention)
