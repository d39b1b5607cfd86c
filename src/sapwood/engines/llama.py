"""The block of Llama and its kin, for sampling: the same arithmetic in fewer calls.

In decoding, the calls cost as much as the products. The learner keeps the model's own block, so each step's
log-probability gap tests this one.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from sapwood.engines.linear import Linear, Lora
from sapwood.models.attention import Layout, attend, window_of

_BLOCKS = {"LlamaDecoderLayer", "MistralDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer"}


def shorten_blocks(model: nn.Module) -> None:
    """Of a model whose linear layers have been replaced."""
    block: Any
    for block in model.modules():
        if type(block).__name__ in _BLOCKS and block.self_attn.config.hidden_act == "silu":
            layers = [getattr(block.self_attn, f"{name}_proj") for name in "qkvo"]
            layers += [getattr(block.mlp, f"{name}_proj") for name in ("gate", "up", "down")]
            if all(isinstance(layer, Linear | Lora) for layer in layers):
                block.forward = _Block(block, layers).forward


def _normed(norm: Any, x: Tensor) -> Tensor:
    return torch.rms_norm(x.float(), x.shape[-1:], norm.weight, norm.variance_epsilon)


class _Block:
    def __init__(self, block: Any, layers: list[Linear | Lora]) -> None:
        own = block.self_attn
        self.query, self.key, self.value, self.out, self.gate, self.up, self.down = (
            layer.product for layer in layers
        )
        self.first_norm, self.second_norm = block.input_layernorm, block.post_attention_layernorm
        self.head_norms = (own.q_norm, own.k_norm) if hasattr(own, "q_norm") else None
        self.heads, self.width = own.config.num_attention_heads, own.head_dim
        self.attend = partial(attend, window=window_of(own, {}), scaling=own.scaling)

    def forward(
        self, hidden: Tensor, *, position_embeddings: tuple[Tensor, Tensor], layout: Layout, **_: Any
    ) -> Tensor:
        x = hidden[0]
        rows, half = x.shape[0], self.width // 2
        normed = _normed(self.first_norm, x)
        turned = torch.cat([self.query(normed), self.key(normed)], 1).view(rows, -1, self.width)
        if self.head_norms:
            parts = turned.tensor_split([self.heads], 1)
            turned = torch.cat(list(map(_normed, self.head_norms, parts)), 1)
        cos, sin = position_embeddings
        swapped = turned.roll(half, -1)
        swapped[..., :half].neg_()
        turned = (turned * cos.view(rows, 1, -1)).addcmul_(swapped, sin.view(rows, 1, -1))
        query, key = turned.tensor_split([self.heads], 1)
        value = self.value(normed).unflatten(1, (-1, self.width))
        x = x + self.out(self.attend(query, key, value, layout).flatten(1))
        normed = _normed(self.second_norm, x)
        return x.add_(self.down(silu(self.gate(normed), inplace=True).mul_(self.up(normed))))[None]
