"""Runs rollouts and rewards on a background event loop, and moves blocking calls between threads."""

import asyncio
import contextlib
import contextvars
import queue
import threading
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from sapwood.utils.leftovers import Interrupted, Leftovers
from sapwood.utils.user_loop import UserLoop

T = TypeVar("T")

_POLL_SECONDS = 0.1
_CLOSE_SECONDS = 20.0
_current_loop: contextvars.ContextVar["BackgroundLoop | None"] = contextvars.ContextVar(
    "background", default=None
)


def current_background() -> "BackgroundLoop | None":
    """Returns the loop that started the calling code, if one did."""
    return _current_loop.get()


def _fulfil(future: Future[T], call: Callable[[], T]) -> None:
    """Runs `call` unless the future was cancelled, and stores its result or exception in the future."""
    if future.set_running_or_notify_cancel():
        try:
            result = call()
        except SystemExit as error:  # Passed on as it is, this would end the event loop.
            future.set_exception(RuntimeError(f"the function called sys.exit({error.code!r})"))
        except KeyboardInterrupt:
            future.set_exception(asyncio.CancelledError())
            raise
        except BaseException as error:
            future.set_exception(error)
        else:  # An interrupt may arrive in here too, when the future is done and can take no exception.
            future.set_result(result)


def _until_interrupted(work: Callable[..., None], *arguments: Any) -> None:
    """Runs a thread's work. An interrupt that was meant for the user's code may arrive just after it."""
    with contextlib.suppress(Interrupted):
        work(*arguments)


async def in_thread(call: Callable[[], T]) -> T:
    """Runs blocking code in a daemon thread, so that a call that never returns cannot block the exit."""
    future: Future[T] = Future()
    context = contextvars.copy_context()
    threading.Thread(
        target=context.run, args=(_until_interrupted, _fulfil, future, call), daemon=True
    ).start()
    return await asyncio.wrap_future(future)


async def in_main_thread(call: Callable[[], T]) -> T:
    """Runs `call` on the thread that waits in `BackgroundLoop.wait`, for code that needs signals.

    The call starts when that thread next waits. Outside a background loop, it runs at once.
    """
    background = _current_loop.get()
    if background is None:
        return call()
    future: Future[T] = Future()
    background.main_thread_calls.put(partial(_fulfil, future, call))
    return await asyncio.wrap_future(future)


async def gather(work: Sequence[Any]) -> list[Any]:
    """Works like asyncio.gather, but cancels and awaits all the other work if any of it raises."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in work]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            if not task.cancelling():
                task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise


class DedicatedThread:
    """Runs blocking calls one after another on one thread, as objects such as an SQLite connection need."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._started = False

    async def call(self, call: Callable[[], T]) -> T:
        if not self._started:
            self._started = True
            threading.Thread(target=_until_interrupted, args=(self._serve,), daemon=True).start()
        future: Future[T] = Future()
        self._calls.put(partial(_fulfil, future, call))
        return await asyncio.wrap_future(future)

    def _serve(self) -> None:
        while call := self._calls.get():
            call()

    def close(self) -> None:
        """Lets the thread end once the calls that are already queued have run."""
        self._calls.put(None)


class BackgroundLoop:
    """An asyncio event loop on a thread of its own, so that rollouts go on while the main thread trains."""

    def __init__(self) -> None:
        self.main_thread_calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self.leftovers = Leftovers()
        self.user_loop = UserLoop(self.leftovers)
        self.at_close: list[Callable[[], None]] = []
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="sapwood-events", daemon=True)
        self._thread.start()

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """Schedules a coroutine on the loop, and returns its future without waiting."""
        context = contextvars.copy_context()
        context.run(_current_loop.set, self)
        return context.run(asyncio.run_coroutine_threadsafe, work, self._loop)

    def wait(self, future: Future[T], check: Callable[[], None] = lambda: None) -> T:
        """Waits for a future's result, and meanwhile runs the calls that `in_main_thread` queues.

        `check` is called repeatedly during the wait. If it raises, the work is cancelled.
        """
        # An empty call wakes the queue below as soon as the result is there.
        future.add_done_callback(lambda _: self.main_thread_calls.put(lambda: None))
        try:
            while not future.done():
                check()
                with contextlib.suppress(queue.Empty):
                    self.main_thread_calls.get(timeout=_POLL_SECONDS)()
        except BaseException:
            future.cancel()
            raise
        return future.result()

    def run(self, work: Coroutine[Any, Any, T], check: Callable[[], None] = lambda: None) -> T:
        """Runs a coroutine on the loop and returns its result. See `wait` for `check`."""
        return self.wait(self.start(work), check)

    def cancel_all(self) -> None:
        """Cancels all work, and waits for it to close its environments and record its costs."""

        async def cancel() -> None:
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                if not task.cancelling():
                    task.cancel()
            if tasks:
                await asyncio.wait(tasks, timeout=_CLOSE_SECONDS)

        with contextlib.suppress(TimeoutError):
            self.start(cancel()).result(timeout=_CLOSE_SECONDS + 1)

    def close(self) -> None:
        """Cancels all work, stops the loop and its thread, and ends what the user's code has left running."""
        self.cancel_all()
        for callback in self.at_close:
            callback()
        self.user_loop.close()
        self.leftovers.kill_children()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(_CLOSE_SECONDS)
        if not self._thread.is_alive():
            self._loop.close()
