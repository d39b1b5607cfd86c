"""Makes the sampler's batches independent of how fast each tool answers, so that a run repeats exactly."""

import asyncio
from collections.abc import Callable
from typing import Any

from sapwood.engines.base import Sampler
from sapwood.utils.stopwatch import Stopwatch

PATIENCE_SECONDS = 30.0


class RequestBatcher:
    """Holds requests back until every player has made one or has left, then submits them in a fixed order.

    Players that wait for each other, as on a pool with too few places, would never get there. After a long
    silence the requests therefore go as they come.
    """

    def __init__(self, sampler: Sampler, players: int, in_step: bool, on_give_up: Callable[[], None]) -> None:
        self._sampler, self._players, self._in_step, self._on_give_up = sampler, players, in_step, on_give_up
        self._held: dict[int, tuple[Any, asyncio.Future[asyncio.Future[Any]]]] = {}
        self._fresh = in_step
        self._timer: asyncio.TimerHandle | None = None
        self._in_sampler = 0

    async def ask(self, order: int, request: Any, sampling: Stopwatch) -> Any:
        submitted = asyncio.get_running_loop().create_future()
        self._held[order] = (request, submitted)
        self._review()
        reply = await submitted
        try:
            with sampling:
                return await reply
        finally:
            self._in_sampler -= 1
            self._review()

    def leave(self) -> None:
        self._players -= 1
        self._review()

    def _review(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._held and (not self._in_step or len(self._held) >= self._players):
            held = [self._held[order] for order in sorted(self._held) if not self._held[order][1].done()]
            replies = self._sampler.submit([request for request, _ in held], self._fresh)
            for (_, submitted), reply in zip(held, replies, strict=True):
                submitted.set_result(reply)
            self._held, self._fresh = {}, False
            self._in_sampler += len(held)
        elif self._held and not self._in_sampler:
            self._timer = asyncio.get_running_loop().call_later(PATIENCE_SECONDS, self._give_up)

    def _give_up(self) -> None:
        self._in_step = False
        self._on_give_up()
        self._review()
