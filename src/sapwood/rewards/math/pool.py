"""Helper processes for work that may never return. Each answers a line of JSON with a line of JSON."""

import json
import select
import subprocess
import threading
from collections.abc import Sequence
from typing import Any

from sapwood.errors import RunFailed
from sapwood.utils.background import in_thread

_START_SECONDS = 120.0


class WorkerPool:
    """They start when first needed, and belong to no event loop. A worker prints a line once it is ready."""

    def __init__(self, command: Sequence[str], size: int, timeout: float) -> None:
        self._command, self._timeout = command, timeout
        self._slots = threading.Semaphore(size)
        self._lock = threading.Lock()
        self._idle: list[subprocess.Popen[bytes]] = []
        self.processes: set[subprocess.Popen[bytes]] = set()

    async def ask(self, request: Any) -> Any:
        """Raises TimeoutError or ChildProcessError. Time spent queueing or starting does not count."""
        given_up = threading.Event()
        try:
            return await in_thread(lambda: self._ask(request, given_up))
        finally:
            given_up.set()

    def _ask(self, request: Any, given_up: threading.Event) -> Any:
        with self._slots:
            if given_up.is_set():
                return None
            process = self._take()
            try:
                assert process.stdin is not None
                process.stdin.write(json.dumps(request).encode() + b"\n")
                answer = json.loads(self._read(process, self._timeout))
            except BaseException:
                self._end(process)
                raise
            with self._lock:
                self._idle.append(process)
            return answer

    def _take(self) -> "subprocess.Popen[bytes]":
        with self._lock:
            while self._idle:
                if (process := self._idle.pop()).poll() is None:
                    return process
                self._end(process)
            # A session of its own keeps the terminal's Ctrl-C from it.
            process = subprocess.Popen(
                self._command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                start_new_session=True,
            )
            self.processes.add(process)
        try:
            self._read(process, _START_SECONDS)
        except OSError as error:
            self._end(process)
            raise RunFailed(
                f"the helper process `{' '.join(self._command)}` did not start: {error}"
            ) from None
        return process

    def _read(self, process: "subprocess.Popen[bytes]", seconds: float) -> bytes:
        assert process.stdout is not None
        poller = select.poll()
        poller.register(process.stdout, select.POLLIN)
        if not poller.poll(seconds * 1000):
            raise TimeoutError(f"no result within {seconds:g} s")
        if not (line := process.stdout.readline()):
            raise ChildProcessError(f"the helper process ended with status {process.wait()}")
        return line

    def _end(self, process: "subprocess.Popen[bytes]") -> None:
        with process:  # closes its pipes, and waits
            process.kill()
        self.processes.discard(process)

    def close(self) -> None:
        with self._lock:
            while self._idle:
                self._end(self._idle.pop())
            for process in list(self.processes):  # the threads that wait on these clear them away
                process.kill()
                process.wait()
