"""The public `Sandbox`, which chooses a back end that works here and runs code through a queue of jobs."""

import asyncio
import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeVar

from sapwood.errors import BadInput
from sapwood.sandbox.config import SandboxConfig
from sapwood.sandbox.process import Process, SandboxError
from sapwood.settings import parse

T = TypeVar("T")
Spawn = Callable[[], Process]

_KILLED_EXIT_CODE = 137
_REMEDIES = {
    "bubblewrap": "install bubblewrap 0.8 or later (`apt install bubblewrap`) and allow user namespaces",
    "landlock": "`pip install sandlock`, on Linux 6.12 or later with Landlock enabled",
}


@dataclass(frozen=True, slots=True)
class Result:
    """The output and the exit status of code that ran in the sandbox."""

    stdout: str
    stderr: str
    exit_code: int
    timed_out: bool
    truncated: bool  # This is true if stdout or stderr was cut at `output_bytes`.


class Sandbox:
    """Runs untrusted Python code in a fresh process, with no network, none of your files, and fixed limits.

    The options are the keys of a recipe's `[sandbox]` section: `backend`, `seconds`, `memory_mb`,
    `processes`, `file_mb`, `output_bytes` and `workers`. Raises BadInput if an option is wrong, or if this
    machine has no back end that works.

    Example:
        >>> import sapwood
        >>> sandbox = sapwood.Sandbox(seconds=2)
        >>> result = sandbox.run("print(int(input()) + 1)", stdin="41")
        >>> result.stdout.strip(), result.exit_code, result.timed_out
        ('42', 0, False)
    """

    def __init__(self, **options: Any) -> None:
        self.config = parse(SandboxConfig, options, "sandbox")
        self.backend = _choose_backend(self.config.backend)
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
        self._pool = ThreadPoolExecutor(self.config.workers or cores, thread_name_prefix="sapwood-sandbox")

    def run(self, code: str, stdin: str = "") -> Result:
        """Runs the code and waits for its result. Any number of threads may call this at once."""
        future, cancelled = self._submit(partial(run_code, code, stdin, self.config.seconds))
        try:
            return future.result()
        finally:
            cancelled.set()  # This kills the code if Ctrl-C interrupted the wait.

    async def run_async(self, code: str, stdin: str = "") -> Result:
        """Runs the code without blocking the event loop. Cancelling the call kills the code's processes.

        Example:
            >>> import asyncio, sapwood
            >>> asyncio.run(sapwood.Sandbox().run_async("print(6 * 7, end='')")).stdout
            '42'
        """
        return await self._run_job(partial(run_code, code, stdin, self.config.seconds))

    async def _run_job(self, job: Callable[[Spawn], T]) -> T:
        """Runs a job that may spawn several sandboxed processes, while it holds one place in the queue."""
        future, cancelled = self._submit(job)
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            cancelled.set()
            if not future.cancel():
                # The job has started, so it is awaited to be sure that its processes are gone.
                with contextlib.suppress(Exception):
                    await asyncio.wrap_future(future)
            raise

    def _submit(self, job: Callable[[Spawn], T]) -> tuple[Future[T], threading.Event]:
        """Queues a job. Returns its future, and an event that kills its processes when it is set."""
        cancelled = threading.Event()
        spawn = partial(Process, self.backend, self.config, cancelled)
        return self._pool.submit(job, spawn), cancelled


def run_code(code: str, stdin: str, seconds: float, spawn: Spawn) -> Result:
    """Runs the code in a new process from `spawn`, and kills it after `seconds`."""
    with spawn() as process:
        process.start(code)
        process.send(stdin.encode(errors="replace"))
        status = process.finish(time.monotonic() + seconds)
    return Result(
        stdout=process.stdout.decode(errors="replace"),
        stderr=process.stderr.decode(errors="replace"),
        exit_code=_KILLED_EXIT_CODE if status is None else status,
        timed_out=status is None,
        truncated=process.stdout_truncated or process.stderr_truncated,
    )


@cache
def _probe(backend: str) -> None:
    """Runs a small program with the back end, and raises SandboxError if that fails.

    Being installed is not enough, because containers and some distributions refuse what a back end needs.
    """
    if sys.platform != "linux":
        raise SandboxError("it needs Linux")
    spawn = partial(Process, backend, SandboxConfig(), threading.Event())
    result = run_code("import struct; print(struct.calcsize('<i'))", "", 60, spawn)
    if result.stdout != "4\n":
        raise SandboxError(f"Python does not work inside it: {result.stderr.strip()}")


def _choose_backend(wanted: str) -> str:
    """Returns the wanted back end, or the first that works for "auto". Raises BadInput if none works."""
    if wanted == "none":
        return wanted
    candidates = list(_REMEDIES) if wanted == "auto" else [wanted]
    problems = []
    for backend in candidates:
        try:
            _probe(backend)
        except SandboxError as error:
            problems.append(f"- {backend}: {_REMEDIES[backend]} ({str(error).splitlines()[-1]})")
        else:
            return backend
    raise BadInput(
        "sandbox: no usable isolation for model-written code. To get it:\n"
        + "\n".join(problems)
        + '\nOn a machine that you can afford to lose, `sandbox.backend = "none"` runs it unisolated.'
    )
