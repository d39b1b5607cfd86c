"""Runs an agent that is a function on a thread of its own, and ends what it leaves running."""

import asyncio
import contextlib
import inspect
import subprocess
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any
from unittest import mock

import psutil

from sapwood.utils.leftovers import Interrupted, Leftovers, kill_with_descendants
from sapwood.utils.user_loop import as_ordinary_error

_KILL_SECONDS = 1.0
# Frameworks run tools on threads of their own, but they copy the context to those.
_started_processes: ContextVar[list[psutil.Process] | None] = ContextVar("started_processes", default=None)


@contextlib.contextmanager
def tracking_processes() -> Iterator[None]:
    """Within the block, a process that `subprocess` starts for an episode is recorded as that episode's."""
    start = subprocess.Popen.__init__

    @wraps(start)
    def start_and_record(process: Any, *arguments: Any, **options: Any) -> None:
        start(process, *arguments, **options)
        if (started := _started_processes.get()) is not None:
            with contextlib.suppress(psutil.Error):
                started[:] = [*filter(psutil.Process.is_running, started), psutil.Process(process.pid)]

    with mock.patch.object(subprocess.Popen, "__init__", start_and_record):
        yield


class ThreadedCall(ThreadPoolExecutor):
    """One call of a sync or async function. It is also the executor of that function's event loop.

    Each job gets a daemon thread, because Python would wait at exit for an ordinary executor's stuck one.
    """

    def __init__(self, leftovers: Leftovers) -> None:
        super().__init__()
        self._leftovers = leftovers
        self._jobs: dict[threading.Thread, Future[Any]] = {}  # Those that are running.
        self._processes: list[psutil.Process] = []
        self._task: asyncio.Task[Any] | None = None

    def start(self, function: Callable[[], Any]) -> Future[Any]:
        result: Future[Any] = Future()
        self._on_new_thread(partial(self._run_agent, function, result), result)
        return result

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Future[Any]:
        result: Future[Any] = Future()
        self._on_new_thread(lambda: result.set_result(function(*arguments, **options)), result)
        return result

    def _on_new_thread(self, work: Callable[[], None], result: Future[Any]) -> None:
        def run() -> None:
            _started_processes.set(self._processes)
            with contextlib.suppress(Interrupted):
                try:
                    work()
                except BaseException as error:
                    if not result.done():
                        result.set_exception(as_ordinary_error(error))
                finally:
                    del self._jobs[thread]

        result.set_running_or_notify_cancel()
        thread = threading.Thread(target=run, daemon=True)
        self._jobs[thread] = result
        thread.start()

    def _run_agent(self, function: Callable[[], Any], result: Future[Any]) -> None:
        # The result is given before the event loop is closed, which waits for the tasks that are left on it.
        with contextlib.closing(asyncio.Runner()) as runner:
            try:
                try:
                    value = function()
                    if inspect.isawaitable(value):
                        value = runner.run(self._await(value))
                finally:
                    psutil.wait_procs(self._kill_processes(), timeout=_KILL_SECONDS)
            except BaseException as error:
                result.set_exception(as_ordinary_error(error))
            else:
                result.set_result(value)

    async def _await(self, awaitable: Any) -> Any:
        self._task = asyncio.current_task()
        asyncio.get_running_loop().set_default_executor(self)
        return await awaitable

    def _kill_processes(self) -> list[psutil.Process]:
        # A thread's children also cover those that `subprocess` did not start, as with `os.system`.
        children = [child for thread in list(self._jobs) for child in self._leftovers.note_children(thread)]
        processes = list({*self._processes, *children})
        kill_with_descendants(processes)
        return processes

    def cancel_coroutine(self) -> bool:
        """Returns False if the function is not waiting in an event loop."""
        if self._task is None:
            return False
        with contextlib.suppress(RuntimeError):  # The loop may have closed.
            self._task.get_loop().call_soon_threadsafe(self._task.cancel)
        return True

    def abandon(self, name: str) -> None:
        """Interrupts the jobs that are still running, and kills their processes."""
        unfinished = {thread: result for thread, result in list(self._jobs.items()) if not result.done()}
        if unfinished:
            self._kill_processes()
        for thread, result in unfinished.items():
            self._leftovers.abandon(name, thread, partial(_is_running, result))


def _is_running(result: Future[Any]) -> bool:
    return not result.done()
