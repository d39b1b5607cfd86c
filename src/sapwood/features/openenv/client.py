"""Opens sessions on an OpenEnv server, and queues episodes while the server is at capacity."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Mapping
from typing import Any

import tenacity
from openenv.core.client_types import StepResult
from openenv.core.generic_client import GenericEnvClient

from sapwood.features.openenv.address import Address
from sapwood.features.openenv.package import ENV_FAILED_PREFIX
from sapwood.utils.text import redact

_FIRST_WAIT_SECONDS = 0.01
_LONGEST_WAIT_SECONDS = 1.0


class Refused(Exception):
    """The server rejected one request, such as an invalid action. The session can still be used."""


class AtCapacity(Exception):
    """The server already has as many sessions as it allows."""

    def __init__(self, max_sessions: int) -> None:
        self.max_sessions = max_sessions


def _read_error(data: Mapping[str, Any]) -> Exception:
    """Returns the exception for a server's error message.

    It keeps the details of a validation error, which the official client reduces to "Invalid message".
    """
    code = data.get("code")
    message = str(data.get("message"))
    if code == "CAPACITY_REACHED":
        return AtCapacity(max(1, int(data.get("max_sessions") or 1)))
    if code not in ("VALIDATION_ERROR", "EXECUTION_ERROR") or message.startswith(ENV_FAILED_PREFIX):
        return RuntimeError(f"{message:.2000} ({code})")
    problems = [": ".join([*map(str, error["loc"]), error["msg"]]) for error in data.get("errors", ())]
    return Refused(redact("; ".join(problems) or message)[:500])


class ClientSession(GenericEnvClient):
    """The WebSocket connection of one episode.

    Unlike the official client it never reconnects, because the episode would go on in a fresh environment.
    """

    def __init__(self, address: Address, timeout: float) -> None:
        super().__init__(
            address.shown,
            connect_timeout_s=timeout,
            message_timeout_s=timeout,
            websocket_ping_interval_s=None,  # A server that is busy with a step answers no pings.
            mode="simulation",
            headers=address.headers,
        )
        self._ws_url = address.route("ws", "ws")  # The official client would put the route after the query.

    async def _ensure_connected(self) -> None:
        if self._ws is None:
            raise ConnectionError("the session was lost")

    async def _receive(self) -> dict[str, Any]:
        response = await super()._receive()
        if response.get("type") == "error":
            raise _read_error(response["data"])
        return response

    async def ask(self, request: Awaitable[Any]) -> Any:
        """Awaits one of this session's requests under the deadline.

        Refused and AtCapacity pass through. Any other failure becomes a ConnectionError that shows no secret.
        """
        try:
            async with asyncio.timeout(self._message_timeout):
                return await request
        except (Refused, AtCapacity):
            raise
        except TimeoutError:
            cause = f"no answer within {self._message_timeout:g} s (rollout.timeout)"
        except Exception as error:
            cause = redact(str(error)) or type(error).__name__
        raise ConnectionError(f"the OpenEnv server at {self.base_url}: {cause}") from None

    async def leave(self) -> None:
        """Closes the session, even if its connection is already lost."""
        with contextlib.suppress(ConnectionError):
            await self.ask(self.close())


class ServerClient:
    """Hands out sessions on one server to all the episodes of a run."""

    def __init__(self, address: Address, timeout: float) -> None:
        self.address = address
        self._timeout = timeout
        self._max_sessions: int | None = None  # A server reports its limit only once that is reached.
        self._admitted_sessions = 1  # The server is known to admit this many at once.
        self._open_sessions = 0
        self._last_closed = 0.0
        self._queue = asyncio.Lock()
        self._session_closed = asyncio.Event()

    async def room(self, wanted: int) -> int:
        """Returns how many of `wanted` episodes can be played at once, by opening that many sessions.

        Episodes that advance in lockstep must all have a session, or they would wait for each other for ever.
        """
        if self._max_sessions is None and wanted > self._admitted_sessions:
            sessions = [ClientSession(self.address, self._timeout) for _ in range(wanted)]
            try:
                if all(await asyncio.gather(*map(self._is_admitted, sessions))):
                    self._admitted_sessions = wanted
            finally:
                await asyncio.gather(*(session.leave() for session in sessions))
        return min(wanted, self._max_sessions or wanted)

    async def _is_admitted(self, session: ClientSession) -> bool:
        """Returns whether the server accepts the session, and records its limit if it is at capacity."""
        try:
            await session.ask(session.connect())
            with contextlib.suppress(Refused):  # An environment may have no state before its reset.
                await session.ask(session.state())
            return True
        except AtCapacity as refusal:
            self._max_sessions = refusal.max_sessions
        except ConnectionError:  # The episodes will report it.
            pass
        return False

    async def open(self, arguments: Mapping[str, Any]) -> tuple[ClientSession, StepResult]:
        """Waits for a free session, and returns it with the result of `reset(**arguments)`.

        It gives up once other clients have held every session for the whole timeout.
        """
        asked_at = time.monotonic()
        if not self._queue.locked():
            with contextlib.suppress(AtCapacity):
                return await self._start(arguments)

        def is_shut_out(_: tenacity.RetryCallState) -> bool:
            waited = time.monotonic() - max(asked_at, self._last_closed)
            return not self._open_sessions and waited > self._timeout

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(AtCapacity),
            stop=is_shut_out,
            before=lambda _: self._session_closed.clear(),
            wait=self._seconds_before_retry,
            sleep=self._sleep_until_a_session_closes,
        )
        try:
            async with self._queue:  # Only the first episode in the queue polls the server.
                return await retrying(self._start, arguments)
        except tenacity.RetryError:
            raise ConnectionError(
                f"the OpenEnv server at {self.address.shown}: other clients held all of its places "
                f"for {self._timeout:g} s (rollout.timeout)"
            ) from None

    def _seconds_before_retry(self, state: tenacity.RetryCallState) -> float:
        """Returns a wait that doubles with each try, and is short again after one of our sessions closes."""
        waited = time.monotonic() - max(state.start_time, self._last_closed)
        return min(max(waited, _FIRST_WAIT_SECONDS), _LONGEST_WAIT_SECONDS)

    async def _sleep_until_a_session_closes(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._session_closed.wait(), seconds)

    async def _start(self, arguments: Mapping[str, Any]) -> tuple[ClientSession, StepResult]:
        session = ClientSession(self.address, self._timeout)
        try:
            await session.ask(session.connect())
            first = await session.ask(session.reset(**arguments))
        except BaseException:
            await session.leave()
            raise
        self._open_sessions += 1
        return session, first

    async def close(self, session: ClientSession) -> None:
        """Closes a session that `open` returned, and wakes the next episode in the queue."""
        try:
            await session.leave()
        finally:
            self._open_sessions -= 1
            self._last_closed = time.monotonic()
            self._session_closed.set()
