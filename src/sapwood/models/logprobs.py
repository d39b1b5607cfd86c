"""Log-probabilities of sampled tokens, a chunk of logits at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

CHUNK_LOGITS = 8_000_000  # small enough for malloc to reuse; a GPU takes `KEPT_LOGITS` at once
KEPT_LOGITS = 1 << 26  # for the backward pass, which computes any others again


class _Chosen(torch.autograd.Function):
    """The chosen log-probabilities and the entropy. Autograd's own backward would make six more chunks."""

    @staticmethod
    def forward(context: Any, logits: Tensor, rows: Tensor, tokens: Tensor, with_entropy: bool) -> Tensor:
        logprobs = torch.log_softmax(logits, -1)
        columns, entropy = [logprobs[rows, tokens]], None
        if with_entropy:
            entropy = -logprobs.clamp_(min=-1e4).exp().mul_(logprobs).sum(-1)
            columns.append(entropy[rows])
        context.save_for_backward(logprobs, entropy, rows, tokens)
        return torch.stack(columns, 1)

    @staticmethod
    def backward(context: Any, given: Tensor) -> tuple[Tensor, None, None, None]:
        logprobs, entropy, rows, tokens = context.saved_tensors
        totals = given.new_zeros(len(logprobs), given.shape[1]).index_add_(0, rows, -given)
        factor = totals[:, :1]
        if entropy is not None:
            factor = torch.addcmul(factor + totals[:, 1:] * entropy[:, None], totals[:, 1:], logprobs)
        gradient = logprobs.exp().mul_(factor)
        return gradient.index_put_((rows, tokens), given[:, 0], accumulate=True), None, None, None


def chosen_logprobs(
    head: Callable[[Tensor], Tensor],
    vocabulary: int,
    hidden: Tensor,
    slots: np.ndarray,
    chosen: np.ndarray,
    temperature: float,
    with_entropy: bool,
) -> tuple[Tensor, Tensor | None]:
    """For each decision, the token `chosen` after `hidden[slot]`. Decisions at one slot share its logits."""

    def score(states: Tensor, rows: Tensor, tokens: Tensor) -> Tensor:
        logits = head(states)
        return _Chosen.apply(logits if temperature == 1 else logits / temperature, rows, tokens, with_entropy)

    def on_device(array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=hidden.device)

    distinct, rows = np.unique(slots, return_inverse=True)
    order = np.argsort(rows, kind="stable")
    rows, chosen = rows[order], chosen[order].astype(np.int64)
    size = max(1, (CHUNK_LOGITS if hidden.is_cpu else KEPT_LOGITS) // vocabulary)
    kept = max(1, KEPT_LOGITS // (size * vocabulary))
    chunks = hidden[on_device(distinct)].split(size)
    results = []
    for index, states in enumerate(chunks):
        inside = slice(*np.searchsorted(rows, [index * size, (index + 1) * size]))
        arguments = (states, on_device(rows[inside] - index * size), on_device(chosen[inside]))
        # Backward needs the last chunks first.
        keep = index >= len(chunks) - kept or not torch.is_grad_enabled()
        results.append(score(*arguments) if keep else checkpoint(score, *arguments, use_reentrant=False))
    scores = torch.cat(results)[on_device(np.argsort(order))]
    return scores[:, 0], scores[:, 1] if with_entropy else None
