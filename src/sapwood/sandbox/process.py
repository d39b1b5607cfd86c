"""One isolated interpreter, and the pipes to it. Every wait has a deadline and every buffer a limit."""

import os
import select
import subprocess
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Self

from sapwood.sandbox import backends
from sapwood.sandbox.config import SandboxConfig

_READY = b"\x06"  # written by boot.py before it is sent any code, so no code can fake or withhold it
_START_SECONDS = 60.0
_END_SECONDS = 10.0
_POLL_SECONDS = 0.05


class SandboxError(RuntimeError):
    """The sandbox itself failed. This says nothing about the code."""


class Process:
    """Use it in a `with` block, on one thread: bubblewrap dies with the thread that started it."""

    def __init__(self, backend: str, config: SandboxConfig, cancelled: threading.Event) -> None:
        self.stdout, self.stderr = bytearray(), bytearray()
        self.stdout_truncated = self.stderr_truncated = False
        self._backend, self._limit, self._cancelled = backend, config.output_bytes, cancelled
        self._unsent = memoryview(b"")
        self._last_input = False
        try:
            self._spawn(config)
        except OSError as error:
            raise SandboxError(f"the {backend} sandbox did not start: {error}") from error
        assert self._child.stdin and self._child.stdout and self._child.stderr
        self._stdin = self._child.stdin
        os.set_blocking(self._stdin.fileno(), False)
        self._open = {self._child.stdout.fileno(): self.stdout, self._child.stderr.fileno(): self.stderr}

    def _spawn(self, config: SandboxConfig) -> None:
        watched, self._lifeline = os.pipe()
        own_namespace = self._backend == "bubblewrap"
        try:
            self._child = subprocess.Popen(
                backends.bubblewrap(config)
                if own_namespace
                else backends.kept(self._backend, config, watched),
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=() if own_namespace else (watched,),
                env=backends.ENVIRONMENT,
                cwd="/",
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
            )
        except BaseException:
            os.close(self._lifeline)
            raise
        finally:
            os.close(watched)

    def start(self, code: str) -> None:
        """Waits until the limits are in force, then hands over the code."""
        self._pump(lambda: bool(self.stdout), time.monotonic() + _START_SECONDS)
        if self.stdout != _READY:
            log = self.stderr.decode(errors="replace").strip()[-2000:] or "no message"
            raise SandboxError(f"the {self._backend} sandbox did not start: {log}")
        self.stdout.clear()
        self.stderr.clear()
        source = code.encode(errors="surrogatepass")
        self.send(len(source).to_bytes(8) + source)

    def send(self, data: bytes) -> None:
        """Queues input, which is written during the next wait."""
        self._unsent = memoryview(bytes(self._unsent) + data)

    def read_line(self, deadline: float) -> bytes | None:
        """None if the process ended, ran out of time, or wrote more than the limit."""
        self._pump(lambda: b"\n" in self.stdout or self.stdout_truncated, deadline)
        line = bytes(self.stdout[: self.stdout.find(b"\n") + 1])
        del self.stdout[: len(line)]
        return line if line and not self.stdout_truncated else None

    def finish(self, deadline: float) -> int | None:
        """Ends the input and waits for the exit status, which is None if time ran out."""
        self._last_input = True
        # Our own child holds both pipes open for as long as the code runs, whatever the code closes.
        self._pump(lambda: False, deadline)
        if self._open:
            self._end()
            return None
        return self._end(kill=False)

    def _pump(self, done: Callable[[], bool], deadline: float, cancellable: bool = True) -> None:
        while self._open and not done() and (left := deadline - time.monotonic()) > 0:
            if cancellable and self._cancelled.is_set():
                raise CancelledError
            poll = select.poll()
            for descriptor in self._open:
                poll.register(descriptor, select.POLLIN)
            if self._unsent:
                poll.register(self._stdin, select.POLLOUT)
            elif self._last_input:
                self._stdin.close()
            for descriptor, _ in poll.poll(1000 * min(left, _POLL_SECONDS)):
                if descriptor in self._open:
                    self._read(descriptor)
                else:
                    self._write(descriptor)

    def _write(self, descriptor: int) -> None:
        try:
            self._unsent = self._unsent[os.write(descriptor, self._unsent) :]
        except BrokenPipeError:
            self._unsent = memoryview(b"")

    def _read(self, descriptor: int) -> None:
        data, buffer = os.read(descriptor, 65536), self._open[descriptor]
        if not data:
            del self._open[descriptor]
        room = self._limit - len(buffer)
        buffer += data[:room]
        if len(data) > room:
            self.stdout_truncated |= buffer is self.stdout
            self.stderr_truncated |= buffer is self.stderr

    def _end(self, kill: bool = True) -> int:
        if kill and self._child.returncode is None:
            if self._backend == "bubblewrap":
                self._child.kill()  # and with it the whole process namespace
            else:
                self._cut_lifeline()
        self._unsent, self._last_input = memoryview(b""), True
        self._pump(lambda: False, time.monotonic() + _END_SECONDS, cancellable=False)
        try:
            code = self._child.wait(_END_SECONDS)
        except subprocess.TimeoutExpired:
            self._child.kill()
            raise SandboxError(f"the {self._backend} sandbox did not end when told to") from None
        return code if code >= 0 else 128 - code

    def _cut_lifeline(self) -> None:
        # Writing works even if a forked copy of this process holds the pipe open as well.
        try:
            os.write(self._lifeline, b"\0")
        except BrokenPipeError:
            return

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._end()
        finally:
            os.close(self._lifeline)
            for pipe in (self._child.stdin, self._child.stdout, self._child.stderr):
                if pipe:
                    pipe.close()
