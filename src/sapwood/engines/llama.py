"""A faster decoder block for sampling from Llama, Mistral and Qwen: the same arithmetic in fewer calls.

In decoding, the overhead of calls costs as much as the matrix products. The learner keeps the model's own
block, so each step's log-probability gap tests this one.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from sapwood.engines.linear import Linear, Lora
from sapwood.models.attention import AttentionOptions, Layout, attend, window_of

_BLOCKS = {"LlamaDecoderLayer", "MistralDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer"}


def shorten_blocks(model: nn.Module) -> None:
    """Gives each supported block the faster forward. Its linear layers must have been replaced already."""
    block: Any
    for block in model.modules():
        if type(block).__name__ in _BLOCKS and block.self_attn.config.hidden_act == "silu":
            layers = [getattr(block.self_attn, f"{name}_proj") for name in "qkvo"]
            layers += [getattr(block.mlp, f"{name}_proj") for name in ("gate", "up", "down")]
            if all(isinstance(layer, Linear | Lora) for layer in layers):
                block.forward = _FastBlock(block, layers).forward


def _normed(norm: Any, x: Tensor) -> Tensor:
    return torch.rms_norm(x.float(), x.shape[-1:], norm.weight, norm.variance_epsilon)


class _FastBlock:
    """One decoder block, which calls its projections directly and rotates queries and keys together."""

    def __init__(self, block: Any, layers: list[Linear | Lora]) -> None:
        attention = block.self_attn
        self.query, self.key, self.value, self.out, self.gate, self.up, self.down = (
            layer.product for layer in layers
        )
        self.first_norm = block.input_layernorm
        self.second_norm = block.post_attention_layernorm
        self.head_norms = (attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else None
        self.heads = attention.config.num_attention_heads
        self.width = attention.head_dim
        self.attend = partial(attend, options=AttentionOptions(window_of(attention, {}), attention.scaling))

    def forward(
        self, hidden: Tensor, *, position_embeddings: tuple[Tensor, Tensor], layout: Layout, **_: Any
    ) -> Tensor:
        x = hidden[0]
        rows = x.shape[0]
        half = self.width // 2
        normed = _normed(self.first_norm, x)
        query_key = torch.cat([self.query(normed), self.key(normed)], 1).view(rows, -1, self.width)
        if self.head_norms:
            parts = query_key.tensor_split([self.heads], 1)
            query_key = torch.cat(list(map(_normed, self.head_norms, parts)), 1)
        # This applies the rotary embedding, with `swapped` as transformers' `rotate_half`.
        cos, sin = position_embeddings
        swapped = query_key.roll(half, -1)
        swapped[..., :half].neg_()
        query_key = (query_key * cos.view(rows, 1, -1)).addcmul_(swapped, sin.view(rows, 1, -1))
        query, key = query_key.tensor_split([self.heads], 1)
        value = self.value(normed).unflatten(1, (-1, self.width))
        x = x + self.out(self.attend(query, key, value, layout).flatten(1))
        normed = _normed(self.second_norm, x)
        gated = silu(self.gate(normed), inplace=True).mul_(self.up(normed))
        return x.add_(self.down(gated))[None]
