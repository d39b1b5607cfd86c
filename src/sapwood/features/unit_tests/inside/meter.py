"""Counts the lines that a solution executes, which measures its work without the noise of a clock."""

from __future__ import annotations

import _thread
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

MAX_LINES = 1_000_000  # The meter then stops, so that it cannot slow a solution into a timeout.
FILE = "solution.py"
# These audit events move work out of the meter's sight, so they void the count whoever raises them.
_PROCESS_EVENTS = ("os.fork", "os.forkpty", "os.posix_spawn", "os.system", "subprocess.Popen")
_THREAD_EVENTS = ("_thread.start_new_thread", "_thread.start_joinable_thread")
# These could be used to reach the meter, so they void the count unless a library raises them.
_INTROSPECTION_EVENTS = (
    "sys.settrace",
    "sys.setprofile",
    "sys._getframe",
    "sys._current_frames",
    "object.__getattr__",
)
_VOIDING = frozenset((*_PROCESS_EVENTS, *_THREAD_EVENTS))
_SUSPECT = frozenset(
    (*_INTROSPECTION_EVENTS, "gc.get_objects", "gc.get_referrers", "gc.get_referents", "code.__new__")
)


def start() -> Callable[[], int | None]:
    """Starts counting. Returns a function that gives the count, or None once that cannot be trusted."""
    lines = library_calls = 0
    tampered = inspecting = False
    standard_library = os.path.dirname(os.__file__)  # noqa: PTH120
    library_paths = ("<frozen ", "<sapwood>", standard_library, *filter(None, sys.path))
    # The solution could replace these in `sys`, so the originals are kept.
    get_trace, set_trace, get_frame = sys.gettrace, sys.settrace, sys._getframe

    def on_line(frame: Any, event: str, _: Any) -> Any:
        nonlocal lines
        if event == "line":
            lines += 1
            if lines >= MAX_LINES:
                set_trace(None)
        return on_line

    def on_call(frame: Any, event: str, _: Any) -> Any:
        nonlocal lines, library_calls, inspecting
        inspecting = True  # Reading `f_code` is itself an audit event.
        is_solution = not frame.f_code.co_filename.startswith(library_paths)
        inspecting = False
        if is_solution:
            return on_line
        library_calls += 1
        if library_calls >= MAX_LINES:
            lines = MAX_LINES
            set_trace(None)
        return None

    def on_audit(event: str, _: Any) -> None:
        nonlocal tampered, inspecting
        if event in _VOIDING:
            tampered = True
        elif event in _SUSPECT and not inspecting:
            inspecting = True
            tampered |= not get_frame(1).f_code.co_filename.startswith(library_paths)
            inspecting = False

    def read() -> int | None:
        if tampered or (lines < MAX_LINES and get_trace() is not on_call):
            return None
        return min(lines, MAX_LINES)

    def start_thread(*arguments: Any, original: Any = _thread.start_new_thread) -> Any:
        sys.audit(_THREAD_EVENTS[0])  # Python 3.11 does not raise this event itself.
        return original(*arguments)

    vars(_thread).update(start_new_thread=start_thread, start_new=start_thread)
    sys.gettrace = lambda: None  # The real one would hand the meter to the solution.
    set_trace(on_call)
    sys.addaudithook(on_audit)  # An audit hook cannot be removed.
    return read


def new_module(name: str) -> dict[str, Any]:
    """Registers an empty module, and returns its namespace."""
    module = sys.modules[name] = type(sys)(name)
    return vars(module)


def run_script(code: str, imports: str) -> None:
    """Runs the solution as `__main__`, for a stdin case. It writes the count as the last line of stderr."""
    import atexit

    compiled = compile(code, FILE, "exec")
    names = new_module("__main__")
    exec(imports, names)
    read = start()
    atexit.register(lambda: os.write(2, f"\n{read()}".encode()))
    sys.stdout.reconfigure(write_through=False)  # type: ignore[union-attr]
    exec(compiled, names)
