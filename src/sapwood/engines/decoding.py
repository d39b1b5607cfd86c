"""A request while it is being answered, and the choice of its next token."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from sapwood.chat.reasoning import has_stop_string
from sapwood.engines.base import Generation, Request

Decode = Callable[[list[int]], str]


class SequenceState:
    def __init__(self, request: Request, decode: Decode) -> None:
        self.request, self._decode = request, decode
        self.tokens: list[int] = request.prompt.tolist()
        self.logprobs: list[float] = []
        self.versions: list[int] = []
        self.random = np.random.default_rng(request.seed)
        self.payload: dict[str, np.ndarray] = {}
        self.stopped = False
        self.met_stop_string = False  # even one inside reasoning, at which a server stops all the same
        self.abandoned = False  # set from another thread, when no one waits for the reply any more

    @property
    def tokens_left(self) -> int:
        return self.request.max_tokens - len(self.logprobs)

    @property
    def done(self) -> bool:
        return self.stopped or not self.tokens_left

    def add(self, token: int, logprob: float, version: int) -> None:
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.versions.append(version)
        useless = self.abandoned or not np.isfinite(logprob)
        self.stopped = useless or token in self.request.stop_ids or self._wrote_stop_string()

    def _wrote_stop_string(self) -> bool:
        if not (strings := self.request.stop_strings):
            return False
        recent = min(len(self.logprobs), max(len(string.encode()) for string in strings) + 1)
        tail = self._decode(self.tokens[-recent:])
        if not any(string in tail for string in strings):
            return False
        self.met_stop_string, request = True, self.request
        reply = self._decode(self.tokens[len(request.prompt) :])
        return has_stop_string(reply, strings, request.reasoning_marks, request.in_reasoning)

    def reply(self) -> Generation:
        sampled = np.array(self.tokens[len(self.request.prompt) :], np.int32)
        logprobs, versions = np.array(self.logprobs, np.float32), np.array(self.versions, np.int32)
        return Generation(sampled, logprobs, versions, self.stopped, self.payload)


def choose(logits: Tensor, settings: Sequence[tuple[float, float]]) -> list[list[float]]:
    """A token and its log-probability for each row, from its temperature and a uniform draw."""
    temperature, draw = torch.tensor(settings, dtype=torch.float32, device=logits.device).split(1, 1)
    if any(own not in (0, 1) for own, _ in settings):
        logits = logits / torch.where(temperature > 0, temperature, 1)
    logprobs = torch.log_softmax(logits, -1)
    greedy = [own == 0 for own, _ in settings]
    if all(greedy):
        tokens = logprobs.argmax(-1, keepdim=True)
    else:
        cumulative = logprobs.exp().cumsum_(-1)
        # The first token whose sum reaches a point in (0, total] never has probability 0.
        point = (1 - draw).clamp(min=1e-8) * cumulative[:, -1:]
        tokens = torch.searchsorted(cumulative, point).clamp(max=logits.shape[1] - 1)
        if any(greedy):
            tokens = torch.where(temperature > 0, tokens, logprobs.argmax(-1, keepdim=True))
    return torch.cat([tokens.float(), logprobs.gather(1, tokens)], 1).tolist()


def extend(drafts: Sequence[SequenceState], logits: Tensor, version: int) -> None:
    """Adds a token to each draft, from its own random stream, with one transfer from the device for all."""
    chosen = choose(logits, [(draft.request.temperature, draft.random.random()) for draft in drafts])
    for draft, (token, logprob) in zip(drafts, chosen, strict=True):
        draft.add(int(token), logprob, version)
