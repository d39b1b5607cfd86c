"""Calls a user's reward function under a deadline.

A function normally runs in a worker thread. One that uses signals, as math-verify does for its timeouts,
cannot run there. Its first use of a signal is detected, and it runs on the main thread from then on.
"""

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
from sapwood.utils.background import in_main_thread
from sapwood.utils.user_calls import call_user
from sapwood.utils.user_loop import CallTimeoutError

# During a call, this list records uses of signals. An exception would not do, as the function may catch it.
_signal_uses: ContextVar[list[str] | None] = ContextVar("signal_uses", default=None)

# signal.signal looks up the first of these at each call, so `from signal import signal` is covered too.
_SIGNAL_FUNCTIONS = ((_signal, "signal"), (signal, "alarm"), (signal, "setitimer"))


class _Abort(BaseException):
    """Stops the user's function. It is a BaseException, so that `except Exception` does not catch it."""


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def watch_signals() -> None:
    """Wraps the functions of `signal`, so that a reward that calls one off the main thread is stopped.

    All other callers see no change.
    """

    def watched(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def call(*arguments: Any) -> Any:
            uses = _signal_uses.get()
            if uses is not None and not _on_main_thread():
                uses.append(original.__name__)
                raise _Abort
            return original(*arguments)

        return call

    for module, name in _SIGNAL_FUNCTIONS:
        if not hasattr(getattr(module, name), "__wrapped__"):
            setattr(module, name, watched(getattr(module, name)))


def stop_watching_signals() -> None:
    for module, name in _SIGNAL_FUNCTIONS:
        function = getattr(module, name)
        setattr(module, name, getattr(function, "__wrapped__", function))


@contextlib.contextmanager
def _interrupt_after(seconds: float) -> Iterator[None]:
    """Raises _Abort on the main thread if the block takes too long.

    It uses SIGUSR2, because the user's function may need SIGALRM.
    """
    armed = True
    expired = False
    main_thread = threading.get_ident()
    done = threading.Event()

    def interrupt(*_: Any) -> None:
        nonlocal expired
        if armed:
            expired = True
            raise _Abort

    def send_signals() -> None:
        wait = seconds
        while not done.wait(wait):  # The signal is repeated, because a bare `except` swallows one.
            signal.pthread_kill(main_thread, signal.SIGUSR2)
            wait = 0.1

    previous_handler = signal.signal(signal.SIGUSR2, interrupt)
    timer = threading.Thread(target=send_signals, daemon=True)
    timer.start()
    try:
        yield
    finally:
        armed = False
        done.set()
        timer.join()
        signal.signal(signal.SIGUSR2, previous_handler)
    if expired:
        raise _Abort


class FunctionCaller:
    """Calls one sync or async function, at most `concurrency` times at once, and catches its failures."""

    def __init__(self, function: Callable[..., Any], timeout: float, concurrency: int) -> None:
        watch_signals()
        self._function = function
        self._timeout = timeout
        self._concurrency = concurrency
        self._needs_main_thread = False
        self._slots: dict[asyncio.AbstractEventLoop, asyncio.Semaphore] = {}
        self._timed_out = FailedVerdict(
            None, note=f"no result within {timeout:g} s; the option `timeout` allows more"
        )

    async def __call__(self, make_arguments: Callable[[], dict[str, Any]]) -> Any:
        """Returns the function's result or a FailedVerdict. Waiting for a slot does not count as time.

        `make_arguments` is called anew if the call must be repeated on the main thread, since the first call
        may have changed its arguments.
        """
        loop = asyncio.get_running_loop()
        async with self._slots.setdefault(loop, asyncio.Semaphore(self._concurrency)):
            signal_uses: list[str] = []
            if not self._needs_main_thread:
                result = await self._call_off_main_thread(make_arguments(), signal_uses)
                if not signal_uses:
                    return result
                self._needs_main_thread = True
            return await in_main_thread(lambda: self._call_on_main_thread(make_arguments()))

    async def _call_off_main_thread(self, arguments: dict[str, Any], signal_uses: list[str]) -> Any:
        """Runs the function in a thread, or on the user's event loop if it is async.

        If it tries to use a signal, it is stopped, and `signal_uses` is no longer empty.
        """
        token = _signal_uses.set(signal_uses)
        try:
            return await call_user(functools.partial(self._function, **arguments), self._timeout)
        except CallTimeoutError:
            return self._timed_out
        except Exception as error:
            return self._verdict_for(error)
        finally:
            _signal_uses.reset(token)

    def _call_on_main_thread(self, arguments: dict[str, Any]) -> Any:
        """Runs a function that uses signals, or fails it if the run itself is not on the main thread."""
        signal_uses: list[str] = []

        def call() -> Any:
            with _interrupt_after(self._timeout):
                result = self._function(**arguments)
                return asyncio.run(self._await_catching(result)) if inspect.isawaitable(result) else result

        if _on_main_thread():
            token = _signal_uses.set(signal_uses)
            try:
                result = self._call_catching(call)
            finally:
                _signal_uses.reset(token)
            if not signal_uses:
                return result
        return FailedVerdict(
            None, note="it uses signals (math-verify does), which work only on the main thread"
        )

    def _verdict_for(self, error: BaseException) -> FailedVerdict:
        """Turns an exception into a verdict, except for BudgetReached, which must stop the run."""
        if isinstance(error, BudgetReached):
            raise error
        return self._timed_out if isinstance(error, _Abort) else FailedVerdict.of(error)

    def _call_catching(self, call: Callable[[], Any]) -> Any:
        try:
            return call()
        except (Exception, SystemExit, asyncio.CancelledError, _Abort) as error:
            return self._verdict_for(error)

    async def _await_catching(self, result: Any) -> Any:
        try:
            return await result
        except (Exception, SystemExit, asyncio.CancelledError, _Abort) as error:
            return self._verdict_for(error)
