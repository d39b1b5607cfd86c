"""A command that starts a cluster of its own keeps it on loopback, and leaves nothing behind."""

import contextlib
import ipaddress
import os
import signal
import time
from pathlib import Path

import psutil
import pytest

from support import runs
from support.launcher import Launcher


@pytest.fixture
def launcher(tmp_path):
    with contextlib.closing(Launcher(tmp_path / "log")) as launcher:
        yield launcher


def wait_for(condition, seconds, explain):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, explain()
        time.sleep(0.05)


def descendants(launcher):
    """Returns the command line of each process below the launcher."""
    found = {}
    for process in psutil.Process(launcher.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found[process] = " ".join(process.cmdline())
    return found


def alive(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def assert_private(processes):
    """Checks that Ray uses only loopback and asks for a token. Returns its temporary home folder."""
    hosts = set()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            for connection in process.net_connections():
                hosts |= {end.ip for end in (connection.laddr, connection.raddr) if end}
    assert hosts and all(ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback for host in hosts)
    [server] = [process for process, line in processes.items() if line.split(" ")[0].endswith("gcs_server")]
    settings = server.environ()
    assert (settings["RAY_AUTH_MODE"], settings["RAY_USAGE_STATS_ENABLED"]) == ("token", "0")
    assert Path(settings["HOME"], "ray_bootstrap_config.yaml").read_text() == "{}"
    return Path(settings["HOME"])


@pytest.mark.timeout(600)
def test_no_signal_leaves_a_process_and_the_next_run_starts(launcher, models, tmp_path):
    recipe, run = runs.write_recipe(tmp_path, models()), tmp_path / "run"
    with (tmp_path / "mine.py").open("a") as rewards:
        rewards.write("import ray  # before Sapwood can set it up\n")

    def has_a_worker():
        return any(line.startswith("ray::Worker") for line in descendants(launcher).values())

    def steps():
        path = run / "metrics.jsonl"
        return path.read_text().count("\n") if path.exists() else 0

    def has_passed_the_checkpoint():
        return steps() > saved

    saved = 0
    for signal_number, ready, status in (
        (signal.SIGTERM, has_a_worker, -signal.SIGTERM),
        (signal.SIGINT, steps, 130),
        (signal.SIGKILL, has_passed_the_checkpoint, -signal.SIGKILL),
    ):
        launcher.start("train", recipe, "steps=100000", "cluster.learners=1")
        wait_for(ready, 180, lambda: launcher.output)
        processes = descendants(launcher)
        folder = assert_private(processes)
        os.kill(launcher.pid, signal_number)
        assert launcher.wait() == status, launcher.output
        wait_for(lambda processes=processes: not alive(processes), 15, lambda: "processes were left")
        assert not folder.exists()
        if signal_number == signal.SIGINT:
            saved = runs.checkpoints(run)[-1]
            assert saved == steps()
    assert f"Resuming at step {saved}" in launcher.output
