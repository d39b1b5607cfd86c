"""Stops a run for a reason that comes from outside the loop: a signal, or the time limit."""

import contextlib
import os
import signal
import threading
import time
from types import FrameType
from typing import Any, Self

from sapwood.errors import BudgetReached
from sapwood.runs.ledger import Ledger

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_RECORD_SECONDS = 5.0  # Time is charged to the ledger once this much has passed.
_REPEAT_SECONDS = 1.0  # `make` and `timeout` pass one Ctrl-C on twice, within this time.


class Signals:
    """Handles Ctrl-C, SIGTERM and the SIGHUP of a closed terminal while it is entered.

    The first signal makes `check` raise, so that the run stops where a checkpoint can be saved. A later one
    ends the process at once.
    """

    def __init__(self) -> None:
        self._first_signal_time: float | None = None
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # As by nohup.
                    self._previous_handlers[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)

    def _receive(self, number: int, _: FrameType | None) -> None:
        if self._first_signal_time is None:
            self._first_signal_time = time.monotonic()
            with contextlib.suppress(OSError):  # The same Ctrl-C may have ended the reader of a pipe.
                os.write(2, b"\nStopping, and saving a checkpoint. Press Ctrl-C again to quit without one.\n")
        elif number != signal.SIGHUP and time.monotonic() - self._first_signal_time > _REPEAT_SECONDS:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def check(self) -> None:
        """Raises KeyboardInterrupt if a signal has been received."""
        if self._first_signal_time is not None:
            raise KeyboardInterrupt


class Clock:
    """Charges wall time to the ledger, and stops the run early enough to finish within `budget.minutes`."""

    def __init__(self, ledger: Ledger, started: float) -> None:
        self._ledger = ledger
        self._recorded_until = started
        self.seconds_to_finish = 0.0  # The time to keep in reserve, such as for saving and exporting.

    def take_unrecorded(self) -> dict[str, float]:
        """Returns the time since the last call, which the caller must charge to the ledger."""
        now = time.monotonic()
        minutes = (now - self._recorded_until) / 60
        self._recorded_until = now
        return {"minutes": minutes}

    def check(self) -> None:
        """Raises BudgetReached if the time that is left is less than `seconds_to_finish`."""
        if time.monotonic() - self._recorded_until > _RECORD_SECONDS:
            self._ledger.spend("time", self.take_unrecorded())
        unrecorded_seconds = time.monotonic() - self._recorded_until
        if (unrecorded_seconds + self.seconds_to_finish) / 60 > self._ledger.room("minutes"):
            raise BudgetReached(f"budget.minutes = {self._ledger.caps['minutes']:g} is nearly used up")
