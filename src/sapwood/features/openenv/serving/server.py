"""Runs the `openenv` package's server for one environment, on the loopback address."""

import asyncio
import contextlib
import signal
import socket
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from sapwood.errors import BadInput
from sapwood.features.openenv.package import ENV_FAILED_PREFIX, load_package
from sapwood.features.openenv.serving.served_env import ServedEnv

if TYPE_CHECKING:
    from sapwood.features.openenv.serving.session import Session

MAX_SESSIONS = 128
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_STEP_SECONDS = 1  # When the server stops, steps that are under way get this long to finish.
_CLOSE_SECONDS = 10.0  # After that, the environments get this long to close.


class Server:
    """Serves an environment at `url`. The port is bound at once, and `run` begins to answer on it.

    `report` is given the messages for the user who started the server.
    """

    def __init__(self, env: ServedEnv, port: int, report: Callable[[str], None]) -> None:
        load_package("`sapwood serve`")
        import uvicorn

        self._active_sessions: set[Session] = set()
        config = uvicorn.Config(
            self._build_app(env, report),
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

    def _build_app(self, env: ServedEnv, report: Callable[[str], None]) -> Any:
        from fastapi import FastAPI
        from fastapi.responses import JSONResponse
        from openenv.core.env_server import HTTPEnvServer

        from sapwood.features.openenv.serving.guard import Guard
        from sapwood.features.openenv.serving.session import Session, SessionError, unchecked_action_class

        # The documentation pages are turned off, because they would load scripts from other hosts.
        app = FastAPI(title=env.name, docs_url=None, redoc_url=None, telemetry={"auto_configure": False})

        def error_response(_: Any, error: Exception) -> JSONResponse:
            status = 500 if ENV_FAILED_PREFIX in str(error) else 400
            return JSONResponse({"detail": str(error)}, status)

        app.add_exception_handler(SessionError, error_response)
        new_session = partial(Session, env, self._active_sessions, report)
        observation: Any = env.observation  # OpenEnv reads only the schema of this class.
        routes = HTTPEnvServer(
            new_session, unchecked_action_class(env), observation, MAX_SESSIONS, env_name=env.name
        )
        routes.register_routes(app)
        return Guard(app)

    async def run(self) -> None:
        """Serves until `stop` is called, and then closes the episodes that are still open.

        Run it outside the main thread, where uvicorn installs no signal handlers.
        """
        try:
            await self._uvicorn.serve([self._socket])
        finally:
            self._socket.close()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CLOSE_SECONDS):
                    await asyncio.gather(*(session.end() for session in list(self._active_sessions)))

    def stop(self) -> None:
        self._uvicorn.should_exit = True


def serve(
    name: str,
    overrides: Sequence[str],
    port: int,
    announce: Callable[[str], None],
    report: Callable[[str], None],
) -> None:
    """Serves an environment until a signal arrives, and then raises KeyboardInterrupt.

    `announce` is called with the server's URL once the port is bound.
    """
    stop: Callable[[], None] = _interrupt  # Until the server exists, a signal interrupts the loading.
    with contextlib.ExitStack() as stack:
        for number in _SIGNALS:
            if number == signal.SIGHUP and signal.getsignal(number) is signal.SIG_IGN:
                continue  # Under nohup, SIGHUP must stay ignored.
            previous_handler = signal.signal(number, lambda *_: stop())
            stack.callback(signal.signal, number, previous_handler)
        env = ServedEnv(name, overrides, stack)
        server = Server(env, port, report)
        stop = server.stop
        announce(server.url)
        report(f"Serving {env.name} over OpenEnv, to {MAX_SESSIONS} clients at once. Ctrl-C stops.")
        env.background.run(server.run())
    _interrupt()


def _interrupt() -> None:
    raise KeyboardInterrupt
