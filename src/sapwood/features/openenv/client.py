"""Sessions on an OpenEnv server, and the queue for its places."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Mapping
from typing import Any

from openenv.core.client_types import StepResult
from openenv.core.generic_client import GenericEnvClient

from sapwood.features.openenv.address import Address
from sapwood.features.openenv.package import FAILED
from sapwood.utils.text import redact

_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 1.0


class Refused(Exception):
    """The server did not take the request, and the session goes on."""


class Full(Exception):
    def __init__(self, places: int) -> None:
        self.places = places


def _error(data: Mapping[str, Any]) -> Exception:
    """The official client would keep only "Invalid message" of a validation error."""
    code, message = data.get("code"), str(data.get("message"))
    if code == "CAPACITY_REACHED":
        return Full(max(1, int(data.get("max_sessions") or 1)))
    if code not in ("VALIDATION_ERROR", "EXECUTION_ERROR") or message.startswith(FAILED):
        return RuntimeError(f"{message:.2000} ({code})")
    problems = [": ".join([*map(str, one["loc"]), one["msg"]]) for one in data.get("errors", ())]
    return Refused(redact("; ".join(problems) or message)[:500])


class ClientSession(GenericEnvClient):
    """One connection, and never a second: the official client would go on in a fresh environment."""

    def __init__(self, address: Address, timeout: float) -> None:
        super().__init__(
            address.shown,
            connect_timeout_s=timeout,
            message_timeout_s=timeout,
            websocket_ping_interval_s=None,  # a server that is busy with a step answers none
            mode="simulation",
            headers=address.headers,
        )
        self._ws_url = address.route("ws", "ws")  # the official client would put the route after the query

    async def _ensure_connected(self) -> None:
        if self._ws is None:
            raise ConnectionError("the session was lost")

    async def _receive(self) -> dict[str, Any]:
        response = await super()._receive()
        if response.get("type") == "error":
            raise _error(response["data"])
        return response

    async def ask(self, request: Awaitable[Any]) -> Any:
        try:
            async with asyncio.timeout(self._message_timeout):
                return await request
        except (Refused, Full):
            raise
        except TimeoutError:
            cause = f"no answer within {self._message_timeout:g} s (rollout.timeout)"
        except Exception as error:
            cause = redact(str(error)) or type(error).__name__
        raise ConnectionError(f"the OpenEnv server at {self.base_url}: {cause}") from None

    async def leave(self) -> None:
        with contextlib.suppress(ConnectionError):
            await self.ask(self.close())


class ServerClient:
    """What all of a run's episodes share."""

    def __init__(self, address: Address, timeout: float) -> None:
        self.address, self._timeout = address, timeout
        self._places: int | None = None  # a server tells them only when they are all taken
        self._proved = 1
        self._held = 0
        self._last_held = 0.0
        self._queue = asyncio.Lock()
        self._freed = asyncio.Event()

    async def room(self, wanted: int) -> int:
        """How many episodes to play at once. Episodes that advance together must all have a place."""
        if self._places is None and wanted > self._proved:
            sessions = [ClientSession(self.address, self._timeout) for _ in range(wanted)]
            try:
                if all(await asyncio.gather(*map(self._is_admitted, sessions))):
                    self._proved = wanted
            finally:
                await asyncio.gather(*(session.leave() for session in sessions))
        return min(wanted, self._places or wanted)

    async def _is_admitted(self, session: ClientSession) -> bool:
        try:
            await session.ask(session.connect())
            with contextlib.suppress(Refused):  # an environment may have no state before its reset
                await session.ask(session.state())
            return True
        except Full as full:
            self._places = full.places
        except ConnectionError:  # the episodes will report it
            pass
        return False

    async def open(self, arguments: Mapping[str, Any]) -> tuple[ClientSession, StepResult]:
        """Waits for a place, and resets. It gives up once other clients have had every place for too long."""
        since = time.monotonic()
        if not self._queue.locked():
            with contextlib.suppress(Full):
                return await self._start(arguments)
        async with self._queue:
            pause = _FIRST_PAUSE
            while True:
                self._freed.clear()
                with contextlib.suppress(Full):
                    return await self._start(arguments)
                if not self._held and time.monotonic() - max(since, self._last_held) > self._timeout:
                    raise ConnectionError(
                        f"the OpenEnv server at {self.address.shown}: other clients held all of its places "
                        f"for {self._timeout:g} s (rollout.timeout)"
                    )
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._freed.wait(), pause)
                pause = _FIRST_PAUSE if self._freed.is_set() else min(2 * pause, _LONGEST_PAUSE)

    async def _start(self, arguments: Mapping[str, Any]) -> tuple[ClientSession, StepResult]:
        session = ClientSession(self.address, self._timeout)
        try:
            await session.ask(session.connect())
            first = await session.ask(session.reset(**arguments))
        except BaseException:
            await session.leave()
            raise
        self._held += 1
        return session, first

    async def close(self, session: ClientSession) -> None:
        try:
            await session.leave()
        finally:
            self._held, self._last_held = self._held - 1, time.monotonic()
            self._freed.set()
