"""The event loop on which the user's async rewards, tools and environments run.

It is not Sapwood's own loop, so a coroutine that blocks it cannot stop a timeout, a budget or Ctrl-C. All of
a run's user code shares it, and so can share sessions and locks.
"""

import asyncio
import contextlib
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any

from sapwood.utils.leftovers import Interrupted, Leftovers, interrupt

_POLL_SECONDS = 0.2
_GRACE_SECONDS = 1.0  # How long an interrupted or cancelled coroutine gets in which to end.


class CallTimeoutError(TimeoutError):
    """A call of the user's code gave no result in time."""


def as_ordinary_error(error: BaseException) -> Exception:
    """Turns what user code raised into an exception that fails only the call, and not its event loop."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration):  # No future can hold that.
        return error
    if isinstance(error, Interrupted):
        return CallTimeoutError()
    if isinstance(error, SystemExit):
        ordinary = RuntimeError(f"SystemExit: the function called sys.exit({error.code!r})")
    else:
        ordinary = RuntimeError(f"the function raised {type(error).__name__}")
    return ordinary.with_traceback(error.__traceback__)


class _Coroutine:
    """One coroutine of the user's. Its futures may be read from any thread."""

    def __init__(self, name: str, start: Callable[[], Awaitable[Any]], timeout: float) -> None:
        self.name, self._start, self.timeout = name, start, timeout
        self.started_at: float | None = None  # Its time runs only once the loop has reached it.
        self.result: Future[Any] = Future()
        self.result.set_running_or_notify_cancel()
        self.task: asyncio.Task[None] | None = None

    async def run(self) -> None:
        self.started_at = time.monotonic()
        try:
            self.result.set_result(await self._start())
        except BaseException as error:
            if not self.result.done():
                self.result.set_exception(as_ordinary_error(error))

    @property
    def is_overdue(self) -> bool:
        return self.started_at is not None and time.monotonic() - self.started_at > self.timeout


class _LoopThread:
    """An event loop on a thread, which can tell whether it has been stuck in one step of one task."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.calls: set[_Coroutine] = set()  # Those that have been submitted and have not ended.
        self.blocked_by: str | None = None  # This is set once the loop has been given up.
        self._is_closing = False
        self._ticks = 0
        self._seen: tuple[int, Any] | None = None
        self._seen_since = 0.0
        self.thread = threading.Thread(target=self._serve, name="sapwood-user-events", daemon=True)
        self.thread.start()

    def _serve(self) -> None:
        while not self._is_closing:
            # A task that the user's code has started may call sys.exit, which would end the loop.
            with contextlib.suppress(SystemExit, KeyboardInterrupt, Interrupted):
                self.loop.run_forever()
        with contextlib.suppress(BaseException):
            tasks = asyncio.all_tasks(self.loop)
            for task in tasks:
                task.cancel()
            if tasks:
                self.loop.run_until_complete(asyncio.wait(tasks, timeout=_GRACE_SECONDS))
            self.loop.close()

    def submit(self, call: _Coroutine) -> None:
        def begin() -> None:
            if not self._is_closing:
                call.task = self.loop.create_task(call.run())
                call.task.add_done_callback(lambda _: self.calls.discard(call))

        self.calls.add(call)
        self.loop.call_soon_threadsafe(begin)

    def cancel(self, call: _Coroutine) -> None:
        with contextlib.suppress(RuntimeError):  # The loop may be closed.
            self.loop.call_soon_threadsafe(lambda: call.task and call.task.cancel())

    def seconds_in_one_step(self) -> float:
        """Returns for how long the loop has been seen in the step that it is in now."""
        # A task takes at most one step in a turn of the loop, and a tick is counted in the next turn.
        position = (self._ticks, asyncio.current_task(self.loop))
        if position != self._seen:
            self._seen, self._seen_since = position, time.monotonic()
            self.loop.call_soon_threadsafe(self._tick)
        return time.monotonic() - self._seen_since

    def is_in_same_step(self) -> bool:
        return self.thread.is_alive() and self._seen == (self._ticks, asyncio.current_task(self.loop))

    def _tick(self) -> None:
        self._ticks += 1

    def close(self) -> None:
        self._is_closing = True
        with contextlib.suppress(RuntimeError):
            self.loop.call_soon_threadsafe(self.loop.stop)


class UserLoop:
    """Runs coroutines with a deadline. If one blocks its event loop for good, a new loop takes over."""

    def __init__(self, leftovers: Leftovers) -> None:
        self._leftovers = leftovers
        self._current: _LoopThread | None = None

    async def run(self, name: str, start: Callable[[], Awaitable[Any]], timeout: float) -> Any:
        """Returns the result of `await start()`, or raises CallTimeoutError. Call it on Sapwood's loop."""
        self._current = worker = self._current or _LoopThread()
        call = _Coroutine(name, start, timeout)
        result = asyncio.wrap_future(call.result)
        result.add_done_callback(lambda done: done.exception())  # It may end after nobody waits for it.
        worker.submit(call)
        try:
            while not call.is_overdue:
                await asyncio.wait([result], timeout=min(_POLL_SECONDS, timeout))
                if call.result.done():
                    return call.result.result()
                self._free_if_blocked(worker)
                if worker.blocked_by and not call.is_overdue:
                    raise RuntimeError(
                        f"{worker.blocked_by} blocked the event loop. Async code must await whatever takes "
                        "long; a function that cannot do so should be a plain `def`"
                    )
            raise CallTimeoutError
        finally:
            if not call.result.done() and not worker.blocked_by:
                worker.cancel(call)
                await self._wait_for_end(worker, result)

    async def _wait_for_end(self, worker: _LoopThread, result: "asyncio.Future[Any]") -> None:
        """Lets a cancelled call run its `finally` blocks, and frees the loop if the call is blocking it."""
        deadline = time.monotonic() + 2 * _GRACE_SECONDS
        while not result.done() and not worker.blocked_by and time.monotonic() < deadline:
            self._free_if_blocked(worker)
            await asyncio.wait([result], timeout=_POLL_SECONDS)

    def _free_if_blocked(self, worker: _LoopThread) -> None:
        """Interrupts a step that has taken longer than its call may. If that fails, gives up the loop."""
        if worker.blocked_by:
            return
        seconds = worker.seconds_in_one_step()
        started = [call for call in list(worker.calls) if call.started_at is not None]
        # The step may belong to a task that a call has started, and then it may be any call's.
        running = [call for call in started if call.task is asyncio.current_task(worker.loop)]
        suspects = running or started or list(worker.calls)
        allowed = max((call.timeout for call in suspects), default=0)
        if not suspects or seconds <= allowed:
            return
        interrupt(worker.thread, worker.is_in_same_step)
        if seconds > allowed + _GRACE_SECONDS:
            names = " or ".join(sorted({call.name for call in suspects}))
            worker.blocked_by = f"`{names}`"
            worker.close()
            self._leftovers.abandon(names, worker.thread, worker.thread.is_alive)
            self._current = None

    def close(self) -> None:
        """Cancels the tasks that the user's code has left on the loop, and ends it."""
        worker, self._current = self._current, None
        if worker is not None:
            self._leftovers.note_children(worker.thread)
            worker.close()
            worker.thread.join(2 * _GRACE_SECONDS)
            if worker.thread.is_alive():
                self._leftovers.abandon("an async function", worker.thread, worker.thread.is_alive)
