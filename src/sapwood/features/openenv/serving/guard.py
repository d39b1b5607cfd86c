"""Keeps web pages and oversized messages away from the server."""

import json

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sapwood.utils.loopback import LOOPBACK_HOST

MAX_BYTES = 2**20
_TOO_LARGE = "a message may have at most 1 MiB"


def _is_from_a_page(headers: Headers) -> bool:
    """Some WebSocket libraries send the server's own address as their origin. It serves no page."""
    host = headers.get("host", "")
    return (
        not LOOPBACK_HOST.fullmatch(host)
        or headers.get("origin", f"http://{host}") != f"http://{host}"
        or headers.get("sec-fetch-site", "none") != "none"
    )


class Guard:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def receive_what_fits() -> Message:
            while len(((message := await receive()).get("text") or "").encode()) > MAX_BYTES:
                error = {"type": "error", "data": {"message": _TOO_LARGE, "code": "VALIDATION_ERROR"}}
                await send({"type": "websocket.send", "text": json.dumps(error)})
            return message

        headers, app = Headers(scope=scope), self._app
        if _is_from_a_page(headers) and scope["type"] == "websocket":
            return await send({"type": "websocket.close"})  # before the handshake, this is a 403
        if _is_from_a_page(headers):
            app = PlainTextResponse("Reach this server as 127.0.0.1 or localhost, and not from a page.", 403)
        elif "transfer-encoding" in headers or int(headers.get("content-length", 0)) > MAX_BYTES:
            app = PlainTextResponse(f"{_TOO_LARGE}, and must state its length", 413)
        return await app(scope, receive_what_fits, send)
