"""Wall time during which at least one of several overlapping jobs was under way."""

import time
from typing import Self


class Stopwatch:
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
