"""Attention over a part of the keys. Parts are joined by their log-sum-exp, as in FlashAttention.

Tensors have the shape [batch, heads, tokens, width]. Several query heads may share a key head.
"""

from typing import NamedTuple

import torch
from torch import Tensor

NO_WINDOW = 2**31 - 1
# This is added to the score of a hidden key. It is finite, so that a row with no visible key gives no NaN.
HIDDEN = -1e30
_LONG_KEYS = 256


class AttentionOptions(NamedTuple):
    """What one attention layer asks for."""

    window: int = NO_WINDOW
    scaling: float | None = None
    softcap: float | None = None
    sinks: Tensor | None = None  # For each head, the score of an extra key whose value is zero.


def is_fused(query: Tensor, value: Tensor, options: AttentionOptions) -> bool:
    """Whether torch has a kernel for this, which never holds all the scores at once."""
    return query.is_cpu and not options.softcap and query.shape[-1] == value.shape[-1]


def partial_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, options: AttentionOptions
) -> tuple[Tensor, Tensor]:
    """Returns the output, and the log-sum-exp of each query's scores.

    With `causal`, which needs the fused kernel, query i sees the first i + 1 keys.
    """
    if is_fused(query, value, options):
        return torch._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, 0.0, causal, attn_mask=mask, scale=options.scaling
        )
    scores, _ = _scores(query, key, mask, options)
    total = scores.logsumexp(-1)
    weights = scores.softmax(-1).to(value.dtype)
    return _unfolded(_folded(weights, key) @ value, query), total


def partial_attention_backward(
    grad: Tensor,
    inputs: tuple[Tensor, Tensor, Tensor],
    output: Tensor,
    total: Tensor,
    mask: Tensor | None,
    causal: bool,
    options: AttentionOptions,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns this part's share of the inputs' gradients. `output` and `total` are those of all parts."""
    query, key, value = inputs
    if is_fused(query, value, options):
        key_heads, repeats = key.shape[1], query.shape[1] // key.shape[1]
        # The kernel gives each thread whole key heads. If they divide unevenly, repeated ones do better.
        is_repeated = repeats > 1 and key.shape[2] >= _LONG_KEYS and key_heads % torch.get_num_threads() > 0
        if is_repeated:
            key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
        grad_query, *others = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
            grad, query, key, value, output, total, 0.0, causal, attn_mask=mask, scale=options.scaling
        )
        if is_repeated:
            others = [one.unflatten(1, (key_heads, repeats)).sum(2) for one in others]
        return grad_query, others[0], others[1]
    scores, slope = _scores(query, key, mask, options)
    weights = (scores - total[..., None]).exp()
    grad_weights = _unfolded(_folded(grad, key) @ value.mT, query)
    expected = (grad.to(total.dtype) * output).sum(-1, keepdim=True)
    grad_scores = _folded((weights * (grad_weights - expected) * slope).to(query.dtype), key)
    grad_value = _folded(weights.to(value.dtype), key).mT @ _folded(grad, key)
    return _unfolded(grad_scores @ key, query), grad_scores.mT @ _folded(query, key), grad_value


def _scores(
    query: Tensor, key: Tensor, mask: Tensor | None, options: AttentionOptions
) -> tuple[Tensor, Tensor | float]:
    """Returns the masked scores in at least float32, and their derivative by the raw products."""
    scaling = options.scaling or query.shape[-1] ** -0.5
    products = _unfolded(_folded(query, key) @ key.mT, query)
    scores = products.to(torch.promote_types(query.dtype, torch.float32)) * scaling
    slope: Tensor | float = scaling
    if options.softcap:
        capped = torch.tanh(scores / options.softcap)
        scores, slope = capped * options.softcap, scaling * (1 - capped.square())
    return scores if mask is None else scores + mask, slope


def _folded(by_query_head: Tensor, key: Tensor) -> Tensor:
    """Puts the rows of the query heads that share a key head below each other, so keys are not repeated."""
    return by_query_head.reshape(len(by_query_head), key.shape[1], -1, by_query_head.shape[-1])


def _unfolded(by_key_head: Tensor, query: Tensor) -> Tensor:
    return by_key_head.view(*query.shape[:3], -1)
