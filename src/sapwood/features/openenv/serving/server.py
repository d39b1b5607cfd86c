"""The official OpenEnv server around an offer, on loopback."""

import asyncio
import contextlib
import signal
import socket
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from sapwood.errors import BadInput
from sapwood.features.openenv.package import FAILED, load_package
from sapwood.features.openenv.serving.served_env import ServedEnv

if TYPE_CHECKING:
    from sapwood.features.openenv.serving.session import Session

MAX_SESSIONS = 128
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_STEP_SECONDS, _CLOSE_SECONDS = 1, 10.0  # what steps under way and environments get when the server stops


class Server:
    def __init__(self, offer: ServedEnv, port: int, report: Callable[[str], None]) -> None:
        load_package("`sapwood serve`")
        import uvicorn

        self._playing: set[Session] = set()
        config = uvicorn.Config(
            self._app(offer, report),
            lifespan="off",
            log_config=None,
            log_level="critical",
            proxy_headers=False,
            ws_ping_timeout=120,
            timeout_graceful_shutdown=_STEP_SECONDS,
        )
        self._uvicorn = uvicorn.Server(config)
        try:
            self._socket = socket.create_server(("127.0.0.1", port), backlog=2 * MAX_SESSIONS)
        except OSError as error:
            raise BadInput(f"port {port} cannot be used: {error.strerror}. Port 0 picks a free one") from None
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}"

    def _app(self, offer: ServedEnv, report: Callable[[str], None]) -> Any:
        from fastapi import FastAPI
        from fastapi.responses import JSONResponse
        from openenv.core.env_server import HTTPEnvServer

        from sapwood.features.openenv.serving.guard import Guard
        from sapwood.features.openenv.serving.session import Declined, Session, wire_action

        # No pages of documentation, which would load scripts from elsewhere.
        app = FastAPI(title=offer.name, docs_url=None, redoc_url=None, telemetry={"auto_configure": False})
        app.add_exception_handler(
            Declined,
            lambda _, error: JSONResponse({"detail": str(error)}, 500 if FAILED in str(error) else 400),
        )
        new_session = partial(Session, offer, self._playing, report)
        observation: Any = offer.observation  # only its schema is read
        routes = HTTPEnvServer(
            new_session, wire_action(offer), observation, MAX_SESSIONS, env_name=offer.name
        )
        routes.register_routes(app)
        return Guard(app)

    async def run(self) -> None:
        """Not on the main thread, so uvicorn leaves the signals alone."""
        try:
            await self._uvicorn.serve([self._socket])
        finally:
            self._socket.close()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CLOSE_SECONDS):
                    await asyncio.gather(*(session.end() for session in list(self._playing)))

    def stop(self) -> None:
        self._uvicorn.should_exit = True


def serve(
    name: str,
    overrides: Sequence[str],
    port: int,
    announce: Callable[[str], None],
    report: Callable[[str], None],
) -> None:
    """Gives `announce` the address, and serves until a signal, which ends as KeyboardInterrupt."""
    stop: Callable[[], None] = _interrupt
    with contextlib.ExitStack() as stack:
        for number in _SIGNALS:
            if signal.getsignal(number) is not signal.SIG_IGN or number != signal.SIGHUP:  # as under nohup
                stack.callback(signal.signal, number, signal.signal(number, lambda *_: stop()))
        offer = ServedEnv(name, overrides, stack)
        server = Server(offer, port, report)
        stop = server.stop
        announce(server.url)
        report(f"Serving {offer.name} over OpenEnv, to {MAX_SESSIONS} clients at once. Ctrl-C stops.")
        offer.background.run(server.run())
    _interrupt()


def _interrupt() -> None:
    raise KeyboardInterrupt
