"""Tells a service that is down from one that fails now and then."""

import time

from sapwood.errors import RunFailed

FAILURES = 16
SECONDS = 20.0


class Outage:
    """Episodes that never call the service are still scored, so their rewards alone would not show it."""

    def __init__(self, name: str) -> None:
        self._name, self._failures, self._since = name, 0, 0.0

    def worked(self) -> None:
        self._failures = 0

    def failed(self, cause: str) -> None:
        if not self._failures:
            self._since = time.monotonic()
        self._failures += 1
        if self._failures >= FAILURES and (seconds := time.monotonic() - self._since) >= SECONDS:
            raise RunFailed(
                f"{self._name} has failed {self._failures} times in a row, over {seconds:.0f} s. "
                f"The last time: {cause}"
            )
