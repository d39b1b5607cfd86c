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
from sapwood.utils.run_marker import RUN_MARKER

_MIN_CPUS = 3  # Ray is told of at least this many, so that any machine can try two learners and a sampler.
_START_SECONDS = 180.0
_CONNECT_SECONDS = 10.0
_SHUTDOWN_SECONDS = 20.0
_LOOPBACK_DEVICE = "lo" if sys.platform == "linux" else "lo0"
COLLECTIVES_ON_LOOPBACK = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), _LOOPBACK_DEVICE)
# A local cluster runs with a temporary HOME. This variable tells its workers the real one.
USER_HOME_VARIABLE = "SAPWOOD_USER_HOME"


def _require_ray() -> None:
    if importlib.util.find_spec("ray") is None:
        raise missing_extra("[cluster]", "ray")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """Connects to the Ray cluster at `address`, or to a new one on this machine if that is None.

    A process that is already connected to Ray keeps its connection, also after the block.
    """
    _require_ray()
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield
        return
    with ExitStack() as stack:
        if not address:
            address = stack.enter_context(local_cluster(max(_MIN_CPUS, _usable_cores())))
        stack.enter_context(_joined(address))
        yield


def _enable_token_auth() -> None:
    """Makes Ray ask for a secret token.

    Whoever can reach Ray's ports can run code through them, and every user of a machine can reach loopback.
    """
    if "RAY_AUTH_TOKEN" not in os.environ:
        os.environ.setdefault("RAY_AUTH_MODE", "token")
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
        # Ray reads these variables on import. If the user's code has imported it, it must read them again.
        if raylet := sys.modules.get("ray._raylet"):
            raylet.Config.initialize("")
            raylet.AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def local_cluster(cpus: int) -> Iterator[str]:
    """Starts a Ray cluster on this machine, and yields its address.

    The cluster uses only the loopback interface. It ends with the block, or when this process is killed.
    """
    _enable_token_auth()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    environment = {
        # The cluster has a temporary HOME, so what is usually found under the real one is named here.
        USER_HOME_VARIABLE: str(Path.home()),
        "HF_HOME": str(cache / "huggingface"),
        "PYTHONUSERBASE": site.getuserbase(),
        # The head ends the cluster itself when this process dies, so the watchdog must leave it alone.
        **{name: value for name, value in os.environ.items() if name != RUN_MARKER},
        # Otherwise Ray finds this machine's address by connecting to a public one, and listens on it.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_enable_metrics_collection": "0",
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
    }
    # The cluster gets a session of its own, so that Ctrl-C leaves the learners alive to write a checkpoint.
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
        readable, _, _ = select.select([head.stdout], [], [], _START_SECONDS)
        if not readable:
            raise RunFailed(f"Ray did not start within {_START_SECONDS:g} s")
        answer = head.stdout.readline().strip()  # This is the cluster's address, or an error message.
        if not answer.startswith("127.0.0.1:"):
            raise RunFailed(f"Ray did not start: {answer or 'its process ended'}")
        yield answer
    finally:
        try:
            head.communicate("end", _SHUTDOWN_SECONDS)
        except subprocess.TimeoutExpired:
            head.kill()
            head.wait()


@contextmanager
def _joined(address: str) -> Iterator[None]:
    """Connects this process to a running cluster for the length of the block."""
    host, _, port = address.rpartition(":")
    node_options = {}
    if address != "auto":
        try:  # The address is tried first, because Ray would keep trying a wrong one for minutes.
            with socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS) as connection:
                # Otherwise Ray would find this node's address by the route to a public one.
                node_options = {"_node_ip_address": connection.getsockname()[0]}
        except (OSError, OverflowError) as error:
            raise BadInput(f"cluster.address: nothing answers at {address}: {error}") from None
    is_local = is_loopback(host)
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Ray replaces both of these, so they are put back once it has connected.
    sigterm_handler, excepthook = signal.getsignal(signal.SIGTERM), sys.excepthook

    import ray

    # These two are set directly, because Ray reads their environment variables only on import, and the
    # user's code may have imported it first. With auto-connect, a call to Ray after the shutdown would start
    # a new cluster with Ray's defaults.
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = not is_local
    ray._private.auto_init_hook.enable_auto_connect = False
    if is_local:
        node_options = {"_node_ip_address": "127.0.0.1"}
    try:
        ray.init(address, logging_level="error", **node_options)
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise BadInput(f"cluster.address: cannot join {address}: {error}") from None
    finally:
        sys.excepthook = excepthook
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, sigterm_handler or signal.SIG_DFL)
    try:
        yield
    finally:
        ray.shutdown()
