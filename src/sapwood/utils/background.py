"""The event loop on which episodes are played and scored, beside the thread that learns."""

import asyncio
import contextlib
import contextvars
import queue
import threading
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")

_POLL_SECONDS = 0.1
_CLOSE_SECONDS = 20.0
_current: contextvars.ContextVar["BackgroundLoop | None"] = contextvars.ContextVar("background", default=None)


def _fulfil(future: Future[T], call: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except SystemExit as error:  # would end the event loop itself
            future.set_exception(RuntimeError(f"the function called sys.exit({error.code!r})"))
        except KeyboardInterrupt:
            future.set_exception(asyncio.CancelledError())
            raise
        except BaseException as error:
            future.set_exception(error)


async def in_thread(call: Callable[[], T]) -> T:
    """Runs blocking code in a daemon thread, so that a call that never returns cannot block the exit."""
    future: Future[T] = Future()
    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=(_fulfil, future, call), daemon=True).start()
    return await asyncio.wrap_future(future)


async def in_main_thread(call: Callable[[], T]) -> T:
    """Runs code that needs signals on the thread that waits for the results, when it next waits."""
    background = _current.get()
    if background is None:
        return call()
    future: Future[T] = Future()
    background.errands.put(partial(_fulfil, future, call))
    return await asyncio.wrap_future(future)


async def gather(work: Sequence[Any]) -> list[Any]:
    """Like asyncio.gather, but an exception leaves none of the other work running."""
    tasks = [asyncio.ensure_future(one) for one in work]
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
            threading.Thread(target=self._serve, daemon=True).start()
        future: Future[T] = Future()
        self._calls.put(partial(_fulfil, future, call))
        return await asyncio.wrap_future(future)

    def _serve(self) -> None:
        while call := self._calls.get():
            call()

    def close(self) -> None:
        self._calls.put(None)


class BackgroundLoop:
    def __init__(self) -> None:
        self.errands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="sapwood-events", daemon=True)
        self._thread.start()

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        context = contextvars.copy_context()
        context.run(_current.set, self)
        return context.run(asyncio.run_coroutine_threadsafe, work, self._loop)

    def wait(self, future: Future[T], check: Callable[[], None] = lambda: None) -> T:
        """Waits for the result. `check` is called all the while, and raises to give the work up."""
        future.add_done_callback(lambda _: self.errands.put(lambda: None))
        try:
            while not future.done():
                check()
                with contextlib.suppress(queue.Empty):
                    self.errands.get(timeout=_POLL_SECONDS)()
        except BaseException:
            future.cancel()
            raise
        return future.result()

    def run(self, work: Coroutine[Any, Any, T], check: Callable[[], None] = lambda: None) -> T:
        return self.wait(self.start(work), check)

    def cancel_all(self) -> None:
        """Gives up all work, and waits for it to close its environments and settle its costs."""

        async def cancel() -> None:
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                if not task.cancelling():
                    task.cancel()
            if tasks:
                await asyncio.wait(tasks, timeout=_CLOSE_SECONDS)

        with contextlib.suppress(TimeoutError):  # a user's coroutine may be blocking the event loop
            self.start(cancel()).result(timeout=_CLOSE_SECONDS + 1)

    def close(self) -> None:
        self.cancel_all()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(_CLOSE_SECONDS)
        if not self._thread.is_alive():
            self._loop.close()
