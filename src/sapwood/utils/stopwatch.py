"""Measures the wall time of jobs that may overlap."""

import time
from typing import Self


class Stopwatch:
    """Adds up, in `seconds`, the wall time during which at least one `with stopwatch:` block was open."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._jobs = 0
        self._since = 0.0

    def __enter__(self) -> Self:
        if not self._jobs:
            self._since = time.perf_counter()
        self._jobs += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._jobs -= 1
        if not self._jobs:
            self.seconds += time.perf_counter() - self._since
