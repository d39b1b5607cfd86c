"""Splits a transformers model into body and head, and checks on a short probe that the split is exact."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sapwood.errors import BadInput
from sapwood.models import attention, recurrent, rotary
from sapwood.models.attention import Layout, PageTable, fused
from sapwood.models.tree import Branch, Tree
from sapwood.utils.hardware import compute_in
from sapwood.utils.pretrained import first_line
from sapwood.utils.transfer import to_device

_TREE_LAYERS = {"full_attention", "sliding_attention"}
_RECURRENT_LAYERS = {"linear_attention", "conv", "hybrid"}
_TOKENWISE_LAYERS = {"mlp", "moe", "dummy"}  # In a hybrid, a layer may have neither attention nor a state.


def disagreement(ours: Tensor, theirs: Tensor) -> float:
    """Returns the largest difference between two tensors, relative to the largest entry of `theirs`.

    NaN counts as an infinite difference.
    """
    gap = (ours.cpu() - theirs.cpu()).abs().max() / theirs.abs().max().cpu().clamp(min=1e-6)
    return float(gap.nan_to_num(torch.inf))


class _InPlaceGradientLinear(torch.autograd.Function):
    """A linear layer that adds to its weight's gradient in place, where autograd would allocate another."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(hidden)
        context.weight = weight
        return hidden @ weight.T

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        (hidden,) = context.saved_tensors
        weight = context.weight
        if weight.grad is None:
            weight.grad = grad_output.T @ hidden
        else:
            weight.grad.addmm_(grad_output.T, hidden)
        return grad_output @ weight, None


class Network(nn.Module):
    """A transformers model whose hidden states and logits can be computed separately.

    That lets a caller compute logits only where it needs them. Call `choose_path` once after loading, to
    decide whether the model runs on a prefix tree or on padded batches.
    """

    def __init__(self, model: Any, vocabulary: int) -> None:
        super().__init__()
        self.model = model
        self.vocabulary = vocabulary  # A head may be wider than this. Its other tokens are never sampled.
        config = model.config.get_text_config()
        self._softcap = getattr(config, "final_logit_softcapping", None)
        multiplier = getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", None) or 1
        divisor = getattr(config, "logits_scaling", None) or 1
        self._scale = multiplier / divisor
        self._own_attention = model.config._attn_implementation
        self._head_is_known = True  # Whether `head` can reproduce the logits without running the model.
        self.why_no_tree: str | None = "it was not tried"  # Why padded batches are used, or None on the tree.
        self.rope_switch = rotary.find_switch(model)
        self.cache_width = 0  # How many numbers the KV cache holds for each token, measured on the probe.
        self.is_recurrent = False  # Whether it runs on the tree with layers that carry a state.
        self.state_bytes = 0  # The size of one sequence's state in those layers, measured on the probe.
        self.resumes_state = False  # Whether those layers can read several tokens from a state.

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def runs_blocks_once(self) -> bool:
        """Whether scoring a micro-batch runs each block exactly once, as sharding by block requires."""
        return self._head_is_known

    def _logits(self, tokens: Tensor, **inputs: Any) -> Tensor:
        return self.model(input_ids=tokens, use_cache=False, **inputs).logits

    def body(self, tokens: Tensor, **inputs: Any) -> Tensor:
        """Returns the hidden states that the model would feed to its head, without computing logits."""
        caught = []

        def catch(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
            caught.append(arguments[0])
            return arguments[0][:, :0]  # The head gets no positions, so it has nothing to compute.

        with (
            self.model.get_output_embeddings().register_forward_pre_hook(catch),
            rotary.following_marks(self.model, tokens, self.rope_switch),
        ):
            self._logits(tokens % rotary.LONG, **inputs)
        if not caught:
            raise BadInput(f"model: {type(self.model).__name__} does not call its output head")
        return caught[0]

    def tree_body(self, tokens: np.ndarray, layout: Layout) -> Tensor:
        """Returns the hidden state of each token of a flattened prefix tree."""
        ids = to_device(tokens, self.device)[None]
        return self.body(ids, position_ids=layout.positions[None], layout=layout)[0]

    def head(self, hidden: Tensor) -> Tensor:
        """Returns the float32 logits of these hidden states, for the tokens that the tokenizer has."""
        layer = self.model.get_output_embeddings()
        if self._head_is_known:
            is_plain = type(layer) is nn.Linear and layer.bias is None
            if is_plain and layer.weight.requires_grad and not torch.is_autocast_enabled(hidden.device.type):
                logits = _InPlaceGradientLinear.apply(hidden, layer.weight)
            else:
                logits = layer(hidden).float()
            if self._scale != 1:
                logits = logits * self._scale
            if self._softcap:
                logits = torch.tanh(logits / self._softcap) * self._softcap
        else:
            # The model changes its logits in an unknown way. So it runs on one dummy token, and a hook
            # swaps these hidden states in before its head.
            with layer.register_forward_pre_hook(lambda *_: hidden[None]):
                logits = self.model(input_ids=hidden.new_zeros((1, 1), dtype=torch.long)).logits[0].float()
        return logits if logits.shape[1] <= self.vocabulary else logits[:, : self.vocabulary]

    def probe_paths(self) -> list[np.ndarray]:
        """Returns the probe: two fixed sequences of eight random tokens, which share their first four."""
        trunk, left, right = np.random.default_rng(0).integers(self.vocabulary, size=(3, 4))
        return [np.concatenate([trunk, left]), np.concatenate([trunk, right])]

    @torch.no_grad()
    def own_logits(self) -> Tensor:
        """Returns the logits that the unaltered model gives on the probe, with one row for each token."""
        ids = to_device(np.stack(self.probe_paths()), self.device)
        with self.own_attention():
            return self._logits(ids).flatten(0, 1)[:, : self.vocabulary].float()

    @contextmanager
    def own_attention(self) -> Iterator[None]:
        """Puts back the attention implementation that the model was loaded with, inside the block."""
        before = self.model.config._attn_implementation
        self.model.config._attn_implementation = self._own_attention
        try:
            yield
        finally:
            self.model.config._attn_implementation = before

    @torch.no_grad()
    def choose_path(self, dtype: torch.dtype) -> None:
        """Switches to tree attention if that reproduces the model's float32 logits and runs in `dtype`.

        Otherwise `why_no_tree` says why not. A model that fails on the probe, or is not causal, raises
        `BadInput`.
        """
        if self.model.get_output_embeddings() is None:
            raise BadInput(f"model: {type(self.model).__name__} has no output head")
        try:
            expected = self.own_logits()
        except Exception as error:  # The model's code may raise anything.
            name = type(self.model).__name__
            raise BadInput(f"model: {name} fails on a short text: {first_line(error)}") from error
        ids = to_device(np.stack(self.probe_paths()), self.device)
        hidden = self.body(ids).flatten(0, 1)
        self._head_is_known = disagreement(self.head(hidden), expected) < 1e-4
        changed = ids.clone()
        changed[:, -1] = (ids[:, -1] + 1) % self.vocabulary
        if disagreement(self.body(changed)[:, :-1], hidden.unflatten(0, ids.shape)[:, :-1]) > 1e-4:
            raise BadInput(f"model: {type(self.model).__name__} looks at later tokens, so it is not causal")
        self.model.config._attn_implementation = attention.NAME
        self.why_no_tree = None
        try:
            reason = self._try_tree(expected, dtype)
        except Exception as error:  # Any failure in the model's code rules the tree out.
            reason = f"its attention cannot be replaced ({type(error).__name__})"
        if reason:
            self.use_plain_batches(reason)

    def use_plain_batches(self, reason: str) -> None:
        """Turns tree attention off, and records the reason for the warning that the user sees."""
        self.why_no_tree = reason
        self.is_recurrent = False
        self.model.config._attn_implementation = self._own_attention

    def _try_tree(self, expected: Tensor, dtype: torch.dtype) -> str | None:
        """Runs the probe on a prefix tree, and returns why the model cannot use one, or None if it can."""
        config = self.model.config.get_text_config()
        layer_types = getattr(config, "layer_types", None) or ()
        mixers = recurrent.find_mixers(self.model)
        known_types = _TREE_LAYERS | _RECURRENT_LAYERS | _TOKENWISE_LAYERS if mixers else _TREE_LAYERS
        if other_types := set(layer_types) - known_types:
            return f"it has layers of kind {', '.join(sorted(other_types))}"
        if not self._head_is_known:
            return "it changes its logits in a way of its own"
        if mixers:
            if reason := self._wrap_mixers(mixers, config):
                return reason
        elif getattr(self.model, "_is_stateful", False):
            return "it carries a recurrent state"
        if self._ignores_window(config, expected):
            for module in self.model.modules():
                vars(module)["ignores_window"] = True
        tree = Tree.grow(self.probe_paths())
        layout = Layout(tree.branches, self.device)
        logits = self.head(self.tree_body(tree.tokens, layout)[np.concatenate(tree.slots)])
        tokenwise_layers = sum(kind in _TOKENWISE_LAYERS for kind in layer_types)
        if layout.layers_seen < getattr(config, "num_hidden_layers", 1) - tokenwise_layers:
            return "it carries a recurrent state" if mixers else "its attention cannot be replaced"
        if layout.met_mask:
            return "it masks its attention in a way of its own"
        if disagreement(logits, expected) > 1e-4:
            return "it gives other logits on a tree"
        if disagreement(self.decode_probe(), expected[: len(tree.slots[0])]) > 1e-4:
            return "it gives other logits from a cache"
        if dtype != torch.float32:
            self._try_precision(tree, dtype)
        return None

    def _try_precision(self, tree: Tree, dtype: torch.dtype) -> None:
        """Runs the probe in the run's precision. On a GPU, that also tests each use of the fused kernel."""
        with compute_in(dtype, self.device):
            self.tree_body(tree.tokens, Layout(tree.branches, self.device))
        if self.device.type not in fused.FUSED_DEVICES:
            return
        with compute_in(dtype, self.device), torch.enable_grad():
            self.tree_body(tree.tokens, Layout(tree.branches, self.device))
        fused.try_decoding()

    def _wrap_mixers(self, mixers: dict[nn.Module, nn.Module], config: Any) -> str | None:
        """Makes the recurrent layers follow a tree, or returns why they cannot."""
        if self.rope_switch is not None:
            return "it has both recurrent layers and longrope"
        try:
            self.resumes_state = recurrent.wrap_mixers(mixers, config.hidden_size)
        except Exception as error:  # Any failure in the model's code rules the tree out.
            return f"its recurrent layers cannot be given a state ({type(error).__name__})"
        self.is_recurrent = True
        return None

    def _ignores_window(self, config: Any, expected: Tensor) -> bool:
        """Returns whether the config states a sliding window that the model never applies.

        The probe is shorter than any real window, so this shrinks the window and sees if the logits change.
        """
        if getattr(config, "is_heterogeneous", False) or not getattr(config, "sliding_window", None):
            return False
        if any(getattr(module, "sliding_window", None) for module in self.model.modules()):
            return False
        window = config.sliding_window
        config.sliding_window = 1 if config.sliding_window > 1 else 2
        try:
            return disagreement(self.own_logits(), expected) < 1e-6
        finally:
            config.sliding_window = window

    def decode_probe(self) -> Tensor:
        """Returns the logits of the probe's first sequence, with its last token decoded from a KV cache.

        This is how a sampler calls the model. It also measures `cache_width` and `state_bytes`.
        """
        path = self.probe_paths()[0]
        slots = np.arange(len(path))
        last = len(path) - 1
        cache: list[tuple[Tensor, Tensor]] = []

        def fill(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            cache.append((key, value))
            return key, value

        def extend(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            keys, values = cache.pop(0)
            return torch.cat([keys, key]), torch.cat([values, value])

        reading = Layout([Branch(slots[:last], 0)], self.device, fill)
        two_pages = PageTable(4, np.array([0, 1]), np.array([0, 4]), np.array([2]), np.array([last]))
        decoding = Layout([], self.device, extend, two_pages)
        decoding.reads_in_place = True  # The probe is short, but it must test what long sequences use.
        state: recurrent.State = {}
        if self.is_recurrent:
            ends = {last - 1: state}
            scan = recurrent.TreeScan(reading.branches, self.device, self.resumes_state, ends, list(ends))
            recurrent.with_scan(reading, scan)
            recurrent.with_scan(decoding, partial(recurrent.decode, state))
        prompt = self.tree_body(path[:last], reading)
        self.cache_width = sum(key[0].numel() + value[0].numel() for key, value in cache) or 1
        self.state_bytes = sum(tensor.nbytes for tensor in state.values())
        decoded = self.tree_body(path[last:], decoding)
        return self.head(torch.cat([prompt, decoded]))
