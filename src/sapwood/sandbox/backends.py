"""The command line that starts an isolated interpreter, for each back end."""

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
    "OMP_NUM_THREADS": "1",  # a thread for each core would pass the limits on a large machine
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",  # each arena reserves 64 MB of address space
}
_HERE = Path(__file__).parent
_BOOT = (_HERE / "boot.py").read_text()
_PYTHON = str(Path(sys.executable).resolve())
_SYSTEM = "/usr/bin /usr/lib /usr/lib64 /usr/share/zoneinfo /bin /lib /lib64 /etc/ld.so.cache"
_SPARE_UIDS = range(61_184, 65_520)  # given to no account, and still mapped in a rootless container
_MB = 2**20
_START = "/tmp/.start"  # not /tmp itself, which is not empty where Python is installed below it


@cache
def _packages() -> list[str]:
    folders = site.getsitepackages() + [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE)
    return [folder for folder in folders if Path(folder).is_dir()]


@cache
def _readable() -> list[str]:
    """Never a whole prefix, which can be a home folder or a project with its data."""
    prefixes = (Path(sys.base_prefix), Path(_PYTHON).parent.parent)
    libraries = [str(prefix / name) for prefix in prefixes for name in ("lib", sys.platlibdir)]
    paths = dict.fromkeys([*_SYSTEM.split(), *libraries, _PYTHON, *_packages()])
    return [path for path in paths if Path(path).exists()]


def _interpreter(
    config: SandboxConfig, uid: int = 0, processes: int = 0, landlocked: bool = False
) -> list[str]:
    """A `uid` or `processes` of 0 is left as it is."""
    limits = (int(landlocked), uid, config.memory_mb * _MB, config.file_mb * _MB, processes)
    # Unbuffered, so that what was printed before a time-out or a crash is kept.
    return [_PYTHON, "-SBu", "-c", _BOOT, *map(str, limits), *_packages()]


def bubblewrap(config: SandboxConfig) -> list[str]:
    command = [shutil.which("bwrap") or "bwrap", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    command += ["--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts", "--hostname", "sandbox"]
    if os.geteuid() == 0:
        # The process limit counts by user, so each run becomes a user of its own.
        command += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
        interpreter = _interpreter(config, secrets.choice(_SPARE_UIDS), config.processes)
    else:
        command += ["--unshare-user", "--disable-userns"]
        interpreter = _interpreter(config, processes=config.processes + 1)  # bubblewrap's own init counts
    command += ["--dev", "/dev"]
    for folder in ("/tmp", "/dev/shm"):
        command += ["--perms", "1777", "--size", str(config.file_mb * _MB), "--tmpfs", folder]
    command += ["--perms", "1777", "--dir", _START]
    for path in _readable():
        # Left to itself, bubblewrap makes the folders above a mount point private to their owner.
        command += ["--dir", str(Path(path).parent), "--ro-bind", path, path]
    return [*command, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", _START, "--", *interpreter]


def kept(backend: str, config: SandboxConfig, lifeline: int) -> list[str]:
    """For "landlock" and "none", which run under `keeper.py`."""
    interpreter = _interpreter(config, landlocked=backend == "landlock")
    settings = [str(lifeline), backend, tempfile.gettempdir(), str(config.processes)]
    paths = [os.pathsep.join(_readable()), os.pathsep.join(_packages())]
    return [_PYTHON, "-SP", str(_HERE / "keeper.py"), *settings, *paths, *interpreter]
