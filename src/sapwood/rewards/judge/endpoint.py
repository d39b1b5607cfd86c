"""One request to an OpenAI-compatible server. Whatever comes back is cleared of secrets."""

import base64
import json
import logging
import os
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote, unquote

import httpx

from sapwood.episode import Message
from sapwood.errors import BadInput
from sapwood.rewards.judge.backend import (
    ClientConfig,
    Completion,
    RequestFailed,
    TooLong,
    Usage,
    most_prompt_tokens,
)
from sapwood.utils.text import printable, redact

_MAX_BODY_BYTES = 4_000_000
_SHORTEST_QUERY_SECRET = 8  # hiding the `1` of `?v=1` everywhere would garble verdicts
# httpx logs each URL in full, and httpcore each response's headers.
_LOGGERS = ("httpx", "httpcore.connection", "httpcore.http11", "httpcore.proxy")
# The protocol has no status for a prompt that passes the context, so it is known by the server's words.
_OVER_CONTEXT = re.compile(
    r"context[ _](?:length|window|size|limit)|max(?:imum)?[ _]model[ _]len|maximum number of tokens"
    r"|(?:prompt|input|messages?|request|string) (?:is |are )?too (?:long|large)"
    r"|`inputs` (?:tokens|must have)",
    re.IGNORECASE,
)


class _Secrets(logging.Filter):
    def __init__(self, url: httpx.URL, key: str) -> None:
        super().__init__()
        secrets = [key, url.password or url.username, base64.b64encode(url.userinfo).decode()]
        if url.userinfo:
            secrets.append(base64.b64encode(f"{url.username}:{url.password}".encode()).decode())
        query = [pair.split("=", 1)[-1] for pair in url.query.decode().split("&")]
        values = [url.username, *query, *map(unquote, query), *url.params.values()]
        secrets += [value for value in values if len(value) >= _SHORTEST_QUERY_SECRET]
        spellings = {
            spelling
            for secret in filter(None, secrets)
            for spelling in (
                secret,
                quote(secret, safe=""),
                json.dumps(secret)[1:-1],
                secret.replace("/", r"\/"),
            )
        }
        self._longest_first = sorted(spellings, key=len, reverse=True)

    def hide(self, text: str) -> str:
        for secret in self._longest_first:
            # A short placeholder key, such as `x`, is hidden only where it stands as a word.
            edge = r"\b" * (len(secret) < _SHORTEST_QUERY_SECRET and secret.isalnum())
            text = re.sub(edge + re.escape(secret) + edge, "***", text)
        return redact(text)

    def filter(self, record: logging.LogRecord) -> bool:
        record.msg, record.args = self.hide(record.getMessage()), ()
        return True


def _read_key(variable: str | None, name: str) -> str:
    if variable is None:
        return ""
    key = os.environ.get(variable, "").strip()
    if not key:
        raise BadInput(f"{name}: the environment variable {variable}, which `key_env` names, is not set")
    if not re.fullmatch(r"[!-~]+", key):
        raise BadInput(f"{name}: the key in {variable} holds a space, or a character that is not ASCII")
    return key


def _usage(reported: Any) -> Usage | None:
    if not isinstance(reported, dict):
        return None
    prompt, completion, total = (reported.get(f"{part}_tokens") for part in ("prompt", "completion", "total"))
    if type(prompt) is not int or type(completion) is not int or prompt <= 0 or completion < 0:
        return None
    # Some servers count hidden reasoning in the total alone.
    return Usage(prompt, max(completion, total - prompt) if type(total) is int else completion)


def _asked_wait(headers: httpx.Headers) -> float:
    """In seconds. OpenAI and Azure send `retry-after-ms`, which is more exact than `Retry-After`."""
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value := headers.get(name, "")):
            return float(value) / per_second
    return 0.0


class Endpoint:
    reserved_words: Sequence[str] = ()

    def __init__(self, config: ClientConfig, name: str) -> None:
        url = httpx.URL(config.url or "")
        if "***" in str(config.url):
            raise BadInput(f"{name}: the secret parts of `url` were not saved with the run: give `url` again")
        key = _read_key(config.key_env, name)
        self._config = config
        path = url.path.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self._url = url.copy_with(path=path, fragment=None)
        self._secrets = _Secrets(url, key)
        self._http = httpx.AsyncClient(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=None,  # the client's deadline covers the whole request, however it trickles in
            limits=httpx.Limits(max_connections=config.concurrency),
        )
        for logger in _LOGGERS:
            logging.getLogger(logger).addFilter(self._secrets)

    def prompt_tokens(self, messages: Sequence[Message]) -> int:
        return most_prompt_tokens(messages)

    async def complete(self, messages: Sequence[Message]) -> Completion:
        response, body = await self._post(messages)
        status = response.status_code
        if status == 413 or (status in (400, 422) and _OVER_CONTEXT.search(body)):
            raise TooLong(f"HTTP {status}: {self._excerpt(body)}")
        if not response.is_success:
            raise RequestFailed(
                f"HTTP {status}: {self._excerpt(body)}",
                transient=status in (408, 409, 429) or status >= 500,
                free=status < 500 and status != 408,
                wait=_asked_wait(response.headers),
            )
        try:
            answer = json.loads(body)
            choice = answer["choices"][0]
            text = self._secrets.hide(choice["message"]["content"] or "")
        except (ValueError, LookupError, TypeError, RecursionError):
            text = None
        if text is None:  # raised out here, so that no error with the raw body is chained to it
            raise RequestFailed(f"the answer is not a chat completion: {self._excerpt(body)}", transient=True)
        model = self._excerpt(str(answer.get("model") or self._config.model))
        return Completion(text, model, choice.get("finish_reason") == "length", _usage(answer.get("usage")))

    async def _post(self, messages: Sequence[Message]) -> tuple[httpx.Response, str]:
        request = {
            "model": self._config.model,
            "messages": list(messages),
            self._config.max_tokens_field: self._config.max_tokens,
            **self._config.extra_body,
        }
        if self._config.temperature != "omit":
            request["temperature"] = self._config.temperature
        try:
            async with self._http.stream("POST", self._url, json=request) as response:
                body = bytearray()
                async for chunk in response.aiter_bytes():
                    body += chunk
                    if len(body) > _MAX_BODY_BYTES:
                        raise RequestFailed(f"the answer is over {_MAX_BODY_BYTES:,} bytes", transient=False)
                return response, body.decode(errors="replace")
        except httpx.HTTPError as error:
            message = f"{type(error).__name__} at {redact(str(self._url))}: {self._excerpt(str(error))}"
            failure = RequestFailed(message, transient=True, free=isinstance(error, httpx.ConnectError))
        raise failure

    def _excerpt(self, text: str) -> str:
        # Hide first: cutting could leave half of a key that no longer matches.
        return printable(" ".join(self._secrets.hide(text).split())[:300]) or "(empty)"

    async def close(self) -> None:
        await self._http.aclose()
        for logger in _LOGGERS:
            logging.getLogger(logger).removeFilter(self._secrets)
