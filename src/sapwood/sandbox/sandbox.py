"""Chooses a back end, queues jobs, and runs them."""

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

_KILLED = 137
_REMEDIES = {
    "bubblewrap": "install bubblewrap 0.8 or later (`apt install bubblewrap`) and allow user namespaces",
    "landlock": "`pip install sandlock`, on Linux 6.12 or later with Landlock enabled",
}


@dataclass(frozen=True, slots=True)
class Result:
    stdout: str
    stderr: str
    exit_code: int
    timed_out: bool
    truncated: bool  # stdout or stderr was cut at `output_bytes`


class Sandbox:
    """Runs Python code in isolation. The options are those of `SandboxConfig`."""

    def __init__(self, **options: Any) -> None:
        self.config = parse(SandboxConfig, options, "sandbox")
        self.backend = _choose(self.config.backend)
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
        self._pool = ThreadPoolExecutor(self.config.workers or cores, thread_name_prefix="sapwood-sandbox")

    def run(self, code: str, stdin: str = "") -> Result:
        """Blocks until the code has ended. Any number of threads may call it."""
        future, cancelled = self._submit(partial(run_code, code, stdin, self.config.seconds))
        try:
            return future.result()
        finally:
            cancelled.set()  # for Ctrl-C

    async def run_async(self, code: str, stdin: str = "") -> Result:
        """Cancelling it kills the processes."""
        return await self._run_job(partial(run_code, code, stdin, self.config.seconds))

    async def _run_job(self, job: Callable[[Spawn], T]) -> T:
        """For Sapwood's own use: a job holds one place in the queue, however many processes it needs."""
        future, cancelled = self._submit(job)
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            cancelled.set()
            if not future.cancel():
                with contextlib.suppress(Exception):  # so that the processes are gone when we return
                    await asyncio.wrap_future(future)
            raise

    def _submit(self, job: Callable[[Spawn], T]) -> tuple[Future[T], threading.Event]:
        cancelled = threading.Event()
        return self._pool.submit(job, partial(Process, self.backend, self.config, cancelled)), cancelled


def run_code(code: str, stdin: str, seconds: float, spawn: Spawn) -> Result:
    with spawn() as process:
        process.start(code)
        process.send(stdin.encode(errors="replace"))
        status = process.finish(time.monotonic() + seconds)
    return Result(
        stdout=process.stdout.decode(errors="replace"),
        stderr=process.stderr.decode(errors="replace"),
        exit_code=_KILLED if status is None else status,
        timed_out=status is None,
        truncated=process.stdout_truncated or process.stderr_truncated,
    )


@cache
def _probe(backend: str) -> None:
    """Being installed is not enough: containers and some distributions refuse what a back end needs."""
    if sys.platform != "linux":
        raise SandboxError("it needs Linux")
    spawn = partial(Process, backend, SandboxConfig(), threading.Event())
    result = run_code("import struct; print(struct.calcsize('<i'))", "", 60, spawn)
    if result.stdout != "4\n":
        raise SandboxError(f"Python does not work inside it: {result.stderr.strip()}")


def _choose(wanted: str) -> str:
    if wanted == "none":
        return wanted
    problems = []
    for backend in _REMEDIES if wanted == "auto" else [wanted]:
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
