"""Schedules requests to an inference server around weight updates, so each token's version is known."""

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
from sapwood.engines.servers.api import LOADING, PAUSING, Segment, ServerApi
from sapwood.engines.servers.connection import ServerError
from sapwood.utils.seeds import keyed_seed

_SAMPLING = "sampling"
_MAX_EMPTY_RESPONSES = 8  # This many responses in a row without a usable token fail the run.
_DRAIN_SECONDS = 0.5
_LAST_RESUME_SECONDS = 10.0
_log = logging.getLogger("sapwood")


class RequestScheduler:
    """Samples completions from the server, and holds them back while its weights are replaced.

    An update calls `hold`, `replace_weights` and `release`, in that order. A completion that it interrupts is
    continued by a new request. All methods must run on the same event loop.
    """

    def __init__(self, api: ServerApi, decode: Decode, vocabulary: int) -> None:
        self._api = api
        self._decode = decode
        self._vocabulary = vocabulary
        self._config = api.connection.config
        self._slots = asyncio.Semaphore(self._config.concurrency)
        self._accepting = asyncio.Event()  # It is clear from `hold` until `release`.
        self._idle = asyncio.Event()
        self._idle.set()
        self._running = 0
        self._version = 0
        self._interrupted = 0
        self._continued = 0
        self._has_warned = False
        self._owes_resume = False

    async def complete(self, request: Request) -> Generation:
        """Samples one whole completion, with as many requests as that takes.

        The built-in engine's stop rules decide where it ends. The server's stop rules only save work.
        """
        sequence = SequenceState(request, self._decode)
        requests_sent = 0
        empty_responses = 0
        async with self._slots:
            while True:
                while not self._accepting.is_set():
                    await self._accepting.wait()
                version = self._version
                length_before = len(sequence.tokens)
                sequence.met_stop_string = False
                remainder = replace(
                    request,
                    prompt=np.array(sequence.tokens),
                    max_tokens=sequence.tokens_left,
                    seed=keyed_seed(request.seed, requests_sent),
                )
                segment = await self._send(remainder)
                for token, logprob in zip(segment.tokens, segment.logprobs, strict=True):
                    if token >= self._vocabulary:  # Sampling again is the same as masking this id.
                        break
                    sequence.add(token, logprob, version)
                    if sequence.done:
                        return sequence.reply()
                requests_sent += 1
                if not self._accepting.is_set():
                    self._interrupted += 1
                elif not sequence.met_stop_string:
                    empty_responses = 0 if len(sequence.tokens) > length_before else empty_responses + 1
                    self._note_early_end(empty_responses)

    async def _send(self, request: Request) -> Segment:
        self._running += 1
        self._idle.clear()
        try:
            return await self._api.generate(_SAMPLING, request)
        except ServerError as error:
            if error.status == 503 and not self._accepting.is_set():  # Sapwood's pause overtook it.
                return Segment([], [], {})
            raise
        finally:
            self._running -= 1
            if not self._running:
                self._idle.set()

    def _note_early_end(self, empty_responses: int) -> None:
        """Counts a completion that the server ended early, and fails if the server makes no progress."""
        if empty_responses == _MAX_EMPTY_RESPONSES:
            problem = (
                f"it ended a request {_MAX_EMPTY_RESPONSES} times in a row without a token of this model"
            )
            raise self._api.connection.error(_SAMPLING, f"{problem}. Its log should say why")
        self._continued += 1
        if not self._has_warned:
            self._has_warned = True
            _log.warning(
                "The server ended a reply early, or drew an id that the tokenizer lacks. Such replies are "
                "continued, and counted as `requests_continued` in metrics.jsonl."
            )

    async def hold(self) -> None:
        """Interrupts every running request. Unfinished completions wait from now until `release`."""
        self._accepting.clear()
        deadline = asyncio.get_running_loop().time() + self._config.timeout
        while self._running:
            if asyncio.get_running_loop().time() > deadline:
                raise self._api.connection.error(PAUSING, "its requests did not end within engine.timeout")
            # A request that the pause overtook waits in the server, and returns only once that resumes.
            async with self._paused():
                pass
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._idle.wait(), _DRAIN_SECONDS)

    async def replace_weights(self, folder: Path) -> None:
        """Makes the server load the weights in `folder`, and never reuse a prefix cached before them."""
        assert not self._running and not self._accepting.is_set()
        async with self._paused():
            await self._load(folder)
        self._api.cache_salt = uuid.uuid4().hex

    @contextlib.asynccontextmanager
    async def _paused(self) -> AsyncIterator[None]:
        """Keeps the server paused during the block. If the block is cancelled, `close` resumes it."""
        self._owes_resume = True
        try:
            await self._api.pause()
            yield
            await self._api.resume()
            self._owes_resume = False
        except ServerError as error:
            if not await self._try_to_resume():
                raise ServerError(f"{error}. It may still be paused; the next run resumes it") from None
            raise

    async def _try_to_resume(self) -> bool:
        """Resumes the server after a failure, under a short deadline. Returns whether that worked."""
        self._owes_resume = False
        try:
            await self._api.resume(seconds=_LAST_RESUME_SECONDS)
        except ServerError:
            return False
        return True

    async def close(self) -> None:
        if self._owes_resume and not await self._try_to_resume():
            _log.warning("The server may still be paused; the next run resumes it.")
        await self._api.connection.close()

    async def _load(self, folder: Path) -> None:
        """Loads the weights, and adds the likely causes to the error if the server rejects them."""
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
        """Lets requests go on under the policy `version`. Returns the counts since the last release."""
        counts = {"requests_interrupted": self._interrupted, "requests_continued": self._continued}
        self._version = version
        self._interrupted = 0
        self._continued = 0
        self._accepting.set()
        return counts
