"""What every sampler of tokens does. Ids go in and ids come out: text is never encoded again."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from sapwood.chat.reasoning import THINK, Marks


@dataclass(frozen=True, eq=False)
class Request:
    prompt: np.ndarray
    max_tokens: int
    temperature: float  # 0 is greedy
    seed: int
    stop_ids: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()  # they end a reply only outside its reasoning
    reasoning_marks: Marks = THINK
    in_reasoning: bool = False  # the prompt has opened it
    payload: Mapping[str, Any] = field(default_factory=dict)  # What a policy with its own engine adds.


@dataclass(frozen=True, eq=False)
class Generation:
    tokens: np.ndarray  # with the stop token, if one was sampled
    logprobs: np.ndarray  # after temperature
    versions: np.ndarray
    stopped: bool  # or else it reached `max_tokens`
    payload: Mapping[str, np.ndarray] = field(default_factory=dict)  # what else scoring it will need


class Sampler(Protocol):
    forward_passes: int

    def submit(self, requests: Sequence[Any], fresh: bool = False) -> list["asyncio.Future[Any]"]:
        """Called on the event loop. `fresh` asks for an empty cache, so that rounding repeats exactly.

        For a language model, each `Request` gets a `Generation`.
        """

    def load(self, weights: Mapping[str, Any], version: int) -> Mapping[str, Any] | None:
        """Takes the trainable weights, and may give metrics. Nothing that the old ones computed is reused."""

    def close(self) -> None: ...
