"""The folder through which weights reach the server. It exists only for the length of one update."""

import contextlib
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from sapwood.errors import RunFailed
from sapwood.protocols import Learner

_PREFIX = ".weights-"  # a folder that holds only hidden names still counts as empty


@contextlib.contextmanager
def exported(learner: Learner, out: Path) -> Iterator[Path]:
    out = out.resolve()
    for left_by_a_killed_run in out.glob(f"{_PREFIX}*"):
        shutil.rmtree(left_by_a_killed_run, ignore_errors=True)
    # A new name each time, so that a network file system cannot serve old contents.
    folder = out / f"{_PREFIX}{uuid.uuid4().hex[:12]}"
    made = [parent for parent in folder.parents if not parent.exists()]
    try:
        folder.mkdir(parents=True)
        learner.export(folder, prove=False)
        if not any(folder.glob("*.safetensors")):  # loading from such a folder would break vLLM
            raise RunFailed(f"the learner wrote no weights to {folder}; do all machines share that folder?")
        for file in folder.glob("*.safetensors"):  # they may be private, and the server another user
            file.chmod(folder.stat().st_mode & 0o666)
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        with contextlib.suppress(OSError):
            for parent in made:
                parent.rmdir()
