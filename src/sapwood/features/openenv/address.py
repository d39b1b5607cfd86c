"""Parses the URL of an OpenEnv server, and fetches the schema of its actions."""

import base64
import contextlib
import re
import ssl
from typing import Any

import httpx

from sapwood.errors import BadInput
from sapwood.utils.http import BlockingHttpClient, HttpFailed, HttpTooLarge
from sapwood.utils.text import redact

_SCHEMA_BYTES = 2**20


class Address:
    """The URL of an OpenEnv server. `shown` has no secrets, and `headers` carry the URL's login."""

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
        self._url = parsed
        path, question_mark, query = parsed.raw_path.decode().partition("?")
        self._base = parsed.netloc.decode() + path.rstrip("/").removesuffix("/ws")
        self._query = question_mark + query
        login = base64.b64encode(f"{parsed.username}:{parsed.password}".encode()).decode()
        self.headers = {"Authorization": f"Basic {login}"} if parsed.userinfo else {}

    def route(self, scheme: str, name: str) -> str:
        """Returns the URL of the endpoint `name`. `scheme` is "http" or "ws", and gains an "s" under TLS."""
        if self._url.scheme in ("https", "wss"):
            scheme += "s"
        return f"{scheme}://{self._base}/{name}{self._query}"

    def action_schema(self, timeout: float) -> dict[str, Any]:
        """Returns the JSON schema of the server's action. Raises BadInput if no OpenEnv server answers."""
        no_server = f"env: no OpenEnv server answers at {self.shown}"
        no_schema = f"env: {self.shown} is not an OpenEnv server: /schema holds no action within 1 MiB"
        client = BlockingHttpClient(
            self._url,
            max_bytes=_SCHEMA_BYTES,
            headers=self.headers,
            follow_redirects=True,
            verify=ssl.create_default_context(),  # The WebSocket trusts the system's certificates too.
        )
        try:
            response = client.request("GET", self.route("http", "schema"), seconds=timeout)
        except HttpTooLarge:
            raise BadInput(no_schema) from None
        except HttpFailed as failure:
            raise BadInput(f"{no_server}: {failure}") from None
        finally:
            client.close()
        if not response.is_success:
            raise BadInput(f"{no_server}: HTTP {response.status}")
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            schema = response.json()["action"]
            if all(isinstance(field, dict) for field in schema.get("properties", {}).values()):
                return schema
        raise BadInput(no_schema)
