"""Starts one isolated interpreter and talks to it. Every wait has a deadline and every buffer a limit."""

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

_READY = b"\x06"  # boot.py writes this before it is sent any code, so no code can fake or withhold it.
_START_SECONDS = 60.0
_END_SECONDS = 10.0
_POLL_SECONDS = 0.05


class SandboxError(RuntimeError):
    """Raised when the sandbox itself fails. Code that fails inside it gives an exit code instead.

    Example:
        >>> from sapwood.sandbox import Sandbox, SandboxError
        >>> try:
        ...     print(Sandbox().run("1 / 0").exit_code)
        ... except SandboxError as error:
        ...     print(f"The code could not be run: {error}")
        1
    """


class Process:
    """A running sandboxed interpreter, with the output that it has written so far.

    Use it in a `with` block, on one thread, because bubblewrap dies with the thread that started it. Once
    `cancelled` is set, its waits raise CancelledError.
    """

    def __init__(self, backend: str, config: SandboxConfig, cancelled: threading.Event) -> None:
        self.stdout, self.stderr = bytearray(), bytearray()
        self.stdout_truncated = self.stderr_truncated = False
        self._backend = backend
        self._output_limit = config.output_bytes
        self._cancelled = cancelled
        self._unsent = memoryview(b"")
        self._input_is_complete = False
        try:
            self._spawn(config)
        except OSError as error:
            raise SandboxError(f"the {backend} sandbox did not start: {error}") from error
        assert self._child.stdin and self._child.stdout and self._child.stderr
        self._stdin = self._child.stdin
        os.set_blocking(self._stdin.fileno(), False)
        self._open_pipes = {
            self._child.stdout.fileno(): self.stdout,
            self._child.stderr.fileno(): self.stderr,
        }

    def _spawn(self, config: SandboxConfig) -> None:
        # The back ends without a process namespace run under keeper.py, which watches this pipe.
        keeper_end, self._lifeline = os.pipe()
        has_keeper = self._backend != "bubblewrap"
        try:
            if has_keeper:
                command = backends.kept(self._backend, config, keeper_end)
            else:
                command = backends.bubblewrap(config)
            self._child = subprocess.Popen(
                command,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=(keeper_end,) if has_keeper else (),
                env=backends.ENVIRONMENT,
                cwd="/",
                start_new_session=True,  # This keeps the terminal's Ctrl-C from reaching it.
            )
        except BaseException:
            os.close(self._lifeline)
            raise
        finally:
            os.close(keeper_end)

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
        """Returns the next line of stdout, or None if the process ended, timed out or wrote too much."""
        self._pump(lambda: b"\n" in self.stdout or self.stdout_truncated, deadline)
        line = bytes(self.stdout[: self.stdout.find(b"\n") + 1])
        del self.stdout[: len(line)]
        return line if line and not self.stdout_truncated else None

    def finish(self, deadline: float) -> int | None:
        """Ends the input and waits for the exit status, which is None if time ran out."""
        self._input_is_complete = True
        # Our own child holds both pipes open for as long as the code runs, whatever the code closes.
        self._pump(lambda: False, deadline)
        if self._open_pipes:
            self._end()
            return None
        return self._end(kill=False)

    def _pump(self, done: Callable[[], bool], deadline: float, cancellable: bool = True) -> None:
        """Writes input and reads output until `done()` is true, the pipes close or the deadline passes."""
        while self._open_pipes and not done() and (seconds_left := deadline - time.monotonic()) > 0:
            if cancellable and self._cancelled.is_set():
                raise CancelledError
            poll = select.poll()
            for descriptor in self._open_pipes:
                poll.register(descriptor, select.POLLIN)
            if self._unsent:
                poll.register(self._stdin, select.POLLOUT)
            elif self._input_is_complete:
                self._stdin.close()
            for descriptor, _ in poll.poll(1000 * min(seconds_left, _POLL_SECONDS)):
                if descriptor in self._open_pipes:
                    self._read(descriptor)
                else:
                    self._write(descriptor)

    def _write(self, descriptor: int) -> None:
        try:
            self._unsent = self._unsent[os.write(descriptor, self._unsent) :]
        except BrokenPipeError:
            self._unsent = memoryview(b"")

    def _read(self, descriptor: int) -> None:
        data = os.read(descriptor, 65536)
        buffer = self._open_pipes[descriptor]
        if not data:
            del self._open_pipes[descriptor]
        room = self._output_limit - len(buffer)
        buffer += data[:room]
        if len(data) > room:
            if buffer is self.stdout:
                self.stdout_truncated = True
            else:
                self.stderr_truncated = True

    def _end(self, kill: bool = True) -> int:
        """Reads the remaining output and returns the exit status, which is 128 + N after signal N."""
        if kill and self._child.returncode is None:
            if self._backend == "bubblewrap":
                self._child.kill()  # The whole process namespace dies with it.
            else:
                self._cut_lifeline()
        self._unsent = memoryview(b"")
        self._input_is_complete = True
        self._pump(lambda: False, time.monotonic() + _END_SECONDS, cancellable=False)
        try:
            code = self._child.wait(_END_SECONDS)
        except subprocess.TimeoutExpired:
            self._child.kill()
            raise SandboxError(f"the {self._backend} sandbox did not end when told to") from None
        return code if code >= 0 else 128 - code

    def _cut_lifeline(self) -> None:
        """Makes keeper.py kill the code."""
        # Unlike closing, writing works even if a forked copy of this process holds the pipe open as well.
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
