"""The requests that are under way to a server. Each piece of a reply is made by one version of weights."""

import asyncio
import contextlib
import logging
import uuid
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from sapwood.engines.base import Generation, Request
from sapwood.engines.decoding import Decode, SequenceState
from sapwood.engines.servers.api import LOADING, PAUSING, Api, Piece
from sapwood.engines.servers.connection import ServerError
from sapwood.utils.seeds import keyed_seed

_SAMPLING = "sampling"
_PATIENCE = 8  # answers in a row that bring no usable token
_DRAIN_SECONDS = 0.5
_LAST_RESUME_SECONDS = 10.0
_log = logging.getLogger("sapwood")


class Traffic:
    """All of its methods run on one event loop."""

    def __init__(self, api: Api, decode: Decode, vocabulary: int) -> None:
        self._api, self._decode, self._vocabulary = api, decode, vocabulary
        self._config = api.connection.config
        self._places = asyncio.Semaphore(self._config.concurrency)
        self._open, self._idle = asyncio.Event(), asyncio.Event()
        self._idle.set()
        self._running = 0
        self._version = 0
        self._interrupted = self._continued = 0
        self._has_warned = self._owes_resume = False

    async def answer(self, request: Request) -> Generation:
        """The server's stop rules only save work. The built-in rule decides where a reply ends."""
        draft = SequenceState(request, self._decode)
        attempt = fruitless = 0
        async with self._places:
            while True:
                while not self._open.is_set():
                    await self._open.wait()
                version, length = self._version, len(draft.tokens)
                seed, draft.met_stop_string = keyed_seed(request.seed, attempt), False
                piece = await self._send(
                    replace(request, prompt=np.array(draft.tokens), max_tokens=draft.tokens_left, seed=seed)
                )
                for token, logprob in zip(piece.tokens, piece.logprobs, strict=True):
                    if token >= self._vocabulary:  # drawing again is the same as never drawing it
                        break
                    draft.add(token, logprob, version)
                    if draft.done:
                        return draft.reply()
                attempt += 1
                if not self._open.is_set():
                    self._interrupted += 1
                elif not draft.met_stop_string:
                    fruitless = 0 if len(draft.tokens) > length else fruitless + 1
                    self._note_early_end(fruitless)

    async def _send(self, request: Request) -> Piece:
        self._running += 1
        self._idle.clear()
        try:
            return await self._api.generate(_SAMPLING, request)
        except ServerError as error:
            if error.status == 503 and not self._open.is_set():  # our own pause overtook it
                return Piece([], [], {})
            raise
        finally:
            self._running -= 1
            if not self._running:
                self._idle.set()

    def _note_early_end(self, fruitless: int) -> None:
        if fruitless == _PATIENCE:
            problem = f"it ended a request {_PATIENCE} times in a row without a token of this model"
            raise self._api.connection.error(_SAMPLING, f"{problem}. Its log should say why")
        self._continued += 1
        if not self._has_warned:
            self._has_warned = True
            _log.warning(
                "The server ended a reply early, or drew an id that the tokenizer lacks. Such replies are "
                "continued, and counted as `requests_continued` in metrics.jsonl."
            )

    async def hold(self) -> None:
        """Takes back every request. Replies wait from now until `release`."""
        self._open.clear()
        deadline = asyncio.get_running_loop().time() + self._config.timeout
        while self._running:
            if asyncio.get_running_loop().time() > deadline:
                raise self._api.connection.error(PAUSING, "its requests did not end within engine.timeout")
            # A request that the pause overtook waits in the server, so that must resume to give it back.
            async with self._paused():
                pass
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._idle.wait(), _DRAIN_SECONDS)

    async def replace_weights(self, folder: Path) -> None:
        assert not self._running and not self._open.is_set()
        async with self._paused():
            await self._load(folder)
        self._api.cache_salt = uuid.uuid4().hex

    @contextlib.asynccontextmanager
    async def _paused(self) -> AsyncIterator[None]:
        """If this is cancelled, `close` resumes the server instead."""
        self._owes_resume = True
        try:
            await self._api.pause()
            yield
            await self._api.resume()
            self._owes_resume = False
        except ServerError as error:
            if not await self._resume_after_all():
                raise ServerError(f"{error}. It may still be paused; the next run resumes it") from None
            raise

    async def _resume_after_all(self) -> bool:
        self._owes_resume = False
        try:
            await self._api.resume(seconds=_LAST_RESUME_SECONDS)
        except ServerError:
            return False
        return True

    async def close(self) -> None:
        if self._owes_resume and not await self._resume_after_all():
            _log.warning("The server may still be paused; the next run resumes it.")
        await self._api.connection.close()

    async def _load(self, folder: Path) -> None:
        try:
            await self._api.replace_weights(folder)
        except ServerError as error:
            if error.status not in (400, 500) or LOADING not in str(error):
                raise
            raise ServerError(
                f"{error}. It must run a model of the same shape, and be able to read {folder.parent} "
                "under that very path. It may now need a restart"
            ) from None

    async def release(self, version: int) -> dict[str, int]:
        """Gives the counts since the last call."""
        counts = {"requests_interrupted": self._interrupted, "requests_continued": self._continued}
        self._version, self._interrupted, self._continued = version, 0, 0
        self._open.set()
        return counts
