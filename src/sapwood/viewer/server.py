"""Serves the page and the runs' data, read-only, on loopback."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Sequence
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote

from sapwood.errors import BadInput
from sapwood.runs.files import to_json
from sapwood.utils.loopback import LOOPBACK_HOST
from sapwood.viewer import page
from sapwood.viewer.reader import open_runs

_JSON, _TEXT = "application/json", "text/plain"


def _json_bytes(value: Any) -> bytes:
    try:  # This is several times faster than `to_json`, which is needed only for NaN and infinity.
        return json.dumps(value, allow_nan=False, default=str).encode()
    except ValueError:
        return to_json(value).encode()


class Viewer(ThreadingHTTPServer):
    """The HTTP server behind `sapwood view`. It listens on 127.0.0.1, and `url` is the page's address."""

    request_queue_size = 64

    def __init__(self, runs: Sequence[Path], port: int) -> None:
        self._runs = {str(number): run for number, run in enumerate(open_runs(runs))}
        self._scripts = page.scripts()
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except (OSError, OverflowError) as error:
            raise BadInput(f"port {port} cannot be used: {error}. Port 0 picks a free one") from None
        self.url = f"http://127.0.0.1:{self.server_port}/"

    def answer(self, path: str) -> tuple[str, bytes] | None:
        """Returns the content type and the body for a request's path, or None if there is no such route."""
        route, _, query = path.partition("?")
        match [unquote(part) for part in route.split("/")[1:]]:
            case [""]:
                return "text/html", page.render(self._scripts).encode()
            case [name] if name in self._scripts:
                return "text/javascript", self._scripts[name].read_bytes()
            case ["runs"]:
                versions = [
                    hashlib.sha256(_json_bytes(run.version())).hexdigest() for run in self._runs.values()
                ]
                return _JSON, _json_bytes(versions)
            case ["runs", run, "overview"] if run in self._runs:
                return _JSON, _json_bytes(self._runs[run].overview())
            case ["runs", run, "ledger"] if run in self._runs:
                return _JSON, _json_bytes(self._runs[run].ledger())
            case ["runs", run, "search"] if run in self._runs:
                return _JSON, _json_bytes(self._runs[run].search(dict(parse_qsl(query))))
            case ["runs", run, "episodes", name] if run in self._runs:
                return _TEXT, self._runs[run].episodes(name)
        return None


class _Handler(BaseHTTPRequestHandler):
    """Answers GET requests through `Viewer.answer`, and refuses any whose Host is not loopback."""

    server: Viewer
    protocol_version = "HTTP/1.1"
    timeout = 30
    disable_nagle_algorithm = True  # Otherwise each small response waits 40 ms for an acknowledgement.

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # The browser's tab was closed.
            super().handle()

    def do_GET(self) -> None:
        if not LOOPBACK_HOST.fullmatch(self.headers.get("Host", "")):
            return self._send(403, _TEXT, b"Open this page as 127.0.0.1 or localhost.")
        try:
            response = self.server.answer(self.path)
        except BadInput as error:
            return self._send(400, _TEXT, str(error).encode(errors="replace"))
        except OSError as error:
            return self._send(500, _TEXT, str(error).encode(errors="replace"))
        if response is None:
            return self._send(404, _TEXT, b"Not found.")
        return self._send(200, *response)

    def _send(self, status: int, content_type: str, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", f"{content_type}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("Cross-Origin-Resource-Policy", "same-origin")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Logs nothing, because the page polls every two seconds and would flood the terminal."""


def serve(runs: Sequence[Path], port: int, announce: Callable[[str], None]) -> None:
    """Serves the runs until interrupted. `announce` is called with the page's address once it is up."""
    with Viewer(runs, port) as viewer:
        announce(viewer.url)
        viewer.serve_forever()
