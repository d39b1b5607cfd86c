"""A variable in the environment by which the processes that a run has started can be found later."""

import contextlib
import os
from collections.abc import Iterator

RUN_MARKER = "SAPWOOD_RUN_MARKER"


@contextlib.contextmanager
def unmarked() -> Iterator[None]:
    """Lets a process that is started within the block outlive the run."""
    marker = os.environ.pop(RUN_MARKER, None)
    try:
        yield
    finally:
        if marker is not None:
            os.environ[RUN_MARKER] = marker
