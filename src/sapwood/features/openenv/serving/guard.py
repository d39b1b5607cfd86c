"""Keeps web pages and oversized messages away from the server."""

import json

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sapwood.utils.loopback import LOOPBACK_HOST

MAX_BYTES = 2**20
_TOO_LARGE = "a message may have at most 1 MiB"


def _is_from_a_page(headers: Headers) -> bool:
    """Returns whether a request may have been made by a web page in the user's browser."""
    host = headers.get("host", "")
    # Some WebSocket libraries send the server's address as their origin. That is safe, as it serves no page.
    server_origin = f"http://{host}"
    return (
        not LOOPBACK_HOST.fullmatch(host)
        or headers.get("origin", server_origin) != server_origin
        or headers.get("sec-fetch-site", "none") != "none"
    )


class Guard:
    """ASGI middleware that refuses requests from web pages, and messages of more than `MAX_BYTES`."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def receive_within_limit() -> Message:
            """Returns the next message that fits, and answers each larger one with an error."""
            while True:
                message = await receive()
                text = message.get("text") or ""
                if len(text.encode()) <= MAX_BYTES:
                    return message
                error = {"type": "error", "data": {"message": _TOO_LARGE, "code": "VALIDATION_ERROR"}}
                await send({"type": "websocket.send", "text": json.dumps(error)})

        headers = Headers(scope=scope)
        app = self._app
        if _is_from_a_page(headers):
            if scope["type"] == "websocket":
                return await send({"type": "websocket.close"})  # Before the handshake, this gives a 403.
            app = PlainTextResponse("Reach this server as 127.0.0.1 or localhost, and not from a page.", 403)
        elif "transfer-encoding" in headers or int(headers.get("content-length", 0)) > MAX_BYTES:
            app = PlainTextResponse(f"{_TOO_LARGE}, and must state its length", 413)
        return await app(scope, receive_within_limit, send)
