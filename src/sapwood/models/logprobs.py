"""Computes the log-probabilities of action tokens in chunks, so that all logits never exist at once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from sapwood.utils.transfer import to_device

# The logits in one chunk on a CPU, few enough for malloc to reuse. A GPU takes `KEPT_LOGITS` at once.
CHUNK_LOGITS = 8_000_000
# The logits that are kept for the backward pass, which computes any others again.
KEPT_LOGITS = 1 << 26


class _ChosenLogprobs(torch.autograd.Function):
    """Maps logits to a column of the chosen tokens' log-probabilities, and optionally one of entropies.

    The backward pass is written by hand, since autograd's would allocate six more tensors of the chunk's
    size.
    """

    @staticmethod
    def forward(context: Any, logits: Tensor, rows: Tensor, tokens: Tensor, with_entropy: bool) -> Tensor:
        logprobs = torch.log_softmax(logits, -1)
        columns = [logprobs[rows, tokens]]
        entropy = None
        if with_entropy:
            entropy = -logprobs.clamp_(min=-1e4).exp().mul_(logprobs).sum(-1)
            columns.append(entropy[rows])
        context.save_for_backward(logprobs, entropy, rows, tokens)
        return torch.stack(columns, 1)

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor, None, None, None]:
        logprobs, entropy, rows, tokens = context.saved_tensors
        # With p = softmax(logits), the gradient of log p[token] is onehot(token) - p, and that of the
        # entropy is -p * (log p + entropy). Both are p times a factor, apart from the one-hot term.
        totals = grad_output.new_zeros(len(logprobs), grad_output.shape[1]).index_add_(0, rows, -grad_output)
        factor = totals[:, :1]
        if entropy is not None:
            factor = torch.addcmul(factor + totals[:, 1:] * entropy[:, None], totals[:, 1:], logprobs)
        gradient = logprobs.exp().mul_(factor)
        return gradient.index_put_((rows, tokens), grad_output[:, 0], accumulate=True), None, None, None


class _ReverseKl(torch.autograd.Function):
    """Maps each row of the student's and the teacher's logits to KL(student || teacher)."""

    @staticmethod
    def forward(context: Any, logits: Tensor, teacher_logits: Tensor) -> Tensor:
        logprobs = torch.log_softmax(logits, -1).clamp_(min=-1e4)
        gaps = torch.log_softmax(teacher_logits, -1).clamp_(min=-1e4).neg_().add_(logprobs)
        probabilities = logprobs.exp_()
        kl = torch.linalg.vecdot(probabilities, gaps)
        context.save_for_backward(gaps.sub_(kl[:, None]).mul_(probabilities))  # This is the gradient.
        return kl

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return context.saved_tensors[0] * grad_output[:, None], None


class TeacherStates(NamedTuple):
    """A teacher's output head, and its hidden state before each action token."""

    head: Callable[[Tensor], Tensor]
    hidden: Tensor


class KeptSets(NamedTuple):
    """The tokens that top-p or top-k left in play, for one action token after another."""

    tokens: np.ndarray
    counts: np.ndarray  # A count of 0 means the whole vocabulary, as for a token that was given.


class TokenScores(NamedTuple):
    logprobs: Tensor
    entropy: Tensor | None = None
    teacher_kl: Tensor | None = None
    teacher_choice: Tensor | None = None


def chosen_logprobs(
    head: Callable[[Tensor], Tensor],
    vocabulary: int,
    hidden: Tensor,
    slots: np.ndarray,
    chosen: np.ndarray,
    temperature: float,
    with_entropy: bool,
) -> tuple[Tensor, Tensor | None]:
    """Returns the log-probability of each token `chosen[i]` after the state `hidden[slots[i]]`.

    The second result is the entropy at each token, or None unless `with_entropy` is set. Tokens that follow
    the same slot share its logits.
    """
    return score_tokens(head, vocabulary, hidden, slots, chosen, temperature, with_entropy)[:2]


def score_tokens(
    head: Callable[[Tensor], Tensor],
    vocabulary: int,
    hidden: Tensor,
    slots: np.ndarray,
    chosen: np.ndarray,
    temperature: float,
    with_entropy: bool,
    kept: KeptSets | None = None,
    teacher: TeacherStates | None = None,
) -> TokenScores:
    """As `chosen_logprobs`, but renormalised over the `kept` sets, and with the distance to a `teacher`."""
    count = len(chosen)
    if teacher:  # Hints may differ where the student's prompts do not, so no logits are shared.
        hidden, slots = hidden[to_device(slots, hidden.device)], np.arange(count)
    if kept:
        slots = np.concatenate([slots, np.repeat(slots, kept.counts)])
        chosen = np.concatenate([chosen, kept.tokens])
    columns = _columns(head, vocabulary, hidden, slots, chosen, temperature, with_entropy, teacher)
    logprobs = columns[:count, 0]
    if kept:
        owners = to_device(np.repeat(np.arange(count), kept.counts), hidden.device)
        is_whole = to_device(kept.counts == 0, hidden.device, logprobs.dtype)
        logprobs = logprobs - is_whole.index_add(0, owners, columns[count:, 0].exp()).clamp(min=1e-30).log()
    scores = TokenScores(logprobs, columns[:count, 1] if with_entropy else None)
    if teacher:
        return scores._replace(teacher_kl=columns[:count, -2], teacher_choice=columns[:count, -1].detach())
    return scores


def _columns(
    head: Callable[[Tensor], Tensor],
    vocabulary: int,
    hidden: Tensor,
    slots: np.ndarray,
    chosen: np.ndarray,
    temperature: float,
    with_entropy: bool,
    teacher: TeacherStates | None,
) -> Tensor:
    """Returns a row for each chosen token, with those of the fields of `TokenScores` that are asked for."""

    def tempered(logits: Tensor) -> Tensor:
        return logits if temperature == 1 else logits / temperature

    def score(states: Tensor, rows: Tensor, tokens: Tensor, first_row: int) -> Tensor:
        logits = tempered(head(states))
        columns = _ChosenLogprobs.apply(logits, rows, tokens, with_entropy)
        if teacher is None:
            return columns
        teacher_logits = tempered(teacher.head(teacher.hidden[first_row : first_row + len(states)]))
        with torch.autocast(logits.device.type, enabled=False):
            kl = _ReverseKl.apply(logits, teacher_logits)
        return torch.column_stack([columns, kl[rows], teacher_logits.argmax(-1)[rows].to(kl.dtype)])

    def on_device(array: np.ndarray) -> Tensor:
        return to_device(array, hidden.device)

    # The tokens are sorted by their row of logits, so that those of each chunk lie together.
    distinct_slots, rows = np.unique(slots, return_inverse=True)
    order = np.argsort(rows, kind="stable")
    rows = rows[order]
    chosen = chosen[order].astype(np.int64)
    chunk_rows = max(1, (CHUNK_LOGITS if hidden.is_cpu else KEPT_LOGITS) // vocabulary)
    kept_chunks = max(1, KEPT_LOGITS // (chunk_rows * vocabulary))
    chunks = hidden[on_device(distinct_slots)].split(chunk_rows)
    results = []
    for index, states in enumerate(chunks):
        in_chunk = slice(*np.searchsorted(rows, [index * chunk_rows, (index + 1) * chunk_rows]))
        first_row = index * chunk_rows
        arguments = (states, on_device(rows[in_chunk] - first_row), on_device(chosen[in_chunk]), first_row)
        # The last chunks are the ones to keep, since the backward pass needs them first.
        if index >= len(chunks) - kept_chunks or not torch.is_grad_enabled():
            results.append(score(*arguments))
        else:
            results.append(checkpoint(score, *arguments, use_reentrant=False))
    return torch.cat(results)[on_device(np.argsort(order))]
