"""Makes the sampler's batches independent of how fast each tool answers, so that a run repeats exactly."""

import asyncio
from collections.abc import Callable
from typing import Any, NamedTuple

from sapwood.engines.base import Sampler
from sapwood.utils.stopwatch import Stopwatch

PATIENCE_SECONDS = 30.0  # How long to wait for the next request, with the sampler idle, before giving up.


class _PendingRequest(NamedTuple):
    request: Any
    submitted: asyncio.Future[asyncio.Future[Any]]  # Once submitted, it gives the sampler's future.


class RequestBatcher:
    """Collects the requests of concurrent episodes, and submits them to the sampler.

    Each of `worker_count` workers plays one episode at a time. In `lockstep`, requests are held until every
    worker has made one or has left, and are then submitted in a fixed order.

    Workers that wait for each other, such as for a pool with too few environments, would never all make a
    request. After a long wait it therefore calls `on_give_up`, and from then on submits requests at once.
    """

    def __init__(
        self, sampler: Sampler, worker_count: int, lockstep: bool, on_give_up: Callable[[], None]
    ) -> None:
        self._sampler = sampler
        self._worker_count = worker_count
        self._lockstep = lockstep
        self._on_give_up = on_give_up
        self._pending: dict[int, _PendingRequest] = {}
        self._fresh = lockstep  # The first batch must not depend on what the sampler has cached.
        self._timer: asyncio.TimerHandle | None = None
        self._in_flight = 0  # The number of requests that the sampler is working on.

    async def ask(self, order: int, request: Any, sampling: Stopwatch) -> Any:
        """Returns the sampler's result. `order` is the request's sort key within its batch.

        The stopwatch `sampling` runs only once the request has been submitted.
        """
        submitted = asyncio.get_running_loop().create_future()
        self._pending[order] = _PendingRequest(request, submitted)
        self._submit_if_ready()
        result = await submitted
        try:
            with sampling:
                return await result
        finally:
            self._in_flight -= 1
            self._submit_if_ready()

    def leave(self) -> None:
        """Says that a worker will make no more requests, so that batches no longer wait for it."""
        self._worker_count -= 1
        self._submit_if_ready()

    def _submit_if_ready(self) -> None:
        if self._timer:
            self._timer.cancel()
        if not self._pending:
            return
        if not self._lockstep or len(self._pending) >= self._worker_count:
            self._submit_pending()
        elif not self._in_flight:
            self._timer = asyncio.get_running_loop().call_later(PATIENCE_SECONDS, self._give_up)

    def _submit_pending(self) -> None:
        ordered = [self._pending[order] for order in sorted(self._pending)]
        batch = [pending for pending in ordered if not pending.submitted.done()]  # The rest were cancelled.
        results = self._sampler.submit([pending.request for pending in batch], self._fresh)
        for pending, result in zip(batch, results, strict=True):
            pending.submitted.set_result(result)
        self._pending = {}
        self._fresh = False
        self._in_flight += len(batch)

    def _give_up(self) -> None:
        self._lockstep = False
        self._on_give_up()
        self._submit_if_ready()
