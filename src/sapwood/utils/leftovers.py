"""Ends the threads and the processes that the user's rewards, tools and environments leave running."""

import contextlib
import ctypes
import multiprocessing
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import psutil

_INTERRUPT_SECONDS = 0.05
_INTERRUPTS = 40  # An interrupt is repeated, because a bare `except` swallows one.


class Interrupted(BaseException):
    """Raised inside a call that has run out of time. `except Exception` does not catch it."""


def interrupt(thread: threading.Thread, is_stuck: Callable[[], bool]) -> bool:
    """Raises `Interrupted` in the thread, at its next line of Python. Returns False if that is not needed."""
    if thread.ident is None or not thread.is_alive() or not is_stuck():
        return False
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(Interrupted))
    return True


def children_of(thread: threading.Thread) -> set[int]:
    """Returns the ids of the processes that the thread has started. Only Linux can tell."""
    try:
        return set(map(int, Path(f"/proc/self/task/{thread.native_id}/children").read_text().split()))
    except OSError:
        return set()


def kill_with_descendants(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            for member in [process, *process.children(recursive=True)]:
                with contextlib.suppress(psutil.Error):
                    member.kill()


@dataclass(frozen=True)
class _AbandonedCall:
    name: str
    is_running: Callable[[], bool]
    since: float


class Leftovers:
    """The calls of one run that were abandoned, and the processes that its user code has started."""

    def __init__(self) -> None:
        self._abandoned: list[_AbandonedCall] = []
        self._children: dict[int, psutil.Process] = {}
        self._lock = threading.Lock()

    def note_children(self, thread: threading.Thread) -> list[psutil.Process]:
        """Remembers the processes that a thread of user code has started, and returns the new ones."""
        pids = children_of(thread)
        if not pids:
            return []
        # A pool's workers serve later calls too, and multiprocessing ends them when the process exits.
        pids -= {child.pid for child in multiprocessing.active_children()}
        new = []
        with self._lock:
            self._children = {pid: child for pid, child in self._children.items() if child.is_running()}
            for pid in pids - self._children.keys():
                with contextlib.suppress(psutil.Error):
                    child = psutil.Process(pid)
                    if "multiprocessing" not in " ".join(child.cmdline()):  # Those are a pool's helpers.
                        self._children[pid] = child
                        new.append(child)
        return new

    def abandon(self, name: str, thread: threading.Thread, is_running: Callable[[], bool]) -> None:
        """Stops a call that has run out of time, as far as that is possible, and kills its processes.

        A busy loop that was left alone would compete with training for Python's interpreter lock.
        """

        def keep_interrupting() -> None:
            for _ in range(_INTERRUPTS):
                time.sleep(_INTERRUPT_SECONDS)
                if not interrupt(thread, is_running):
                    return

        children = self.note_children(thread)
        interrupt(thread, is_running)
        kill_with_descendants(children)
        threading.Thread(target=keep_interrupting, daemon=True).start()
        with self._lock:
            self._abandoned = [call for call in self._abandoned if call.is_running()]
            self._abandoned.append(_AbandonedCall(name, is_running, time.monotonic()))

    def unstoppable(self) -> list[str]:
        """Returns the name of each abandoned call that has outlasted all its interrupts."""
        long_ago = time.monotonic() - _INTERRUPTS * _INTERRUPT_SECONDS
        return [call.name for call in self._abandoned if call.since < long_ago and call.is_running()]

    def kill_children(self) -> None:
        with self._lock:
            kill_with_descendants(self._children.values())
            self._children = {}
