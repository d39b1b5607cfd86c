"""Keeps a closed terminal or pipe from costing a run. What can no longer be printed is dropped."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, TextIO


class ForgivingStream:
    """Passes text on to a stream, until writing to that fails. From then on the text goes nowhere."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._try(lambda: self._stream.write(text))
        return len(text)

    def flush(self) -> None:
        self._try(self._stream.flush)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _try(self, action: Callable[[], Any]) -> None:
        try:
            action()
        except OSError:
            # Child processes, and Python's own flush at exit, would fail on the same descriptor.
            with contextlib.suppress(OSError, ValueError), open(os.devnull, "w") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextlib.contextmanager
def forgiving_output(*names: str) -> Iterator[None]:
    """Makes `sys.stdout`, `sys.stderr` or both forgiving within the block, also for the user's `print`."""
    originals = {name: getattr(sys, name) for name in names if getattr(sys, name) is not None}
    for name, stream in originals.items():
        setattr(sys, name, ForgivingStream(stream))
    try:
        yield
    finally:
        for name, stream in originals.items():
            with contextlib.suppress(ValueError):  # The user's code may have closed it.
                getattr(sys, name).flush()
            setattr(sys, name, stream)
