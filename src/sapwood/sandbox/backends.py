"""Builds the command line that starts an isolated interpreter, for each back end."""

import os
import secrets
import shutil
import site
import sys
import tempfile
from functools import cache
from pathlib import Path

from sapwood.sandbox.config import SandboxConfig

ENVIRONMENT = {
    "PATH": "/usr/bin:/bin",
    "HOME": "/tmp",
    "LANG": "C.UTF-8",
    "TZ": "UTC",
    "PYTHONHASHSEED": "0",
    "PYTHONUTF8": "1",
    "OMP_NUM_THREADS": "1",  # A thread for each core would exceed the limits on a large machine.
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",  # Each arena reserves 64 MB of address space.
}
_HERE = Path(__file__).parent
_BOOT_SOURCE = (_HERE / "boot.py").read_text()
_PYTHON = str(Path(sys.executable).resolve())
_SYSTEM_PATHS = "/usr/bin /usr/lib /usr/lib64 /usr/share/zoneinfo /bin /lib /lib64 /etc/ld.so.cache"
_SPARE_UIDS = range(61_184, 65_520)  # No account has these, and a rootless container still maps them.
_MB = 2**20
_START_FOLDER = "/tmp/.start"  # /tmp itself would not be empty where Python is installed below it.


@cache
def _package_folders() -> list[str]:
    """Returns the site-packages folders from which sandboxed code may import."""
    folders = list(site.getsitepackages())
    if site.ENABLE_USER_SITE:
        folders.append(site.getusersitepackages())
    return [folder for folder in folders if Path(folder).is_dir()]


@cache
def _readable_paths() -> list[str]:
    """Returns the host paths that sandboxed code may read: system libraries, Python and its packages.

    Python's whole prefix is never among them, because it can be a home folder or a project with its data.
    """
    prefixes = (Path(sys.base_prefix), Path(_PYTHON).parent.parent)
    libraries = [str(prefix / name) for prefix in prefixes for name in ("lib", sys.platlibdir)]
    paths = dict.fromkeys([*_SYSTEM_PATHS.split(), *libraries, _PYTHON, *_package_folders()])
    return [path for path in paths if Path(path).exists()]


def _interpreter_command(
    config: SandboxConfig, uid: int = 0, processes: int = 0, landlocked: bool = False
) -> list[str]:
    """Returns the command that runs `boot.py`. A `uid` of 0 keeps the user, and 0 `processes` is no limit."""
    # The order is that of the parameters of `confine` in boot.py.
    limits = (int(landlocked), uid, config.memory_mb * _MB, config.file_mb * _MB, processes)
    # Output is unbuffered, so that what was printed before a time-out or a crash is kept.
    return [_PYTHON, "-SBu", "-c", _BOOT_SOURCE, *map(str, limits), *_package_folders()]


def bubblewrap(config: SandboxConfig) -> list[str]:
    """Returns the command that starts the interpreter in new namespaces, with read-only host libraries."""
    command = [shutil.which("bwrap") or "bwrap", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    command += ["--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts", "--hostname", "sandbox"]
    if os.geteuid() == 0:
        # The process limit counts by user, so each run becomes a user of its own.
        command += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
        interpreter = _interpreter_command(config, secrets.choice(_SPARE_UIDS), config.processes)
    else:
        command += ["--unshare-user", "--disable-userns"]
        # The extra process is bubblewrap's own init.
        interpreter = _interpreter_command(config, processes=config.processes + 1)
    command += ["--dev", "/dev"]
    for folder in ("/tmp", "/dev/shm"):
        command += ["--perms", "1777", "--size", str(config.file_mb * _MB), "--tmpfs", folder]
    command += ["--perms", "1777", "--dir", _START_FOLDER]
    for path in _readable_paths():
        # Left to itself, bubblewrap makes the folders above a mount point private to their owner.
        command += ["--dir", str(Path(path).parent), "--ro-bind", path, path]
    return [
        *command,
        "--remount-ro",
        "/dev",
        "--remount-ro",
        "/",
        "--chdir",
        _START_FOLDER,
        "--",
        *interpreter,
    ]


def kept(backend: str, config: SandboxConfig, lifeline: int) -> list[str]:
    """Returns the command for the "landlock" and "none" back ends, which run under `keeper.py`.

    `lifeline` is the read end of a pipe. The keeper kills the code when that pipe is written to or closed.
    """
    interpreter = _interpreter_command(config, landlocked=backend == "landlock")
    settings = [str(lifeline), backend, tempfile.gettempdir(), str(config.processes)]
    paths = [os.pathsep.join(_readable_paths()), os.pathsep.join(_package_folders())]
    return [_PYTHON, "-SP", str(_HERE / "keeper.py"), *settings, *paths, *interpreter]
