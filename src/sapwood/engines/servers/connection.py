"""HTTP to an inference server. Each request is sent once, under a deadline, and errors name their phase."""

import asyncio
import contextlib
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import httpx

from sapwood.engines.servers.config import EngineConfig
from sapwood.errors import BadInput, RunFailed
from sapwood.utils.text import printable, redact

T = TypeVar("T")

_HINTS = {
    401: "Set engine.key_env to the name of a variable that holds the server's key",
    403: "SGLang takes new weights only if it was started with an admin key; give that with engine.key_env",
    404: "Check engine.name and engine.url; vLLM must be started with VLLM_SERVER_DEV_MODE=1",
}


class ServerError(RunFailed):
    status: int | None = None


class Connection:
    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self._key = os.environ.get(config.key_env, "").strip() if config.key_env else ""
        if config.key_env and not re.fullmatch(r"[!-~]+", self._key):
            raise BadInput("engine.key_env: the variable that it names is not set, or does not hold a key")
        # A transport of our own ignores proxy variables. No connection is used twice, because a server
        # that closes an idle one at the wrong moment would look dead.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._http = httpx.AsyncClient(
            base_url=config.url,
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=None,  # httpx's own would start again with each byte that trickles in
            transport=httpx.AsyncHTTPTransport(limits=limits),
        )

    async def call(
        self,
        phase: str,
        path: str,
        body: Mapping[str, Any] | None,
        read: Callable[[httpx.Response], T],
        seconds: float | None = None,
    ) -> T:
        """Without a body it is a GET. `read` raises where the answer is not what it should be."""
        seconds = min(seconds or self.config.timeout, self.config.timeout)
        status = None
        try:
            async with asyncio.timeout(seconds):
                response = await self._http.request("GET" if body is None else "POST", path, json=body)
        except TimeoutError:
            problem = f"{path} gave no answer within {seconds:g} s (engine.timeout)"
        except httpx.HTTPError as error:
            problem = f"{path} failed with {type(error).__name__}: {self._excerpt(str(error))}"
            problem += ". Is the server running?"
        else:
            status = response.status_code
            if response.is_success:
                with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
                    return read(response)
            what = "an unexpected answer" if response.is_success else f"HTTP {status}"
            problem = f"{path} gave {what}: {self._excerpt(response.text)}"
            problem += f". {_HINTS[status]}" if status in _HINTS else ""
        # Raised out here, so that no error that quotes the key is chained to it.
        failure = self.error(phase, problem)
        failure.status = status
        raise failure

    def error(self, phase: str, problem: str) -> ServerError:
        return ServerError(f"the {self.config.name} server at {self.config.url}, while {phase}: {problem}")

    def _excerpt(self, text: str) -> str:
        hidden = text.replace(self._key, "***") if self._key else text
        return printable(" ".join(redact(hidden).split())[:400]) or "(nothing)"

    async def close(self) -> None:
        await self._http.aclose()
