"""Writes the learner's weights to a temporary folder, from which the inference server loads them."""

import contextlib
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from sapwood.errors import RunFailed
from sapwood.protocols import Learner

_PREFIX = ".weights-"  # A run folder that holds only hidden names still counts as empty.


@contextlib.contextmanager
def exported(learner: Learner, out: Path, adapter: bool = False, bfloat16: bool = False) -> Iterator[Path]:
    """Yields a hidden folder in `out` that holds the learner's weights, and deletes it afterwards."""
    out = out.resolve()
    for left_by_a_killed_run in out.glob(f"{_PREFIX}*"):
        shutil.rmtree(left_by_a_killed_run, ignore_errors=True)
    # The name is new each time, so that a network file system cannot serve old contents.
    folder = out / f"{_PREFIX}{uuid.uuid4().hex[:12]}"
    new_parents = [parent for parent in folder.parents if not parent.exists()]
    try:
        folder.mkdir(parents=True)
        learner.export(folder, adapter, prove=False, bfloat16=bfloat16)
        if not any(folder.glob("*.safetensors")):  # Loading from such a folder would break vLLM.
            raise RunFailed(f"the learner wrote no weights to {folder}; do all machines share that folder?")
        # The files may have been written as private, and the server may run as another user.
        for file in folder.glob("*.safetensors"):
            file.chmod(folder.stat().st_mode & 0o666)
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        with contextlib.suppress(OSError):
            for parent in new_parents:
                parent.rmdir()
