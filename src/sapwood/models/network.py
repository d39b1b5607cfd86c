"""A transformers model taken apart into body and head, with each part proved against the whole."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sapwood.errors import BadInput
from sapwood.models import attention, rotary
from sapwood.models.attention import Layout
from sapwood.models.tree import Branch, Tree
from sapwood.utils.hardware import compute_in
from sapwood.utils.pretrained import first_line

_TREE_LAYERS = {"full_attention", "sliding_attention"}


def disagreement(ours: Tensor, theirs: Tensor) -> float:
    """The largest difference between two sets of logits, relative to their size. NaN counts as infinite."""
    gap = (ours.cpu() - theirs.cpu()).abs().max() / theirs.abs().max().cpu().clamp(min=1e-6)
    return float(gap.nan_to_num(torch.inf))


class _Logits(torch.autograd.Function):
    """A linear layer that adds to its weight's gradient in place, where autograd would make a new one."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(hidden)
        context.weight = weight
        return hidden @ weight.T

    @staticmethod
    def backward(context: Any, given: Tensor) -> tuple[Tensor, None]:
        (hidden,), weight = context.saved_tensors, context.weight
        weight.grad = given.T @ hidden if weight.grad is None else weight.grad.addmm_(given.T, hidden)
        return given @ weight, None


class Network(nn.Module):
    def __init__(self, model: Any, vocabulary: int) -> None:
        super().__init__()
        self.model = model
        self.vocabulary = vocabulary  # a head may be wider than the tokenizer; the rest is never sampled
        config = model.config.get_text_config()
        self._softcap = getattr(config, "final_logit_softcapping", None)
        self._scale = (getattr(config, "logit_scale", None) or 1) / (
            getattr(config, "logits_scaling", None) or 1
        )
        self._own_attention = model.config._attn_implementation
        self._head_is_known = True
        self.no_tree: str | None = "it was not tried"  # why plain batches are used
        self.rope_switch = rotary.find_switch(model)
        self.cache_width = 0  # numbers that the tree's cache holds for each token, as measured on the probe

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def runs_blocks_once(self) -> bool:
        return self._head_is_known

    def _logits(self, tokens: Tensor, **inputs: Any) -> Tensor:
        return self.model(input_ids=tokens, use_cache=False, **inputs).logits

    def body(self, tokens: Tensor, **inputs: Any) -> Tensor:
        """What the model would feed to its head, which is given nothing to compute."""
        caught = []

        def catch(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
            caught.append(arguments[0])
            return arguments[0][:, :0]

        with (
            self.model.get_output_embeddings().register_forward_pre_hook(catch),
            rotary.following_marks(self.model, tokens, self.rope_switch),
        ):
            self._logits(tokens % rotary.LONG, **inputs)
        if not caught:
            raise BadInput(f"model: {type(self.model).__name__} does not call its output head")
        return caught[0]

    def tree_body(self, tokens: np.ndarray, layout: Layout) -> Tensor:
        ids = torch.as_tensor(tokens, device=self.device)[None]
        return self.body(ids, position_ids=layout.positions[None], layout=layout)[0]

    def head(self, hidden: Tensor) -> Tensor:
        layer = self.model.get_output_embeddings()
        if self._head_is_known:
            is_bare = type(layer) is nn.Linear and layer.bias is None and layer.weight.requires_grad
            if is_bare and not torch.is_autocast_enabled(hidden.device.type):
                logits = _Logits.apply(hidden, layer.weight)
            else:
                logits = layer(hidden).float()
            if self._scale != 1:
                logits = logits * self._scale
            if self._softcap:
                logits = torch.tanh(logits / self._softcap) * self._softcap
        else:
            # The model does something of its own to its logits: run it on one token, and swap ours in.
            with layer.register_forward_pre_hook(lambda *_: hidden[None]):
                logits = self.model(input_ids=hidden.new_zeros((1, 1), dtype=torch.long)).logits[0].float()
        return logits if logits.shape[1] <= self.vocabulary else logits[:, : self.vocabulary]

    def probe_paths(self) -> list[np.ndarray]:
        trunk, left, right = np.random.default_rng(0).integers(self.vocabulary, size=(3, 4))
        return [np.concatenate([trunk, left]), np.concatenate([trunk, right])]

    @torch.no_grad()
    def own_logits(self) -> Tensor:
        """The unaltered model's, on the probe."""
        ids = torch.as_tensor(np.stack(self.probe_paths()), device=self.device)
        with self.own_attention():
            return self._logits(ids).flatten(0, 1)[:, : self.vocabulary].float()

    @contextmanager
    def own_attention(self) -> Iterator[None]:
        before = self.model.config._attn_implementation
        self.model.config._attn_implementation = self._own_attention
        try:
            yield
        finally:
            self.model.config._attn_implementation = before

    @torch.no_grad()
    def choose_path(self, dtype: torch.dtype) -> None:
        """Turns the tree on if it gives what the model itself gives in float32, and runs in `dtype`."""
        if self.model.get_output_embeddings() is None:
            raise BadInput(f"model: {type(self.model).__name__} has no output head")
        try:
            expected = self.own_logits()
        except Exception as error:  # whatever the model's code raises
            name = type(self.model).__name__
            raise BadInput(f"model: {name} fails on a short text: {first_line(error)}") from error
        ids = torch.as_tensor(np.stack(self.probe_paths()), device=self.device)
        hidden = self.body(ids).flatten(0, 1)
        self._head_is_known = disagreement(self.head(hidden), expected) < 1e-4
        changed = ids.clone()
        changed[:, -1] = (ids[:, -1] + 1) % self.vocabulary
        if disagreement(self.body(changed)[:, :-1], hidden.unflatten(0, ids.shape)[:, :-1]) > 1e-4:
            raise BadInput(f"model: {type(self.model).__name__} looks at later tokens, so it is not causal")
        self.model.config._attn_implementation = attention.NAME
        self.no_tree = None
        try:
            reason = self._try_tree(expected, dtype)
        except Exception as error:  # any failure of foreign code means the same thing
            reason = f"its attention cannot be replaced ({type(error).__name__})"
        if reason:
            self.use_plain_batches(reason)

    def use_plain_batches(self, reason: str) -> None:
        self.no_tree, self.model.config._attn_implementation = reason, self._own_attention

    def _try_tree(self, expected: Tensor, dtype: torch.dtype) -> str | None:
        config = self.model.config.get_text_config()
        if others := set(getattr(config, "layer_types", None) or ()) - _TREE_LAYERS:
            return f"it has layers of kind {', '.join(sorted(others))}"
        if not self._head_is_known:
            return "it changes its logits in a way of its own"
        if getattr(self.model, "_is_stateful", False):
            return "it carries a recurrent state"
        if self._ignores_window(config, expected):
            for module in self.model.modules():
                vars(module)["ignores_window"] = True
        tree = Tree.grow(self.probe_paths())
        layout = Layout(tree.branches, self.device)
        logits = self.head(self.tree_body(tree.tokens, layout)[np.concatenate(tree.slots)])
        if layout.layers_seen < getattr(config, "num_hidden_layers", 1):
            return "its attention cannot be replaced"
        if layout.met_mask:
            return "it masks its attention in a way of its own"
        if disagreement(logits, expected) > 1e-4:
            return "it gives other logits on a tree"
        if disagreement(self._decode_probe(), expected[: len(tree.slots[0])]) > 1e-4:
            return "it gives other logits from a cache"
        if dtype != torch.float32:
            with compute_in(dtype, self.device):
                self.tree_body(tree.tokens, Layout(tree.branches, self.device))
        return None

    def _ignores_window(self, config: Any, expected: Tensor) -> bool:
        """A config may state a window that its model never reads, and the probe is too short to show it."""
        if getattr(config, "is_heterogeneous", False) or not getattr(config, "sliding_window", None):
            return False
        if any(getattr(module, "sliding_window", None) for module in self.model.modules()):
            return False
        window, config.sliding_window = config.sliding_window, 1 if config.sliding_window > 1 else 2
        try:
            return disagreement(self.own_logits(), expected) < 1e-6
        finally:
            config.sliding_window = window

    def _decode_probe(self) -> Tensor:
        """The logits of the first path, with its last token in a pass of its own, as a sampler has it."""
        path = self.probe_paths()[0]
        slots, last = np.arange(len(path)), len(path) - 1
        cache: list[tuple[Tensor, Tensor]] = []

        def fill(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            cache.append((key, value))
            return key, value

        def extend(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            keys, values = cache.pop(0)
            return torch.cat([keys, key]), torch.cat([values, value])

        prompt = self.tree_body(path[:last], Layout([Branch(slots[:last], 0)], self.device, fill))
        self.cache_width = sum(key[0].numel() + value[0].numel() for key, value in cache)
        decoded = self.tree_body(path[last:], Layout([Branch(slots, last)], self.device, extend))
        return self.head(torch.cat([prompt, decoded]))
