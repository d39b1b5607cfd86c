"""A variable in the environment by which the processes that a run has started can be found later."""

import contextlib
import os
from collections.abc import Iterator

RUN_MARKER = "SAPWOOD_RUN_MARKER"


@contextlib.contextmanager
def unmarked() -> Iterator[None]:
    """Lets a process that is started within the block outlive the run."""
    marker = os.environ.get(RUN_MARKER)
    if marker:
        os.environ[RUN_MARKER] = ""  # Removing it could fail a thread that is copying the environment.
    try:
        yield
    finally:
        if marker:
            os.environ[RUN_MARKER] = marker
