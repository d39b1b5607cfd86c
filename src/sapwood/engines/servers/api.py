"""The operations that the sampler needs from an inference server.

`vllm.py` and `sglang.py` implement them.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from sapwood.engines.base import Request
from sapwood.engines.servers.connection import Connection
from sapwood.utils.http import HttpResponse

# These phases complete the message "the server at ..., while <phase>: ...".
CONNECTING = "connecting"
PAUSING = "pausing for new weights"
LOADING = "loading new weights"
CLEARING = "clearing its cache"
RESUMING = "resuming"
SLEEPING = "leaving the GPU to the learner"
WAKING = "taking the GPU back"

# These go with every request, or the server would fill them in from the model's generation_config.json.
UNTRUNCATED = {
    "top_p": 1.0,
    "top_k": -1,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
_MAX_BIASES = 1024  # With more, vLLM raises inside its engine.
_STRONGEST_BIAS = -100.0


@dataclass(frozen=True)
class Segment:
    """The tokens that one request returned: a whole completion, or the part before the server broke off."""

    tokens: list[int]
    logprobs: list[float]
    top_logprobs: dict[int, float]  # These are the candidates for the first token, if any were asked for.

    def __post_init__(self) -> None:
        if len(self.tokens) != len(self.logprobs) or any(
            type(token) is not int or token < 0 for token in self.tokens
        ):
            raise ValueError("each token must be an id, with one log-probability")


def read_logprob(value: Any) -> float:
    """Reads a log-probability from JSON, where null stands for a value that is not finite."""
    return math.nan if value is None else float(value)


def ignore(_: HttpResponse) -> None:
    """Accepts any response, for requests where only the status matters."""


def require_success(response: HttpResponse) -> None:
    """Raises unless the response's JSON has `"success": true`."""
    if response.json()["success"] is not True:
        raise ValueError("the server declined")


class ServerApi(ABC):
    """Translates sampling, pausing and weight updates into the HTTP requests of one brand of server."""

    temperature_hint: ClassVar[str]  # This tells the user how to get log-probabilities after temperature.
    staleness_hint: ClassVar[str] = ""  # This is added to the error when the weights prove stale.
    context_flag: ClassVar[str]  # This command-line flag sets the server's context length.
    reserved_tokens: ClassVar[int] = 0  # The server keeps this much of its context for itself.

    def __init__(self, connection: Connection, unused_ids: range) -> None:
        """Biases the server against `unused_ids`, the rows of the model's head that match no token."""
        self.connection = connection
        self.cache_salt = ""  # A cached prefix serves only requests with the same salt.
        self.logit_bias = {str(token): _STRONGEST_BIAS for token in unused_ids[:_MAX_BIASES]}

    async def context(self) -> int:
        """Asks the server how many tokens a prompt and its completion may have together."""

        def read(response: HttpResponse) -> int:
            return int(response.json()["data"][0]["max_model_len"]) - self.reserved_tokens

        return await self.connection.call(CONNECTING, "/v1/models", None, read)

    @abstractmethod
    async def generate(self, phase: str, request: Request, candidates: int = 0) -> Segment:
        """Samples a completion. `candidates` also asks for that many of the likeliest first tokens."""

    @abstractmethod
    async def pause(self) -> None:
        """Pauses the server and aborts its running requests, which return the tokens sampled so far."""

    @abstractmethod
    async def replace_weights(self, folder: Path) -> None:
        """Loads the weights in `folder` and empties the prefix cache, or fails if that is not confirmed."""

    @abstractmethod
    async def resume(self, phase: str = RESUMING, seconds: float | None = None) -> None:
        """Lets a paused server take requests again."""

    async def sleep(self) -> None:
        """Frees the server's GPU memory. Only a server that takes turns needs this and `wake`."""
        raise NotImplementedError

    async def wake(self) -> None:
        raise NotImplementedError
