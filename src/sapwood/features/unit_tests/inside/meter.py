"""Counts the lines that a solution executes: unlike a clock, it reads the same every time."""

from __future__ import annotations

import _thread
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

MOST_LINES = 1_000_000  # the meter then stops, so that it cannot slow a solution into a time-out
FILE = "solution.py"
# Audit events that move work out of the meter's sight, whoever raises them...
_HIDING = ("os.fork", "os.forkpty", "os.posix_spawn", "os.system", "subprocess.Popen")
_THREADS = ("_thread.start_new_thread", "_thread.start_joinable_thread")
# ...and those by which the solution's own code could reach the meter.
_REACHING = ("sys.settrace", "sys.setprofile", "sys._getframe", "sys._current_frames", "object.__getattr__")
_VOIDING = frozenset((*_HIDING, *_THREADS))
_SUSPECT = frozenset((*_REACHING, "gc.get_objects", "gc.get_referrers", "gc.get_referents", "code.__new__"))


def start() -> Callable[[], int | None]:
    """The function returned reads the count, or None once the count cannot be trusted."""
    lines = library_calls = 0
    void = inspecting = False
    library = ("<frozen ", "<sapwood>", os.path.dirname(os.__file__), *filter(None, sys.path))  # noqa: PTH120
    get_trace, set_trace, get_frame = sys.gettrace, sys.settrace, sys._getframe

    def on_line(frame: Any, event: str, _: Any) -> Any:
        nonlocal lines
        if event == "line":
            lines += 1
            if lines >= MOST_LINES:
                set_trace(None)
        return on_line

    def on_call(frame: Any, event: str, _: Any) -> Any:
        nonlocal lines, library_calls, inspecting
        inspecting = True  # reading `f_code` is itself an audit event
        own = not frame.f_code.co_filename.startswith(library)
        inspecting = False
        if own:
            return on_line
        library_calls += 1
        if library_calls >= MOST_LINES:
            lines = MOST_LINES
            set_trace(None)
        return None

    def on_audit(event: str, _: Any) -> None:
        nonlocal void, inspecting
        if event in _VOIDING:
            void = True
        elif event in _SUSPECT and not inspecting:
            inspecting = True
            void |= not get_frame(1).f_code.co_filename.startswith(library)
            inspecting = False

    def read() -> int | None:
        if void or (lines < MOST_LINES and get_trace() is not on_call):
            return None
        return min(lines, MOST_LINES)

    def start_thread(*arguments: Any, original: Any = _thread.start_new_thread) -> Any:
        sys.audit(_THREADS[0])  # Python 3.11 does not
        return original(*arguments)

    vars(_thread).update(start_new_thread=start_thread, start_new=start_thread)
    sys.gettrace = lambda: None  # it would hand over the meter
    set_trace(on_call)
    sys.addaudithook(on_audit)  # cannot be removed
    return read


def new_module(name: str) -> dict[str, Any]:
    module = sys.modules[name] = type(sys)(name)
    return vars(module)


def run_script(code: str, imports: str) -> None:
    """For a stdin/stdout case. The count is the last line of stderr."""
    import atexit

    compiled = compile(code, FILE, "exec")
    names = new_module("__main__")
    exec(imports, names)
    read = start()
    atexit.register(lambda: os.write(2, f"\n{read()}".encode()))
    sys.stdout.reconfigure(write_through=False)  # type: ignore[union-attr]
    exec(compiled, names)
