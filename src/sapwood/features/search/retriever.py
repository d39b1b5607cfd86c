"""Gets passages for a query from the embedded index, the user's function, or a service."""

import asyncio
import inspect
import json
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import httpx

from sapwood.errors import BadInput
from sapwood.features.search.corpus import to_passage
from sapwood.features.search.protocol import Passage
from sapwood.utils.background import in_thread
from sapwood.utils.outage import Outage
from sapwood.utils.text import redact

_AT_ONCE = 16
_REMEMBERED = 4096
_MAX_BODY_BYTES = 4_000_000


class RetrieverFailed(Exception):
    pass


class Service:
    """Search-R1's `/retrieve`."""

    def __init__(self, url: str, timeout: float) -> None:
        if "***" in url:
            raise BadInput("env_options.retriever: its secret parts were not saved; give the URL again")
        try:
            address = httpx.URL(url)
        except httpx.InvalidURL:
            address = httpx.URL()
        if address.scheme not in ("http", "https") or not address.host:
            raise BadInput("env_options.retriever: a URL must look like http://localhost:8000/retrieve")
        self._url = address if address.path != "/" else address.copy_with(path="/retrieve")
        self._http = httpx.Client(timeout=timeout)
        weakref.finalize(self, self._http.close)

    def __call__(self, query: str, top_k: int) -> list[Any]:
        # Search-R1's own server fails unless it is asked for scores.
        request = {"queries": [query], "topk": top_k, "return_scores": True}
        with self._http.stream("POST", self._url, json=request) as response:
            if not response.is_success:
                raise ValueError(f"HTTP {response.status_code} from {redact(str(self._url))}")
            body = bytearray()
            for chunk in response.iter_bytes():
                if len(body := body + chunk) > _MAX_BODY_BYTES:
                    raise ValueError(f"the answer is over {_MAX_BODY_BYTES:,} bytes")
        match json.loads(body):
            case {"result": [list(found)]}:
                return [one.get("document", one) if isinstance(one, dict) else one for one in found]
        raise ValueError('the answer is not of the form {"result": [[passage, ...]]}')


def _as_passage(found: Any) -> Passage:
    if not isinstance(found, Passage | Mapping | str):
        raise ValueError(f"a passage is text, or a dict with `id` and `text` (got {found!r:.60})")
    return (
        found
        if isinstance(found, Passage)
        else to_passage({"text": found} if isinstance(found, str) else found)
    )


class Retriever:
    """One for all episodes. It remembers recent queries, since the attempts of a group repeat them."""

    def __init__(self, find: Callable[[str, int], Any], top_k: int, timeout: float) -> None:
        self._find, self._top_k, self._timeout = find, top_k, timeout
        self._slots, self._outage = asyncio.Semaphore(_AT_ONCE), Outage("the retriever")
        self._recent: OrderedDict[str, list[Passage]] = OrderedDict()

    async def search(self, query: str) -> list[Passage]:
        if not query:
            return []
        async with self._slots:  # waiting for a place is no part of the deadline
            if query not in self._recent:
                self._recent.setdefault(query, await self._ask(query))
        self._recent.move_to_end(query)
        if len(self._recent) > _REMEMBERED:
            self._recent.popitem(last=False)
        return self._recent[query]

    async def _ask(self, query: str) -> list[Passage]:
        try:
            async with asyncio.timeout(self._timeout):
                found = await in_thread(lambda: self._find(query, self._top_k))
                found = await found if inspect.isawaitable(found) else found
            if not isinstance(found, list | tuple):
                raise ValueError(f"it must give a list of passages (got {found!r:.60})")
            passages = {passage.id: passage for passage in map(_as_passage, found)}
        except Exception as error:
            cause = str(error) or f"no answer within {self._timeout:g} s"
            message = redact(f"{type(error).__name__}: {cause:.300}")
        else:
            self._outage.worked()
            return list(passages.values())[: self._top_k]
        self._outage.failed(message)
        raise RetrieverFailed(f"the retriever failed: {message}")
