"""Remembers recent verdicts, and lets identical requests in flight share one call."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from sapwood.rewards.base import Verdict


@dataclass
class _Flight:
    task: asyncio.Task[Verdict]
    waiters: int = 0


class VerdictCache:
    def __init__(self, size: int) -> None:
        self._size = size
        self._known: OrderedDict[str, Verdict] = OrderedDict()
        self._flights: dict[str, _Flight] = {}

    async def get(self, key: str, ask: Callable[[], Coroutine[Any, Any, Verdict]]) -> Verdict:
        if key in self._known:
            self._known.move_to_end(key)
            return self._known[key]
        if key not in self._flights:
            self._flights[key] = _Flight(asyncio.create_task(ask()))
        flight = self._flights[key]
        flight.waiters += 1
        try:
            verdict = await asyncio.shield(flight.task)  # one waiter's cancellation must not reach the others
        finally:
            flight.waiters -= 1
            if not flight.waiters:
                del self._flights[key]
                if flight.task.cancel():
                    await asyncio.wait([flight.task])  # lets it settle its reservation
        if verdict.value is not None:  # a failure deserves another chance
            self._known[key] = verdict
            if len(self._known) > self._size:
                self._known.popitem(last=False)
        return verdict
