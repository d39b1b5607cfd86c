"""Makes the sampler's batches independent of how fast each tool answers, so that a run repeats exactly."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from sapwood.engines.base import Sampler
from sapwood.utils.stopwatch import Stopwatch

PATIENCE_SECONDS = 30.0  # How long to wait for the next request, with the sampler idle, before giving up.


class _PendingRequests(NamedTuple):
    requests: Sequence[Any]
    submitted: asyncio.Future[list[asyncio.Future[Any]]]  # Once submitted, it gives the sampler's futures.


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
        self._pending: dict[int, _PendingRequests] = {}
        self._fresh = lockstep  # The first batch must not depend on what the sampler has cached.
        self._timer: asyncio.TimerHandle | None = None
        self._in_flight = 0  # The number of workers whose requests the sampler is working on.

    async def ask(self, order: int, requests: Sequence[Any], sampling: Stopwatch) -> list[Any]:
        """Returns the sampler's results for one worker's requests. `order` is their sort key in the batch.

        The stopwatch `sampling` runs only once the requests have been submitted.
        """
        submitted = asyncio.get_running_loop().create_future()
        self._pending[order] = _PendingRequests(requests, submitted)
        self._submit_if_ready()
        results = await submitted
        try:
            with sampling:
                return await asyncio.gather(*results)
        finally:
            self._in_flight -= 1
            self._submit_if_ready()

    async def wait_for_others(self, order: int) -> bool:
        """In lockstep, waits until every worker has a request or is waiting here. Returns whether it did."""
        if self._lockstep:
            await self.ask(order, (), Stopwatch())
        return self._lockstep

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
        requests = [request for pending in batch for request in pending.requests]
        results = iter(self._sampler.submit(requests, self._fresh) if requests else ())
        for pending in batch:
            pending.submitted.set_result([next(results) for _ in pending.requests])
        self._pending = {}
        self._fresh &= not requests
        self._in_flight += len(batch)

    def _give_up(self) -> None:
        self._lockstep = False
        self._on_give_up()
        self._submit_if_ready()
