"""Stops a run when an outside service is down, and tolerates one that only fails now and then."""

import time

from sapwood.errors import RunFailed

FAILURES = 16
SECONDS = 20.0


class Outage:
    """Counts a service's consecutive failures, in order to stop the run if the service stays down.

    Rewards alone would not show an outage, because rollouts that never call the service are still scored.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._failures = 0
        self._since = 0.0

    def worked(self) -> None:
        """Records a successful call, which resets the count."""
        self._failures = 0

    def failed(self, cause: str) -> None:
        """Records a failed call. Raises RunFailed after FAILURES in a row that span at least SECONDS."""
        if not self._failures:
            self._since = time.monotonic()
        self._failures += 1
        seconds = time.monotonic() - self._since
        if self._failures >= FAILURES and seconds >= SECONDS:
            raise RunFailed(
                f"{self._name} has failed {self._failures} times in a row, over {seconds:.0f} s. "
                f"The last time: {cause}"
            )
