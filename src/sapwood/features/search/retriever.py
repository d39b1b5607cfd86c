"""Gets passages for a query from the embedded index, the user's function, or a service."""

import asyncio
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import httpx

from sapwood.errors import BadInput
from sapwood.features.search.corpus import to_passage
from sapwood.features.search.protocol import Passage
from sapwood.utils.http import BlockingHttpClient
from sapwood.utils.outage import Outage
from sapwood.utils.text import redact
from sapwood.utils.user_calls import call_user

_MAX_CONCURRENT_QUERIES = 16
_CACHED_QUERIES = 4096
_MAX_BODY_BYTES = 4_000_000


class RetrieverFailed(Exception):
    """A query got no usable result, which leaves its episode unscored."""


class RetrievalService:
    """Retrieves passages from an HTTP service that has the `/retrieve` endpoint of Search-R1."""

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
        self._timeout = timeout
        self._http = BlockingHttpClient(self._url, max_bytes=_MAX_BODY_BYTES)
        weakref.finalize(self, self._http.close)

    def __call__(self, query: str, top_k: int) -> list[Any]:
        # Search-R1's server fails unless it is asked for scores.
        request = {"queries": [query], "topk": top_k, "return_scores": True}
        response = self._http.request("POST", self._url, request, seconds=self._timeout)
        if not response.is_success:
            raise ValueError(f"HTTP {response.status} from {redact(str(self._url))}")
        match response.json():
            case {"result": [list(hits)]}:
                return [hit.get("document", hit) if isinstance(hit, dict) else hit for hit in hits]
        raise ValueError('the answer is not of the form {"result": [[passage, ...]]}')


def _as_passage(hit: Any) -> Passage:
    if isinstance(hit, Passage):
        return hit
    if isinstance(hit, str):
        return to_passage({"text": hit})
    if isinstance(hit, Mapping):
        return to_passage(hit)
    raise ValueError(f"a passage is text, or a dict with `id` and `text` (got {hit!r:.60})")


class Retriever:
    """Runs the queries of all episodes through `find(query, top_k)`, a few at a time and under a deadline.

    It caches recent results, because the rollouts of a group often repeat a query.
    """

    def __init__(self, find: Callable[[str, int], Any], top_k: int, timeout: float) -> None:
        self._find = find
        self._top_k = top_k
        self._timeout = timeout
        self._slots = asyncio.Semaphore(_MAX_CONCURRENT_QUERIES)
        self._outage = Outage("the retriever")
        self._recent: OrderedDict[str, list[Passage]] = OrderedDict()

    async def search(self, query: str) -> list[Passage]:
        """Returns at most `top_k` distinct passages.

        Raises RetrieverFailed, or RunFailed in a long outage.
        """
        if not query:
            return []
        async with self._slots:  # Waiting for a slot does not count towards the deadline.
            if query not in self._recent:
                self._recent.setdefault(query, await self._ask(query))
        self._recent.move_to_end(query)
        if len(self._recent) > _CACHED_QUERIES:
            self._recent.popitem(last=False)
        return self._recent[query]

    async def _ask(self, query: str) -> list[Passage]:
        try:
            hits = await call_user(partial(self._find, query, self._top_k), self._timeout)
            if not isinstance(hits, list | tuple):
                raise ValueError(f"it must give a list of passages (got {hits!r:.60})")
            passages = {passage.id: passage for passage in map(_as_passage, hits)}
        except Exception as error:
            cause = str(error) or f"no answer within {self._timeout:g} s"
            message = redact(f"{type(error).__name__}: {cause:.300}")
        else:
            self._outage.worked()
            return list(passages.values())[: self._top_k]
        self._outage.failed(message)
        raise RetrieverFailed(f"the retriever failed: {message}")
