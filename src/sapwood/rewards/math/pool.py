"""A pool of subprocesses for work that may hang, since a process can be killed and a thread cannot."""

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
    """Sends requests to at most `size` processes that run `command`, and kills one that passes `timeout`.

    A worker prints a line when it is ready, and then answers each line of JSON with a line of JSON. Workers
    start when they are first needed, and the pool can be used from any event loop.
    """

    def __init__(self, command: Sequence[str], size: int, timeout: float) -> None:
        self._command = command
        self._timeout = timeout
        self._slots = threading.Semaphore(size)
        self._lock = threading.Lock()
        self._idle: list[subprocess.Popen[bytes]] = []
        self.processes: set[subprocess.Popen[bytes]] = set()

    async def ask(self, request: Any) -> Any:
        """Returns a worker's answer, or raises TimeoutError or ChildProcessError.

        Time spent waiting for a worker, or starting one, does not count towards the timeout.
        """
        abandoned = threading.Event()
        try:
            return await in_thread(lambda: self._ask(request, abandoned))
        finally:
            abandoned.set()

    def _ask(self, request: Any, abandoned: threading.Event) -> Any:
        with self._slots:
            if abandoned.is_set():
                return None
            process = self._take_worker()
            try:
                assert process.stdin is not None
                process.stdin.write(json.dumps(request).encode() + b"\n")
                answer = json.loads(self._read_line(process, self._timeout))
            except BaseException:
                self._kill(process)
                raise
            with self._lock:
                self._idle.append(process)
            return answer

    def _take_worker(self) -> "subprocess.Popen[bytes]":
        """Returns an idle worker that is still alive, or else starts one and waits until it is ready."""
        with self._lock:
            while self._idle:
                process = self._idle.pop()
                if process.poll() is None:
                    return process
                self._kill(process)
            # In a new session, the worker does not receive the terminal's Ctrl-C.
            process = subprocess.Popen(
                self._command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                start_new_session=True,
            )
            self.processes.add(process)
        try:
            self._read_line(process, _START_SECONDS)
        except OSError as error:
            self._kill(process)
            raise RunFailed(
                f"the helper process `{' '.join(self._command)}` did not start: {error}"
            ) from None
        return process

    def _read_line(self, process: "subprocess.Popen[bytes]", seconds: float) -> bytes:
        assert process.stdout is not None
        poller = select.poll()
        poller.register(process.stdout, select.POLLIN)
        if not poller.poll(seconds * 1000):
            raise TimeoutError(f"no result within {seconds:g} s")
        line = process.stdout.readline()
        if not line:
            raise ChildProcessError(f"the helper process ended with status {process.wait()}")
        return line

    def _kill(self, process: "subprocess.Popen[bytes]") -> None:
        with process:  # Leaving the block closes the pipes and waits for the exit.
            process.kill()
        self.processes.discard(process)

    def close(self) -> None:
        with self._lock:
            while self._idle:
                self._kill(self._idle.pop())
            for process in list(self.processes):  # The threads that wait on these will clean them up.
                process.kill()
                process.wait()
