"""A server's URL, with its secrets kept apart from what may be shown."""

import base64
import http.client
import json
import re
import urllib.request
from typing import Any

import httpx

from sapwood.errors import BadInput
from sapwood.utils.text import redact

_SCHEMA_BYTES = 2**20
_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|::1")


class Address:
    def __init__(self, url: str) -> None:
        try:
            parsed = httpx.URL(url)
            # With any of these, part of a secret would escape `redact`.
            usable = not re.search(r"""[\s"'#]""", url) and b"@" not in parsed.raw_path
        except (httpx.InvalidURL, UnicodeError):
            usable = False
        if not usable or not parsed.host or parsed.scheme not in ("http", "https", "ws", "wss"):
            raise BadInput(
                "env: a server's URL has the form http://host:port. "
                "Percent-encode spaces, quotes and / ? # @ in a password or query"
            )
        self.shown = redact(url)
        self._host, self._secure = parsed.host, "s" * (parsed.scheme in ("https", "wss"))
        path, mark, query = parsed.raw_path.decode().partition("?")
        self._base, self._query = parsed.netloc.decode() + path.rstrip("/").removesuffix("/ws"), mark + query
        login = base64.b64encode(f"{parsed.username}:{parsed.password}".encode()).decode()
        self.headers = {"Authorization": f"Basic {login}"} if parsed.userinfo else {}

    def route(self, scheme: str, name: str) -> str:
        return f"{scheme}{self._secure}://{self._base}/{name}{self._query}"

    def action_schema(self, timeout: float) -> dict[str, Any]:
        """Through urllib, since httpx logs each URL with its query."""
        request = urllib.request.Request(self.route("http", "schema"))
        for name, value in self.headers.items():
            request.add_unredirected_header(name, value)
        proxies = urllib.request.ProxyHandler({} if _LOOPBACK.fullmatch(self._host) else None)
        try:
            with urllib.request.build_opener(proxies).open(request, timeout=timeout) as response:
                body = response.read(_SCHEMA_BYTES)
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = redact(str(getattr(error, "reason", error)))
            raise BadInput(f"env: no OpenEnv server answers at {self.shown}: {cause:.200}") from None
        try:
            schema = json.loads(body)["action"]
            if all(isinstance(field, dict) for field in schema.get("properties", {}).values()):
                return schema
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            pass
        raise BadInput(f"env: {self.shown} is not an OpenEnv server: /schema holds no action within 1 MiB")
