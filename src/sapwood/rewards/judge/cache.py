"""Remembers recent verdicts, and lets identical requests in flight share one call."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from sapwood.rewards.base import Verdict


@dataclass
class _PendingVerdict:
    """A request to the judge that is under way, and the number of callers that wait for it."""

    task: asyncio.Task[Verdict]
    waiters: int = 0


class VerdictCache:
    """Keeps the `size` most recently used verdicts, so that identical completions are judged once."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._verdicts: OrderedDict[str, Verdict] = OrderedDict()
        self._pending: dict[str, _PendingVerdict] = {}

    async def get(self, key: str, ask: Callable[[], Coroutine[Any, Any, Verdict]]) -> Verdict:
        """Returns the verdict for `key`, and calls `ask` only if it is neither cached nor under way.

        A shared request is cancelled when its last caller is.
        """
        if key in self._verdicts:
            self._verdicts.move_to_end(key)
            return self._verdicts[key]
        if key not in self._pending:
            self._pending[key] = _PendingVerdict(asyncio.create_task(ask()))
        pending = self._pending[key]
        pending.waiters += 1
        try:
            # One caller's cancellation must not reach the others.
            verdict = await asyncio.shield(pending.task)
        finally:
            pending.waiters -= 1
            if not pending.waiters:
                del self._pending[key]
                if pending.task.cancel():
                    await asyncio.wait([pending.task])  # This lets it settle its reservation on the ledger.
        if verdict.value is not None:  # A failure is not cached, since asking again may work.
            self._verdicts[key] = verdict
            if len(self._verdicts) > self._size:
                self._verdicts.popitem(last=False)
        return verdict
