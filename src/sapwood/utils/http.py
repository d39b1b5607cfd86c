"""The HTTP clients through which Sapwood talks to inference servers, judges, retrievers and environments.

A request is sent once, under a deadline that covers the whole response, and no error or log line shows the
server's key or the secret parts of its URL. Proxy variables are obeyed, except for a server on loopback.
"""

import asyncio
import base64
import json
import logging
import re
import time
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, unquote

import httpx

from sapwood.utils.text import printable, redact

_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|::1")
_SHORTEST_QUERY_SECRET = 8  # Hiding the `1` of `?v=1` everywhere would garble the server's answers.
# httpx logs each URL in full, and httpcore logs each response's headers.
_LOGGERS = ("httpx", "httpcore.connection", "httpcore.http11", "httpcore.proxy")


class HttpFailed(Exception):
    """A request brought no complete response. The message holds no secret."""


class HttpTimeout(HttpFailed):
    """The response was not complete by the deadline."""

    def __init__(self, seconds: float) -> None:
        super().__init__(f"no answer within {seconds:g} s")


class HttpTooLarge(HttpFailed):
    """The response's body is longer than the client's `max_bytes`."""


class HttpConnectionFailed(HttpFailed):
    """The connection could not be made, or it broke."""

    def __init__(self, error_name: str, detail: str, never_sent: bool) -> None:
        super().__init__(f"{error_name}: {detail}")
        self.error_name = error_name  # This is httpx's name for it, such as ConnectError.
        self.detail = detail
        self.never_sent = never_sent


@dataclass(frozen=True)
class HttpResponse:
    """A complete response, of any status. Its body may echo secrets, so quote it with `Secrets.excerpt`."""

    status: int
    headers: httpx.Headers
    body: bytes

    @property
    def is_success(self) -> bool:
        return 200 <= self.status < 300

    @property
    def text(self) -> str:
        return self.body.decode(errors="replace")

    def json(self) -> Any:
        return json.loads(self.body)


class Secrets(logging.Filter):
    """Hides a server's key, and the login and query of its URL, in text and in log records."""

    def __init__(self, url: httpx.URL, key: str) -> None:
        super().__init__()
        secrets = [key, url.password or url.username, base64.b64encode(url.userinfo).decode()]
        if url.userinfo:
            secrets.append(base64.b64encode(f"{url.username}:{url.password}".encode()).decode())
        query = [pair.split("=", 1)[-1] for pair in url.query.decode().split("&")]
        values = [url.username, *query, *map(unquote, query), *url.params.values()]
        secrets += [value for value in values if len(value) >= _SHORTEST_QUERY_SECRET]

        # A server may echo a secret as it is, percent-encoded, or escaped for JSON.
        spellings: set[str] = set()
        for secret in filter(None, secrets):
            spellings |= {
                secret,
                quote(secret, safe=""),
                json.dumps(secret)[1:-1],
                secret.replace("/", r"\/"),
            }
        self._longest_first = sorted(spellings, key=len, reverse=True)

    def hide(self, text: str) -> str:
        for secret in self._longest_first:
            if len(secret) < _SHORTEST_QUERY_SECRET and secret.isalnum():
                # A short placeholder key, such as `x`, is hidden only where it stands as a word.
                text = re.sub(rf"\b{re.escape(secret)}\b", "***", text)
            else:
                text = text.replace(secret, "***")
        return redact(text)

    def excerpt(self, text: str, length: int = 300) -> str:
        """Returns the start of the text on one line, safe to put in a message."""
        # Hiding comes first, because cutting could leave half of a key that no longer matches.
        one_line = " ".join(self.hide(text).split())
        return printable(one_line[:length]) or "(empty)"

    def filter(self, record: logging.LogRecord) -> bool:
        record.msg = self.hide(record.getMessage())
        record.args = ()
        return True


class _BaseHttpClient:
    """The part of a client that is the same whether it blocks or is async."""

    def __init__(self, url: httpx.URL, key: str, max_bytes: int | None) -> None:
        self.secrets = Secrets(url, key)
        self._max_bytes = max_bytes
        for name in _LOGGERS:
            logging.getLogger(name).addFilter(self.secrets)

    def _check_size(self, body: bytearray) -> None:
        if self._max_bytes is not None and len(body) > self._max_bytes:
            raise HttpTooLarge(f"the answer is over {self._max_bytes:,} bytes")

    def _failure(self, error: Exception, seconds: float | None) -> HttpFailed:
        """Returns the error to raise. Raise it outside `except`, so that the original is not chained."""
        if seconds is not None and isinstance(error, TimeoutError | httpx.TimeoutException):
            return HttpTimeout(seconds)
        never_sent = isinstance(error, httpx.ConnectError)
        return HttpConnectionFailed(type(error).__name__, self.secrets.excerpt(str(error)), never_sent)

    def _remove_log_filter(self) -> None:
        for name in _LOGGERS:
            logging.getLogger(name).removeFilter(self.secrets)


class AsyncHttpClient(_BaseHttpClient):
    """An async client for the server at `url`. It sends `key`, if there is one, as a bearer token."""

    def __init__(
        self,
        url: httpx.URL,
        *,
        limits: httpx.Limits,
        key: str = "",
        max_bytes: int | None = None,
        use_proxy: bool = True,
    ) -> None:
        transport = None
        if not use_proxy or _LOOPBACK.fullmatch(url.host):
            transport = httpx.AsyncHTTPTransport(limits=limits)  # Given a transport, httpx uses no proxy.
        self._client = httpx.AsyncClient(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=None,  # httpx's timeout would start again with each byte that trickles in.
            limits=limits,
            transport=transport,
        )
        super().__init__(url, key, max_bytes)

    async def request(
        self, method: str, url: httpx.URL | str, payload: Any = None, *, seconds: float | None
    ) -> HttpResponse:
        """Sends `payload` as JSON, and returns the response or raises HttpFailed.

        With `seconds=None`, the caller is responsible for the deadline.
        """
        try:
            async with asyncio.timeout(seconds), self._client.stream(method, url, json=payload) as response:
                body = bytearray()
                async for chunk in response.aiter_bytes():
                    body += chunk
                    self._check_size(body)
                return HttpResponse(response.status_code, response.headers, bytes(body))
        except (TimeoutError, httpx.HTTPError) as error:
            failure = self._failure(error, seconds)
        raise failure

    async def close(self) -> None:
        await self._client.aclose()
        self._remove_log_filter()


class BlockingHttpClient(_BaseHttpClient):
    """A blocking client for the server at `url`, which threads may share. `options` go to `httpx.Client`."""

    def __init__(self, url: httpx.URL, *, max_bytes: int, **options: Any) -> None:
        if _LOOPBACK.fullmatch(url.host):
            options["transport"] = httpx.HTTPTransport(verify=options.get("verify", True))
        self._client = httpx.Client(**options)
        super().__init__(url, "", max_bytes)

    def request(
        self, method: str, url: httpx.URL | str, payload: Any = None, *, seconds: float
    ) -> HttpResponse:
        """Sends `payload` as JSON, and returns the response or raises HttpFailed.

        The deadline is checked between reads, and one read may itself wait for `seconds`.
        """
        deadline = time.monotonic() + seconds
        try:
            with self._client.stream(method, url, json=payload, timeout=seconds) as response:
                body = bytearray()
                for chunk in response.iter_bytes():
                    body += chunk
                    self._check_size(body)
                    if time.monotonic() > deadline:
                        raise HttpTimeout(seconds)
                return HttpResponse(response.status_code, response.headers, bytes(body))
        except httpx.HTTPError as error:
            failure = self._failure(error, seconds)
        raise failure

    def close(self) -> None:
        self._client.close()
        self._remove_log_filter()
