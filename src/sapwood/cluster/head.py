"""Keeps a Ray cluster on loopback for as long as the process that started this one lives.

Ray changes the process group, the signal handlers and the home folder's files of whoever starts it, so
it is started here and the launcher only joins. This also outlives a killed launcher, to clear up.
"""

import contextlib
import ctypes
import os
import select
import shutil
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_LONGEST_FOLDER = 20  # Ray keeps sockets under it, and their paths may have only about 100 bytes
_KILL_SECONDS = 10.0


def _end(home: Path) -> None:
    deadline = time.monotonic() + _KILL_SECONDS
    while (left := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        for process in left:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(left, timeout=0.2)
    shutil.rmtree(home, ignore_errors=True)
    os._exit(0)


def _end_with_launcher(launcher: int, home: Path) -> None:
    # A fork of the launcher may hold the pipe open after its death.
    while os.getppid() == launcher and not select.select([sys.stdin], [], [], 0.5)[0]:
        pass
    _end(home)


def main(launcher: int, cpus: int) -> None:
    if sys.platform == "linux":  # what a dead worker leaves behind then stays among our descendants
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    base = tempfile.gettempdir()
    home = Path(tempfile.mkdtemp(prefix="sap", dir=base if len(base) <= _LONGEST_FOLDER else "/tmp"))
    watcher = threading.Thread(target=_end_with_launcher, args=(launcher, home))
    watcher.start()
    # Without this file Ray asks the metadata addresses of three clouds where it runs, statistics or not.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ["HOME"] = str(home)
    try:
        import ray

        context = ray.init(
            address="local",
            num_cpus=cpus,
            resources={"TPU": 0},  # Ray would look a TPU up at a metadata address
            include_dashboard=False,
            log_to_driver=False,
            logging_level="error",
            _node_ip_address="127.0.0.1",
            _temp_dir=str(home),
        )
        print(context.address_info["gcs_address"], file=answers, flush=True)
    except Exception as error:
        print(f"{type(error).__name__}: {error}".replace("\n", " "), file=answers, flush=True)
    watcher.join()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
