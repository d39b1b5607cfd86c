"""Calls a user's function with a deadline: in a thread, or on the main thread if it uses signals."""

import _signal
import asyncio
import contextlib
import functools
import inspect
import signal
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from sapwood.errors import BudgetReached
from sapwood.rewards.verdicts import FailedVerdict
from sapwood.utils.background import in_main_thread, in_thread

# Set during a call. It records uses of signals, since the function may swallow any exception.
_signal_uses: ContextVar[list[str] | None] = ContextVar("signal_uses", default=None)


class _Abort(BaseException):
    """Passes through the function's `except Exception`."""


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@functools.cache
def watch_signals() -> None:
    """Outside a reward's thread, the wrapped functions behave as they always did."""

    def watched(real: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(real)
        def call(*arguments: Any) -> Any:
            if (uses := _signal_uses.get()) is not None and not _on_main_thread():
                uses.append(real.__name__)
                raise _Abort
            return real(*arguments)

        return call

    # signal.signal looks this up at each call, so an earlier `from signal import signal` is covered too.
    _signal.signal = watched(_signal.signal)
    signal.alarm = watched(signal.alarm)
    signal.setitimer = watched(signal.setitimer)


@contextlib.contextmanager
def _interrupt_after(seconds: float) -> Iterator[None]:
    """A deadline for the main thread. SIGALRM is left to the function."""
    armed = True

    def interrupt(*_: Any) -> None:
        if armed:
            expired.append(True)
            raise _Abort

    def ring() -> None:
        wait = seconds
        while not done.wait(wait):  # again and again, because a bare `except` swallows one
            signal.pthread_kill(main, signal.SIGUSR2)
            wait = 0.1

    expired: list[bool] = []
    main, done = threading.get_ident(), threading.Event()
    previous = signal.signal(signal.SIGUSR2, interrupt)
    ringer = threading.Thread(target=ring, daemon=True)
    ringer.start()
    try:
        yield
    finally:
        armed = False
        done.set()
        ringer.join()
        signal.signal(signal.SIGUSR2, previous)
    if expired:
        raise _Abort


class Caller:
    def __init__(self, function: Callable[..., Any], timeout: float, concurrency: int) -> None:
        watch_signals()
        self._function, self._timeout, self._concurrency = function, timeout, concurrency
        self._is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self._needs_main_thread = False
        self._slots: dict[asyncio.AbstractEventLoop, asyncio.Semaphore] = {}
        self._late = FailedVerdict(
            None, note=f"no result within {timeout:g} s; the option `timeout` allows more"
        )

    async def __call__(self, arguments: Callable[[], dict[str, Any]]) -> Any:
        """The function's result, or a Failure. Time spent waiting for a turn does not count."""
        loop = asyncio.get_running_loop()
        async with self._slots.setdefault(loop, asyncio.Semaphore(self._concurrency)):
            uses: list[str] = []
            if not self._needs_main_thread:
                result = await self._beside_main_thread(arguments(), uses)
                if not uses:
                    return result
                self._needs_main_thread = True
            return await in_main_thread(lambda: self._in_main_thread(arguments()))

    async def _beside_main_thread(self, arguments: dict[str, Any], uses: list[str]) -> Any:
        token = _signal_uses.set(uses)
        try:
            async with asyncio.timeout(self._timeout):
                call = functools.partial(self._guarded, lambda: self._function(**arguments))
                result = call() if self._is_async else await in_thread(call)
                return await self._awaited(result) if inspect.isawaitable(result) else result
        except TimeoutError:
            return self._late
        finally:
            _signal_uses.reset(token)

    def _in_main_thread(self, arguments: dict[str, Any]) -> Any:
        uses: list[str] = []

        def call() -> Any:
            with _interrupt_after(self._timeout):
                result = self._function(**arguments)
                return asyncio.run(self._awaited(result)) if inspect.isawaitable(result) else result

        if _on_main_thread():
            token = _signal_uses.set(uses)
            try:
                result = self._guarded(call)
            finally:
                _signal_uses.reset(token)
            if not uses:
                return result
        return FailedVerdict(
            None, note="it uses signals (math-verify does), which work only on the main thread"
        )

    def _failure(self, error: BaseException) -> FailedVerdict:
        if isinstance(error, BudgetReached):
            raise error
        return self._late if isinstance(error, _Abort) else FailedVerdict.of(error)

    def _guarded(self, call: Callable[[], Any]) -> Any:
        try:
            return call()
        except (Exception, SystemExit, _Abort) as error:
            return self._failure(error)

    async def _awaited(self, result: Any) -> Any:
        try:
            return await result
        except (Exception, SystemExit, _Abort) as error:
            return self._failure(error)
