"""Tracks a completion while it is being generated, and samples its next token from the logits."""

import math
from collections.abc import Callable, Sequence
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from sapwood.chat.reasoning import has_stop_string
from sapwood.engines.base import Generation, Request
from sapwood.utils.transfer import to_device

Decode = Callable[[list[int]], str]


class SequenceState:
    """One request's prompt and the tokens generated for it so far, with its own random number generator."""

    def __init__(self, request: Request, decode: Decode) -> None:
        self.request = request
        self._decode = decode
        self.tokens: list[int] = request.prompt.tolist()  # The prompt, followed by the completion.
        self.logprobs: list[float] = []  # These and `versions` cover only the completion.
        self.versions: list[int] = []
        self.random = np.random.default_rng(request.seed)
        self.payload: dict[str, np.ndarray] = {}
        self.kept: list[np.ndarray] = []  # With `top_k`, the tokens that each was sampled from.
        self.stopped = False
        # A stop string inside reasoning also sets this. It does not end the completion, but a server stops.
        self.met_stop_string = False
        self.abandoned = False  # Another thread sets this once nothing waits for the completion.

    @property
    def tokens_left(self) -> int:
        return self.request.max_tokens - len(self.logprobs)

    @property
    def done(self) -> bool:
        return self.stopped or not self.tokens_left

    def add(self, token: int, logprob: float, version: int) -> None:
        """Appends a sampled token, and decides whether it ends the completion."""
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.versions.append(version)
        is_unusable = self.abandoned or not math.isfinite(logprob)
        self.stopped = is_unusable or token in self.request.stop_ids or self._wrote_stop_string()

    def _wrote_stop_string(self) -> bool:
        request = self.request
        stop_strings = request.stop_strings
        if not stop_strings:
            return False
        # Decoding everything at each token would be slow. A token is at least a byte, which bounds the tail.
        longest_bytes = max(len(string.encode()) for string in stop_strings)
        tail_tokens = min(len(self.logprobs), longest_bytes + 1)
        tail = self._decode(self.tokens[-tail_tokens:])
        if not any(string in tail for string in stop_strings):
            return False
        self.met_stop_string = True
        completion = self._decode(self.tokens[len(request.prompt) :])
        return has_stop_string(completion, stop_strings, request.reasoning_marks, request.in_reasoning)

    def reply(self) -> Generation:
        """Returns the completion, without the prompt."""
        sampled = np.array(self.tokens[len(self.request.prompt) :], np.int32)
        logprobs = np.array(self.logprobs, np.float32)
        versions = np.array(self.versions, np.int32)
        payload = dict(self.payload)
        if self.kept:
            counts = np.array([len(tokens) for tokens in self.kept], np.int32)
            payload |= {"kept": np.concatenate(self.kept), "kept_counts": counts}
        return Generation(sampled, logprobs, versions, self.stopped, payload)


def sample_tokens(logits: Tensor, settings: Sequence[tuple[float, float]]) -> list[list[float]]:
    """Samples a token from each row of logits, and returns a [token, log-probability] pair for each row.

    `settings` holds each row's temperature and a uniform random number in [0, 1).
    """
    temperature, uniform = to_device(settings, logits.device, torch.float32).split(1, 1)
    if any(row_temperature not in (0, 1) for row_temperature, _ in settings):
        logits = logits / torch.where(temperature > 0, temperature, 1)
    logprobs = torch.log_softmax(logits, -1)
    greedy = [row_temperature == 0 for row_temperature, _ in settings]
    if all(greedy):
        tokens = logprobs.argmax(-1, keepdim=True)
    else:
        cumulative = logprobs.exp().cumsum_(-1)
        # With a threshold in (0, total], the first token whose sum reaches it never has probability 0.
        threshold = (1 - uniform).clamp(min=1e-8) * cumulative[:, -1:]
        tokens = torch.searchsorted(cumulative, threshold).clamp(max=logits.shape[1] - 1)
        if any(greedy):
            tokens = torch.where(temperature > 0, tokens, logprobs.argmax(-1, keepdim=True))
    return torch.cat([tokens.float(), logprobs.gather(1, tokens)], 1).tolist()


def _sample_truncated(sequences: Sequence[SequenceState], logits: Tensor, version: int) -> None:
    """Samples from the kept set, and records log-probabilities that are renormalised over it.

    As in transformers and vLLM, the temperature comes first, then top-k, and then top-p of what is left.
    """
    most = min(max(sequence.request.top_k for sequence in sequences), logits.shape[1])
    top_logits, top_tokens = logits.topk(most)
    # The ids are exact in float32, so both arrays come over in one transfer.
    for sequence, (values, tokens) in zip(
        sequences, torch.stack([top_logits, top_tokens.float()], 1).cpu().double().numpy(), strict=True
    ):
        request = sequence.request
        values = values[: request.top_k]
        with np.errstate(invalid="ignore"):  # Logits that are not finite give NaN, which ends the completion.
            scaled = (values - values[0]) / request.temperature
        cumulative = np.exp(scaled).cumsum()
        count = min(int(np.searchsorted(cumulative, request.top_p * cumulative[-1])) + 1, len(values))
        total = cumulative[count - 1]
        index = min(int(np.searchsorted(cumulative, (1 - sequence.random.random()) * total)), count - 1)
        sequence.kept.append(tokens[:count].astype(np.int32))
        sequence.add(int(tokens[index]), float(scaled[index] - np.log(total)), version)


def extend(sequences: Sequence[SequenceState], logits: Tensor, version: int) -> None:
    """Samples and appends the next token of each sequence, with a single transfer from the device."""
    truncated = [bool(sequence.request.top_k and sequence.request.temperature) for sequence in sequences]
    if any(truncated):  # Greedy evaluation may share a pass with rollouts that are sampled ahead.
        rows = to_device(np.flatnonzero(truncated), logits.device)
        _sample_truncated(list(compress(sequences, truncated)), logits[rows], version)
        if all(truncated):
            return
        logits = logits[to_device(np.flatnonzero(np.logical_not(truncated)), logits.device)]
        sequences = list(compress(sequences, np.logical_not(truncated)))
    settings = [(sequence.request.temperature, sequence.random.random()) for sequence in sequences]
    for sequence, (token, logprob) in zip(sequences, sample_tokens(logits, settings), strict=True):
        sequence.add(int(token), logprob, version)
