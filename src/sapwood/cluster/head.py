"""The process that hosts a local Ray cluster for as long as the launcher lives. `local_cluster` starts it.

Ray changes the process group and the signal handlers of the process that starts it, and writes to its home
folder. So Ray is started here, and the launcher only connects. If the launcher is killed, this process
outlives it and cleans up.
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
_MAX_TEMP_PATH_LENGTH = 20  # Ray keeps sockets in there, and a socket's path may have only about 100 bytes.
_KILL_SECONDS = 10.0


def _clean_up_and_exit(home: Path) -> None:
    """Kills every descendant of this process, and deletes the cluster's temporary home folder."""
    deadline = time.monotonic() + _KILL_SECONDS
    while (descendants := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(descendants, timeout=0.2)
    shutil.rmtree(home, ignore_errors=True)
    os._exit(0)


def _exit_with_launcher(launcher_pid: int, home: Path) -> None:
    """Ends the cluster when the launcher writes to this process's standard input, closes it, or dies."""
    # The parent's id is watched too, because a fork of a dead launcher may still hold the pipe open.
    while os.getppid() == launcher_pid:
        readable, _, _ = select.select([sys.stdin], [], [], 0.5)
        if readable:
            break
    _clean_up_and_exit(home)


def main(launcher_pid: int, cpus: int) -> None:
    """Starts Ray, and prints one line for the launcher: the cluster's address, or why it did not start."""
    if sys.platform == "linux":
        # This process adopts the orphans of a dead worker, so that it can still find and kill them.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # Only that line may reach the launcher's pipe, so all other output goes to standard error.
    to_launcher = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    temp_folder = tempfile.gettempdir()
    if len(temp_folder) > _MAX_TEMP_PATH_LENGTH:
        temp_folder = "/tmp"
    home = Path(tempfile.mkdtemp(prefix="sap", dir=temp_folder))
    watcher = threading.Thread(target=_exit_with_launcher, args=(launcher_pid, home))
    watcher.start()
    # Without this file, Ray contacts three clouds' metadata addresses, even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ["HOME"] = str(home)
    try:
        import ray

        context = ray.init(
            address="local",
            num_cpus=cpus,
            resources={"TPU": 0},  # Otherwise Ray would ask a metadata address about TPUs.
            include_dashboard=False,
            log_to_driver=False,
            logging_level="error",
            _node_ip_address="127.0.0.1",
            _temp_dir=str(home),
        )
        print(context.address_info["gcs_address"], file=to_launcher, flush=True)
    except Exception as error:
        print(f"{type(error).__name__}: {error}".replace("\n", " "), file=to_launcher, flush=True)
    watcher.join()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
