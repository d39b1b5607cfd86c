"""Starts a Ray cluster on this machine, or joins one."""

import importlib.util
import ipaddress
import os
import secrets
import select
import signal
import site
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from sapwood.errors import BadInput, RunFailed, missing_extra

_LEAST_CPUS = 3  # so that two learners and a sampler can be tried on any machine
_START_SECONDS = 180.0
_CONNECT_SECONDS = 10.0
_END_SECONDS = 20.0
_LOOPBACK_DEVICE = "lo" if sys.platform == "linux" else "lo0"
COLLECTIVES_ON_LOOPBACK = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), _LOOPBACK_DEVICE)
USER_HOME = "SAPWOOD_USER_HOME"


def need_ray() -> None:
    if importlib.util.find_spec("ray") is None:
        raise missing_extra("[cluster]", "ray")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """A process that is already connected to Ray keeps its connection."""
    need_ray()
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield
        return
    with ExitStack() as stack:
        stack.enter_context(_joined(address or stack.enter_context(local_cluster(max(_LEAST_CPUS, cores())))))
        yield


def _require_token() -> None:
    """Whoever can reach Ray's ports can run code through them, and loopback is open to every user."""
    if "RAY_AUTH_TOKEN" not in os.environ:
        os.environ.setdefault("RAY_AUTH_MODE", "token")
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
        if core := sys.modules.get("ray._raylet"):  # the user's code imported Ray, which read these then
            core.Config.initialize("")
            core.AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def local_cluster(cpus: int) -> Iterator[str]:
    """Its address. It has loopback traffic only, and ends with this process, however that ends."""
    _require_token()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    environment = {
        USER_HOME: str(Path.home()),  # Ray has a home folder of its own
        "HF_HOME": str(cache / "huggingface"),
        "PYTHONUSERBASE": site.getuserbase(),
        **os.environ,
        # Otherwise Ray finds this machine's address by connecting to a public one, and listens on it.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_enable_metrics_collection": "0",
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
    }
    # In its own session, so that Ctrl-C leaves the learners alive to write a checkpoint.
    head = subprocess.Popen(
        [sys.executable, "-P", "-m", "sapwood.cluster.head", str(os.getpid()), str(cpus)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=environment,
        text=True,
        start_new_session=True,
    )
    assert head.stdout is not None
    try:
        if not select.select([head.stdout], [], [], _START_SECONDS)[0]:
            raise RunFailed(f"Ray did not start within {_START_SECONDS:g} s")
        if not (answer := head.stdout.readline().strip()).startswith("127.0.0.1:"):
            raise RunFailed(f"Ray did not start: {answer or 'its process ended'}")
        yield answer
    finally:
        try:
            head.communicate("end", _END_SECONDS)
        except subprocess.TimeoutExpired:
            head.kill()
            head.wait()


@contextmanager
def _joined(address: str) -> Iterator[None]:
    host, _, port = address.rpartition(":")
    if address != "auto":
        try:  # Ray itself would keep trying for minutes
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        except (OSError, OverflowError) as error:
            raise BadInput(f"cluster.address: nothing answers at {address}: {error}") from None
    local = is_loopback(host)
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    handler, hook = signal.getsignal(signal.SIGTERM), sys.excepthook

    import ray

    # Ray reads both from the environment on import, and the user's code may have imported it first.
    # Without the second, a call that came after the shutdown would start a cluster with Ray's defaults.
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = not local
    ray._private.auto_init_hook.enable_auto_connect = False
    try:
        ray.init(address, logging_level="error", **({"_node_ip_address": "127.0.0.1"} if local else {}))
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise BadInput(f"cluster.address: cannot join {address}: {error}") from None
    finally:
        sys.excepthook = hook
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler or signal.SIG_DFL)
    try:
        yield
    finally:
        ray.shutdown()
