"""What the sampler needs of a server. Each kind of server translates it to its own requests."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import httpx

from sapwood.engines.base import Request
from sapwood.engines.servers.connection import Connection

CONNECTING = "connecting"
PAUSING = "pausing for new weights"
LOADING = "loading new weights"
CLEARING = "clearing its cache"
RESUMING = "resuming"

# Sent with every request, or the server would fill them in from the model's generation_config.json.
UNTRUNCATED = {
    "top_p": 1.0,
    "top_k": -1,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
_MOST_BIASES = 1024  # with more, vLLM raises inside its engine
_STRONGEST_BIAS = -100.0


@dataclass(frozen=True)
class Piece:
    """What one request brought: a whole reply, or the part of it before the server broke off."""

    tokens: list[int]
    logprobs: list[float]
    likeliest: dict[int, float]  # the log-probabilities of candidates for the first token, if asked for

    def __post_init__(self) -> None:
        if len(self.tokens) != len(self.logprobs) or any(type(t) is not int or t < 0 for t in self.tokens):
            raise ValueError("each token must be an id, with one log-probability")


def number(value: Any) -> float:
    """JSON has only null for what is not finite."""
    return math.nan if value is None else float(value)


def ignore(_: httpx.Response) -> None:
    pass


def require_success(response: httpx.Response) -> None:
    if response.json()["success"] is not True:
        raise ValueError("the server declined")


class Api(ABC):
    after_temperature: ClassVar[str]  # how to make the server give such log-probabilities
    known_staleness: ClassVar[str] = ""  # added to the error when the weights prove stale
    context_flag: ClassVar[str]
    reserved_tokens: ClassVar[int] = 0  # of its context, which a prompt may not use

    def __init__(self, connection: Connection, unused_ids: range) -> None:
        """`unused_ids` are the rows of the model's head that no token has."""
        self.connection = connection
        self.cache_salt = ""  # a cached prefix serves only requests with the same salt
        self.logit_bias = {str(token): _STRONGEST_BIAS for token in unused_ids[:_MOST_BIASES]}

    async def context(self) -> int:
        def read(response: httpx.Response) -> int:
            return int(response.json()["data"][0]["max_model_len"]) - self.reserved_tokens

        return await self.connection.call(CONNECTING, "/v1/models", None, read)

    @abstractmethod
    async def generate(self, phase: str, request: Request, candidates: int = 0) -> Piece: ...

    @abstractmethod
    async def pause(self) -> None:
        """Ends the requests that are running. Each returns the tokens that it has so far."""

    @abstractmethod
    async def replace_weights(self, folder: Path) -> None:
        """Also empties the cache, and fails unless the server confirms that."""

    @abstractmethod
    async def resume(self, phase: str = RESUMING, seconds: float | None = None) -> None: ...
