"""Sends one chat completion request to an OpenAI-compatible server, and hides secrets in the response."""

import json
import os
import re
from collections.abc import Sequence
from typing import Any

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
from sapwood.utils.http import AsyncHttpClient, HttpConnectionFailed, HttpResponse, HttpTooLarge
from sapwood.utils.text import redact

_MAX_BODY_BYTES = 4_000_000
# The protocol has no status for a prompt that exceeds the context, so it is known by the server's words.
_OVER_CONTEXT = re.compile(
    r"context[ _](?:length|window|size|limit)|max(?:imum)?[ _]model[ _]len|maximum number of tokens"
    r"|(?:prompt|input|messages?|request|string) (?:is |are )?too (?:long|large)"
    r"|`inputs` (?:tokens|must have)",
    re.IGNORECASE,
)


def _read_key(variable: str | None, name: str) -> str:
    """Returns the API key in the environment variable, or "" if the recipe names no variable."""
    if variable is None:
        return ""
    key = os.environ.get(variable, "").strip()
    if not key:
        raise BadInput(f"{name}: the environment variable {variable}, which `key_env` names, is not set")
    if not re.fullmatch(r"[!-~]+", key):
        raise BadInput(f"{name}: the key in {variable} holds a space, or a character that is not ASCII")
    return key


def _read_usage(reported: Any) -> Usage | None:
    """Returns the token counts in a response's `usage`, or None if they are missing or implausible."""
    if not isinstance(reported, dict):
        return None
    prompt = reported.get("prompt_tokens")
    completion = reported.get("completion_tokens")
    total = reported.get("total_tokens")
    if type(prompt) is not int or type(completion) is not int or prompt <= 0 or completion < 0:
        return None
    if type(total) is int:  # Some servers count hidden reasoning in the total alone.
        completion = max(completion, total - prompt)
    return Usage(prompt, completion)


def _retry_after(headers: httpx.Headers) -> float:
    """Returns the seconds that the server asks us to wait before a retry, or 0."""
    # OpenAI and Azure send `retry-after-ms`, which is more exact than `Retry-After`.
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        value = headers.get(name, "")
        if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value):
            return float(value) / per_second
    return 0.0


class Endpoint:
    """The backend for a judge or teacher that runs behind a `/chat/completions` URL."""

    reserved_words: Sequence[str] = ()  # A server does not say what its special tokens are.

    def __init__(self, config: ClientConfig, name: str) -> None:
        url = httpx.URL(config.url or "")
        if "***" in str(config.url):
            raise BadInput(f"{name}: the secret parts of `url` were not saved with the run: give `url` again")
        self._config = config
        path = url.path.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self._url = url.copy_with(path=path, fragment=None)
        self._http = AsyncHttpClient(
            url,
            key=_read_key(config.key_env, name),
            limits=httpx.Limits(max_connections=config.concurrency),
            max_bytes=_MAX_BODY_BYTES,
        )

    def prompt_tokens(self, messages: Sequence[Message]) -> int:
        """Returns an upper bound on the prompt's tokens, since the server's tokenizer is unknown."""
        return most_prompt_tokens(messages)

    async def complete(self, messages: Sequence[Message]) -> Completion:
        """Sends one request. Raises RequestFailed, which says whether a retry may help."""
        response = await self._post(messages)
        if not response.is_success:
            raise self._refusal(response)
        secrets = self._http.secrets
        try:
            answer = json.loads(response.text)
            choice = answer["choices"][0]
            text = secrets.hide(choice["message"]["content"] or "")
        except (ValueError, LookupError, TypeError, RecursionError):
            text = None
        if text is None:  # This is raised out here, so that no error with the raw body is chained to it.
            excerpt = secrets.excerpt(response.text)
            raise RequestFailed(f"the answer is not a chat completion: {excerpt}", transient=True)
        model = secrets.excerpt(str(answer.get("model") or self._config.model))
        cut_off = choice.get("finish_reason") == "length"
        return Completion(text, model, cut_off, _read_usage(answer.get("usage")))

    async def _post(self, messages: Sequence[Message]) -> HttpResponse:
        request = {
            "model": self._config.model,
            "messages": list(messages),
            self._config.max_tokens_field: self._config.max_tokens,
            **self._config.extra_body,
        }
        if self._config.temperature != "omit":
            request["temperature"] = self._config.temperature
        try:
            # The caller sets the deadline, because it applies to a local model as well.
            return await self._http.request("POST", self._url, request, seconds=None)
        except HttpTooLarge as failure:
            raise RequestFailed(str(failure), transient=False) from None
        except HttpConnectionFailed as failure:
            message = f"{failure.error_name} at {redact(str(self._url))}: {failure.detail}"
            raise RequestFailed(message, transient=True, free=failure.never_sent) from None

    def _refusal(self, response: HttpResponse) -> RequestFailed:
        """Returns the error for a response whose status is not a success."""
        status = response.status
        message = f"HTTP {status}: {self._http.secrets.excerpt(response.text)}"
        if status == 413 or (status in (400, 422) and _OVER_CONTEXT.search(response.text)):
            return TooLong(message)
        return RequestFailed(
            message,
            transient=status in (408, 409, 429) or status >= 500,
            free=status < 500 and status != 408,
            wait=_retry_after(response.headers),
        )

    async def close(self) -> None:
        await self._http.close()
