"""Sends requests to an inference server, and turns each failure into an error that names its phase."""

import contextlib
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import httpx

from sapwood.engines.servers.config import EngineConfig
from sapwood.errors import BadInput, RunFailed
from sapwood.utils.http import AsyncHttpClient, HttpConnectionFailed, HttpResponse, HttpTimeout

T = TypeVar("T")

_EXCERPT_CHARACTERS = 400
_HINTS = {
    401: "Set engine.key_env to the name of a variable that holds the server's key",
    403: "SGLang takes new weights only if it was started with an admin key; give that with engine.key_env",
    404: "Check engine.name and engine.url; vLLM must be started with VLLM_SERVER_DEV_MODE=1",
}


class ServerError(RunFailed):
    """The inference server failed. `status` is the HTTP status, if it answered at all."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Connection:
    """The HTTP link to the server that `[engine]` names. It uses no proxy, and never retries a request."""

    def __init__(
        self, config: EngineConfig, key: str = "", diagnosis: Callable[[], str] | None = None
    ) -> None:
        """`key` and `diagnosis` are for a server that Sapwood has started. The second reads its log."""
        assert config.url is not None
        self.config, self._url, self._diagnosis = config, config.url, diagnosis
        key = os.environ.get(config.key_env, "").strip() if config.key_env else key
        if config.key_env and not re.fullmatch(r"[!-~]+", key):
            raise BadInput("engine.key_env: the variable that it names is not set, or does not hold a key")
        # No connection is used twice, because a server that closes an idle one at the wrong moment
        # would look dead.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._http = AsyncHttpClient(httpx.URL(config.url), key=key, limits=limits, use_proxy=False)

    async def call(
        self,
        phase: str,
        path: str,
        body: Mapping[str, Any] | None,
        read: Callable[[HttpResponse], T],
        seconds: float | None = None,
    ) -> T:
        """Sends a POST, or a GET if there is no body, and returns what `read` makes of the response.

        `phase` says what the run is doing, for the message of a ServerError. `read` should raise if the
        response is malformed. `seconds` can shorten `engine.timeout`, but cannot lengthen it.
        """
        seconds = min(seconds or self.config.timeout, self.config.timeout)
        method = "GET" if body is None else "POST"
        try:
            response = await self._http.request(method, self._url + path, body, seconds=seconds)
        except HttpTimeout as failure:
            raise self.error(phase, f"{path} gave {failure} (engine.timeout)") from None
        except HttpConnectionFailed as failure:
            raise self.error(phase, f"{path} failed with {failure}. Is the server running?") from None

        if response.is_success:
            # The error is dropped and not chained, because it may quote a body that echoes the key.
            with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
                return read(response)
        outcome = "an unexpected answer" if response.is_success else f"HTTP {response.status}"
        problem = f"{path} gave {outcome}: {self._http.secrets.excerpt(response.text, _EXCERPT_CHARACTERS)}"
        if response.status in _HINTS:
            problem += f". {_HINTS[response.status]}"
        raise self.error(phase, problem, response.status)

    def error(self, phase: str, problem: str, status: int | None = None) -> ServerError:
        """Returns an error that names the server, what the run was doing, and the problem."""
        server = f"the {self.config.name} server at {self.config.url}"
        log = f"\n{self._diagnosis()}" if self._diagnosis else ""
        return ServerError(f"{server}, while {phase}: {problem}{log}", status)

    async def close(self) -> None:
        await self._http.close()
