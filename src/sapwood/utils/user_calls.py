"""The one way to call a reward, a tool or an environment: with a deadline, and so that it can only fail.

Whatever the user's code does, it costs at most its own call. It may block, loop for ever, call `sys.exit`, or
raise `CancelledError`. Only code that holds the interpreter lock is beyond this; see `trainer/watchdog.py`.
"""

import asyncio
import inspect
import threading
import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from sapwood.utils.background import DedicatedThread, current_background, in_thread
from sapwood.utils.leftovers import Leftovers
from sapwood.utils.user_loop import CallTimeoutError, as_ordinary_error

# This is told the timeout of each call, before the call begins.
announce_timeout: ContextVar[Callable[[float], None]] = ContextVar("announce_timeout", default=lambda _: None)


def unwrap(function: Any) -> Any:
    """Returns the function inside any `functools.partial`s."""
    while hasattr(function, "func"):
        function = function.func
    return function


async def call_user(
    function: Callable[[], Any],
    timeout: float,
    thread: DedicatedThread | None = None,
    on_event_loop: bool = False,
) -> Any:
    """Returns the result of a sync or async function, or raises CallTimeoutError after `timeout` seconds.

    A sync function runs on `thread`, or else on a new thread, unless `on_event_loop` is set.
    """
    inner = unwrap(function)
    name = getattr(inner, "__name__", type(inner).__name__)
    is_sapwoods = (getattr(inner, "__module__", None) or "").startswith("sapwood.")
    if not is_sapwoods:
        announce_timeout.get()(timeout)
    is_async = any(map(inspect.iscoroutinefunction, (function, inner, type(inner).__call__)))
    if not (is_async or on_event_loop):
        started = time.monotonic()
        result = await _call_on_thread(name, function, timeout, thread)
        if not inspect.isawaitable(result):
            return result
        timeout = max(timeout - (time.monotonic() - started), 0.001)
        function = _returning(result)

    async def start() -> Any:
        result = function()
        return await result if inspect.isawaitable(result) else result

    background = current_background()
    if background is None or is_sapwoods:  # Its clients and locks belong to the loop that is running.
        return await _await_here(start(), timeout)
    return await background.user_loop.run(name, start, timeout)


def _returning(value: Any) -> Callable[[], Any]:
    return lambda: value


async def _call_on_thread(
    name: str, function: Callable[[], Any], timeout: float, dedicated: DedicatedThread | None
) -> Any:
    background = current_background()
    leftovers = background.leftovers if background else Leftovers()
    running_on: list[threading.Thread] = []  # It holds the thread for as long as the call runs.

    def call() -> Any:
        thread = threading.current_thread()
        running_on.append(thread)
        try:
            return function()
        except BaseException as error:
            if (ordinary := as_ordinary_error(error)) is error:
                raise
            raise ordinary from None
        finally:
            running_on.clear()
            leftovers.note_children(thread)

    def abandon() -> None:
        for thread in list(running_on):
            leftovers.abandon(name, thread, lambda: bool(running_on))

    try:
        return await _await_here(dedicated.call(call) if dedicated else in_thread(call), timeout)
    except CallTimeoutError:
        abandon()
        raise
    except asyncio.CancelledError:
        # It may still finish, so that an environment can be closed, but it must not outlast the run.
        if background:
            background.at_close.append(abandon)
        raise


async def _await_here(work: Awaitable[Any], timeout: float) -> Any:
    try:
        async with asyncio.timeout(timeout) as deadline:
            return await work
    except TimeoutError:
        if deadline.expired():
            raise CallTimeoutError from None
        raise
    except SystemExit as error:
        raise as_ordinary_error(error) from None
    except asyncio.CancelledError as error:
        task = asyncio.current_task()
        if task is not None and not task.cancelling():  # The function raised it, though nobody cancelled.
            raise as_ordinary_error(error) from None
        raise
