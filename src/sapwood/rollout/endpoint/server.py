"""The HTTP server: it checks a request's key and size, and hands it to its protocol and its backend."""

import asyncio
import hashlib
import json
import secrets
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web

from sapwood.rollout.endpoint.anthropic_messages import AnthropicMessage, anthropic_error
from sapwood.rollout.endpoint.calls import Exchange, Json, ModelBackend
from sapwood.rollout.endpoint.chat_completions import ChatCompletion, openai_error
from sapwood.rollout.endpoint.fields import Fields, Refusal
from sapwood.rollout.endpoint.responses import Response
from sapwood.utils.loopback import LOOPBACK_HOST

MAX_BODY_BYTES = 32 << 20  # This is Anthropic's own limit.
_BODY_SECONDS = 60.0
_BACKLOG = 4096  # All the agents of a step may connect at once.
_CLOSE_SECONDS = 1.0
_ROUTES = "POST /v1/chat/completions, /v1/responses and /v1/messages, and GET /v1/models"


@dataclass
class ClientAccount:
    """A backend, and what the server remembers for its clients."""

    backend: ModelBackend
    store: MutableMapping[str, Any] = field(default_factory=dict)  # For the Responses protocol.
    responses: MutableMapping[bytes, "asyncio.Task[Json]"] = field(default_factory=dict)  # By request.
    last_refusal: Refusal | None = None


class ModelServer:
    """Serves on loopback. A key opens only its own account; without keys, everyone shares `open_account`."""

    def __init__(self, model_name: str, open_account: ClientAccount | None = None) -> None:
        self.model_name = model_name
        self.url = ""  # It is known once the server has started.
        self._open_account = open_account
        self._accounts: dict[str, ClientAccount] = {}
        self._runner: web.BaseRunner | None = None

    async def start(self, port: int = 0) -> None:
        # No request's body is decompressed, so that its size is known before it is read.
        server = web.Server(self._handle, access_log=None, auto_decompress=False)
        self._runner = web.ServerRunner(server, shutdown_timeout=_CLOSE_SECONDS)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", port, backlog=_BACKLOG).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"

    async def close(self) -> None:
        if self._runner:
            await self._runner.cleanup()

    @contextmanager
    def key_for(self, account: ClientAccount) -> Iterator[str]:
        """Gives a new key, which opens the account within the block."""
        key = f"sapwood-{secrets.token_hex(24)}"
        self._accounts[key] = account
        try:
            yield key
        finally:
            del self._accounts[key]

    async def _handle(self, request: web.BaseRequest) -> web.Response:
        account = None
        try:
            account = self._account_of(request)
            response = await self._respond(request, account)
        except Refusal as refusal:
            if account:
                account.last_refusal = refusal
            is_anthropic = "anthropic-version" in request.headers or "/messages" in request.path
            error = anthropic_error(refusal) if is_anthropic else openai_error(refusal)
            response = web.json_response(error, status=refusal.status, headers={"x-should-retry": "false"})
        response.force_close()  # A connection that a client pooled would outlive its episode's event loop.
        return response

    def _account_of(self, request: web.BaseRequest) -> ClientAccount:
        headers = request.headers
        if "origin" in headers or not LOOPBACK_HOST.fullmatch(headers.get("host", "")):
            raise Refusal("Reach this server as 127.0.0.1 or localhost, and not from a page.", status=403)
        keys = [headers.get("x-api-key", ""), headers.get("authorization", "").partition(" ")[2]]
        account = next(filter(None, map(self._accounts.get, keys)), self._open_account)
        if account is None:
            message = "The API key is missing, or is not that of an episode which is still running."
            raise Refusal(message, status=401, code="invalid_api_key")
        return account

    async def _respond(self, request: web.BaseRequest, account: ClientAccount) -> web.Response:
        # Anthropic's SDK adds /v1 to a base URL and OpenAI's does not, so only the end of a path counts.
        path = request.path.rstrip("/")
        if request.method == "GET" and (path.endswith("/models") or "/models/" in path):
            return web.json_response(self._models(is_list=path.endswith("/models")))
        protocols: dict[str, Callable[[Fields], Exchange]] = {
            "/chat/completions": lambda fields: ChatCompletion(fields, self.model_name),
            "/responses": lambda fields: Response(fields, self.model_name, account.store),
            "/messages": lambda fields: AnthropicMessage(fields, self.model_name),
        }
        read = next((read for ending, read in protocols.items() if path.endswith(ending)), None)
        if read is None or request.method != "POST":
            raise Refusal(f"There is no such route. The routes are {_ROUTES}.", status=404)

        content = await _read_body(request)
        exchange = read(Fields(_parse(content)))
        identity = hashlib.sha256(path.encode() + content).digest()
        is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"
        if not (is_retry and identity in account.responses):
            account.responses[identity] = asyncio.create_task(_complete(exchange, account.backend))
        body = await asyncio.shield(account.responses[identity])
        if not exchange.streams:
            return web.json_response(body)
        events = [_as_event(name, data) for name, data in exchange.events(body)]
        return web.Response(text="".join(events), content_type="text/event-stream")

    def _models(self, is_list: bool) -> Json:
        """Returns the model list, or its one entry, with the fields of both makers."""
        name = self.model_name
        for_openai = {"id": name, "object": "model", "created": 0, "owned_by": "sapwood"}
        for_anthropic = {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
        model = for_openai | for_anthropic | {"lifecycle": "active"}
        page = {"object": "list", "data": [model], "has_more": False, "first_id": name, "last_id": name}
        return page if is_list else model


async def _complete(exchange: Exchange, backend: ModelBackend) -> Json:
    return exchange.body(await asyncio.gather(*map(backend.complete, exchange.calls)))


async def _read_body(request: web.BaseRequest) -> bytes:
    too_large = Refusal(f"A request may have at most {MAX_BODY_BYTES >> 20} MiB.", status=413)
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise too_large
    content = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in request.content.iter_any():
                content += chunk
                if len(content) > MAX_BODY_BYTES:
                    raise too_large
    except (TimeoutError, ConnectionError):
        raise Refusal("The body did not arrive whole.") from None
    return bytes(content)


def _parse(content: bytes) -> Any:
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise Refusal(f"The body is not JSON: {error}") from None


def _as_event(name: str | None, data: Json | str) -> str:
    line = f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n"
    return f"event: {name}\n{line}" if name else line
