"""The interface of a sampler. It takes and returns token ids, so that text is never tokenized twice."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from sapwood.chat.reasoning import THINK, Marks


@dataclass(frozen=True, eq=False)
class Request:
    """Asks for one completion of a prompt, which is given as token ids."""

    prompt: np.ndarray
    max_tokens: int
    temperature: float  # A temperature of 0 decodes greedily.
    seed: int
    stop_ids: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()  # These end a completion only outside its reasoning.
    reasoning_marks: Marks = THINK
    in_reasoning: bool = False  # The prompt ends inside a reasoning block.
    payload: Mapping[str, Any] = field(default_factory=dict)  # Further inputs for a policy's own engine.
    # If this is above 0, the token is sampled from those of the `top_k` likeliest that make up `top_p`, and
    # the generation's payload records them as `kept` and `kept_counts`.
    top_k: int = 0
    top_p: float = 1.0


@dataclass(frozen=True, eq=False)
class Generation:
    """The completion that was sampled for a `Request`."""

    tokens: np.ndarray  # These include the stop token, if one was sampled.
    logprobs: np.ndarray  # They are taken after the temperature is applied.
    versions: np.ndarray  # The version of the weights that sampled each token.
    stopped: bool  # This is false if the completion was cut off at `max_tokens`.
    payload: Mapping[str, np.ndarray] = field(default_factory=dict)  # Anything else that the learner needs.


class Sampler(Protocol):
    """Generates completions with the policy's weights, in this process or on an inference server."""

    forward_passes: int

    def submit(self, requests: Sequence[Any], fresh: bool = False) -> list["asyncio.Future[Any]"]:
        """Queues the requests, and returns a future for each. It must be called on the event loop.

        For a language model, each `Request` gets a `Generation`. `fresh` empties the cache first, so that
        rounding does not depend on earlier requests and a run repeats exactly.
        """

    def load(self, weights: Mapping[str, Any], version: int) -> Mapping[str, Any] | None:
        """Takes new values of the trainable weights, and returns metrics about that if it has any.

        Nothing that was computed with the old weights is reused afterwards.
        """

    def close(self) -> None: ...
