"""Starts the watchdog: a small process that does what a run cannot do for itself once it is frozen or dead.

A regular expression or a huge power can hold Python's interpreter lock for ever, and then no thread can act
on a timeout or on Ctrl-C. The watchdog notices that the heartbeat has stopped, and ends the run with the
traceback of the code at fault. After a SIGKILL, it ends the processes that the user's code had started.
"""

import contextlib
import faulthandler
import math
import os
import secrets
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack

import psutil

from sapwood.trainer import watchdog_process
from sapwood.utils.leftovers import kill_with_descendants
from sapwood.utils.run_marker import RUN_MARKER
from sapwood.utils.user_calls import announce_timeout

# A run counts as frozen after this much CPU time without a heartbeat, on top of its longest timeout.
FROZEN_SECONDS = 20.0
_HEARTBEAT_SECONDS = 0.25
_END_SECONDS = 5.0


class _Heartbeat:
    """Tells the watchdog again and again for how many seconds the run may be silent."""

    def __init__(self, pipe: int, budget_minutes: float | None) -> None:
        self._pipe = pipe
        self._budget_seconds = budget_minutes * 60 if budget_minutes else math.inf
        self._longest_timeout = 0.0
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="sapwood-heartbeat", daemon=True)
        self._thread.start()

    def allow(self, timeout: float) -> None:
        if timeout > self._longest_timeout:
            self._longest_timeout = timeout
            self._send()  # At once, because the call that is about to begin may be the one that freezes.

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(_END_SECONDS)

    def _beat(self) -> None:
        while not self._stopped.wait(_HEARTBEAT_SECONDS):
            self._budget_seconds = max(0.0, self._budget_seconds - _HEARTBEAT_SECONDS)
            self._send()

    def _send(self) -> None:
        # Until the user's code has been called, only a library can be busy, and it may take its time.
        if self._longest_timeout and not self._stopped.is_set():
            allowed = min(self._longest_timeout, self._budget_seconds)
            with contextlib.suppress(OSError):
                os.write(self._pipe, f"{allowed} {FROZEN_SECONDS}\n".encode())


@contextlib.contextmanager
def watched(budget_minutes: float | None = None) -> Iterator[None]:
    """Has the watchdog watch this process within the block."""
    marker = secrets.token_hex(16)
    with ExitStack() as stack:
        (beats_out, beats_in), (signals_out, signals_in) = os.pipe(), os.pipe()
        for descriptor in (beats_out, beats_in, signals_out, signals_in):
            stack.callback(os.close, descriptor)
            os.set_blocking(descriptor, False)
        arguments = [os.getpid(), beats_out, signals_out, RUN_MARKER, marker]
        process = subprocess.Popen(
            [sys.executable, "-P", watchdog_process.__file__, *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=(beats_out, signals_out),
            start_new_session=True,  # Ctrl-C is not meant for it.
        )
        stack.callback(process.wait, _END_SECONDS)
        stack.callback(process.kill)

        stack.enter_context(_marking_children(marker))
        with contextlib.suppress(OSError):  # Standard error may be closed.
            only_the_culprit = sys.platform == "linux"  # Elsewhere a signal cannot be aimed at a thread.
            faulthandler.register(
                watchdog_process.END_SIGNAL, 2, all_threads=not only_the_culprit, chain=True
            )
            stack.callback(faulthandler.unregister, watchdog_process.END_SIGNAL)
        if threading.current_thread() is threading.main_thread():
            # Python writes the number of each signal to this pipe, even while it is frozen.
            stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(signals_in, warn_on_full_buffer=False))
        heartbeat = _Heartbeat(beats_in, budget_minutes)
        stack.callback(heartbeat.stop)
        stack.callback(announce_timeout.reset, announce_timeout.set(heartbeat.allow))
        yield


@contextlib.contextmanager
def _marking_children(marker: str) -> Iterator[None]:
    """Marks every process that is started within the block, and then kills those whose parent has gone."""
    os.environ[RUN_MARKER] = marker
    try:
        yield
    finally:
        os.environ.pop(RUN_MARKER, None)
        if marked := watchdog_process.marked_processes(RUN_MARKER, marker):
            # The others belong to a library, such as W&B's service, which may want them again.
            descendants = psutil.Process().children(recursive=True)
            kill_with_descendants(process for process in marked if process not in descendants)
