"""Stops a run for a reason that comes from outside the loop: a signal, or the time limit."""

import os
import signal
import threading
import time
from types import FrameType
from typing import Any, Self

from sapwood.errors import BudgetReached
from sapwood.runs.ledger import Ledger

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_RECORD_SECONDS = 5.0
_REPEAT_SECONDS = 1.0  # `make` and `timeout` pass one Ctrl-C on twice, within this time.


class Signals:
    """The first signal asks the run to stop where it can be saved. A later one ends the process at once."""

    def __init__(self) -> None:
        self._first: float | None = None
        self._before: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._before = {number: signal.signal(number, self._receive) for number in _SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _receive(self, number: int, _: FrameType | None) -> None:
        if self._first is None:
            self._first = time.monotonic()
            os.write(2, b"\nStopping, and saving a checkpoint. Press Ctrl-C again to quit without one.\n")
        elif time.monotonic() - self._first > _REPEAT_SECONDS:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def check(self) -> None:
        if self._first is not None:
            raise KeyboardInterrupt


class Clock:
    """Charges wall time to the ledger, and stops the run while there is still time to end it well."""

    def __init__(self, ledger: Ledger, started: float) -> None:
        self._ledger, self._recorded = ledger, started
        self.seconds_to_finish = 0.0

    def take_unrecorded(self) -> dict[str, float]:
        """Returns the time since the last call, which the caller must charge to the ledger."""
        now = time.monotonic()
        minutes, self._recorded = (now - self._recorded) / 60, now
        return {"minutes": minutes}

    def check(self) -> None:
        if time.monotonic() - self._recorded > _RECORD_SECONDS:
            self._ledger.spend("time", self.take_unrecorded())
        if (time.monotonic() - self._recorded + self.seconds_to_finish) / 60 > self._ledger.room("minutes"):
            raise BudgetReached(f"budget.minutes = {self._ledger.caps['minutes']:g} is nearly used up")
