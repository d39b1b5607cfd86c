"""Trains on a Ray cluster of two hosts, kills a node, cuts the link, and resumes. It needs Linux and root.

    python benchmarks/two_nodes.py

The hosts are network namespaces on a bridge of their own, with no route out. Each has its own Ray node, host
name, home and temporary folder. They share only the folder that holds the model and the runs.
"""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

ADDRESSES = ["10.213.0.1", "10.213.0.2"]
HEAD = f"{ADDRESSES[0]}:6379"
TOKEN = secrets.token_hex(32)
TIMEOUT = 60  # cluster.timeout
REWARD = """
import pathlib, time

def letters(completion, prompt):
    while pathlib.Path(__file__).with_name("wait").exists():
        time.sleep(0.1)
    return sum(c.isascii() and c.isalpha() for c in completion) / 6
"""


def ip(*words):
    subprocess.run(["ip", *words], check=True, timeout=30)


def run_node(number):
    """Runs within a host. Naming the address and the TPUs keeps Ray from asking anyone about them."""
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    place = {"gcs_address": HEAD} if number else {"gcs_server_port": 6379}
    parameters = RayParams(
        node_ip_address=ADDRESSES[number],
        num_cpus=1,
        num_gpus=0,
        resources={"TPU": 0},
        object_store_memory=200 << 20,
        include_dashboard=False,
        **place,
    )
    node = Node(parameters, head=not number)
    print("ready", node.node_id, flush=True)
    time.sleep(3600)


class Host:
    def __init__(self, name, number, bridge, stack):
        self.name, self.number, self.bridge = name, number, bridge
        self.private = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="sapwood-host-")))
        (self.private / "home").mkdir()
        # Without this file, Ray would ask three clouds' metadata addresses where it runs.
        (self.private / "home" / "ray_bootstrap_config.yaml").write_text("{}")
        ip("netns", "add", name)
        stack.callback(ip, "netns", "delete", name)
        stack.callback(self.kill)
        self.port = f"port{number}"
        ip("-n", bridge, "link", "add", self.port, "type", "veth", "peer", "eth0", "netns", name)
        ip("-n", bridge, "link", "set", self.port, "master", "bridge0", "up")
        ip("-n", name, "address", "add", f"{ADDRESSES[number]}/24", "dev", "eth0")
        for device in ("lo", "eth0"):
            ip("-n", name, "link", "set", device, "up")

    def start(self, *command, **options):
        setup = f'hostname host{self.number} && mount --bind "$0" /tmp && exec "$@"'
        variables = {"HOME": "/tmp/home", "TMPDIR": "/tmp", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
        variables |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_enable_metrics_collection": "0"}
        variables |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": TOKEN}
        # Otherwise parts of Ray would find their own address by looking for a route to a public one.
        variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        inside = ["ip", "netns", "exec", self.name, "unshare", "--uts", "--mount", "sh", "-c", setup]
        words = map(str, [*inside, self.private, *command])
        return subprocess.Popen(list(words), env=os.environ | variables, text=True, **options)

    def start_node(self):
        self.node = self.start(sys.executable, Path(__file__).absolute(), self.number, stdout=subprocess.PIPE)
        if not self.node.stdout.readline().startswith("ready"):
            sys.exit(f"Ray did not start on host {self.number}.")

    def kill(self):
        """Kills every process in this host's namespace, all of which this script has started."""
        listing = ["ip", "netns", "pids", self.name]
        while pids := subprocess.run(listing, capture_output=True, text=True, timeout=30).stdout.split():
            subprocess.run(["kill", "-KILL", *pids], stderr=subprocess.DEVNULL, timeout=30)
            time.sleep(0.2)

    def set_link(self, state):
        ip("-n", self.bridge, "link", "set", self.port, state)


@contextmanager
def two_hosts():
    with ExitStack() as stack:
        bridge = f"sapwood-{secrets.token_hex(3)}"  # It has a namespace too, so this machine gets no device.
        ip("netns", "add", bridge)
        stack.callback(ip, "netns", "delete", bridge)
        ip("-n", bridge, "link", "add", "bridge0", "up", "type", "bridge")
        yield [Host(f"{bridge}-{number}", number, bridge, stack) for number in range(2)]


def write_inputs(folder):
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from support import runs, tiny

    recipe = runs.write_recipe(folder, tiny.save_model(folder / "model"))
    (folder / "mine.py").write_text(REWARD)
    return recipe


def weights_gap(one, other):
    from safetensors.numpy import load_file

    first, second = (load_file(run / "model" / "model.safetensors") for run in (one, other))
    return max(abs(first[name] - second[name]).max() for name in first)


def metrics(run):
    path = run / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def main(folder):
    recipe = write_inputs(folder)
    with two_hosts() as (first, second):

        def train(name, on_cluster=True):
            cluster = [f"cluster.address={HEAD}", "cluster.learners=2", f"cluster.timeout={TIMEOUT}"]
            words = ["train", recipe, f"out={folder / name}", "steps=6", "checkpoint.every=1"]
            words += cluster if on_cluster else []
            with (folder / "log").open("w") as log:
                return first.start(sys.executable, "-m", "sapwood", *words, stdout=log, stderr=log)

        def finish(name, **options):
            if train(name, **options).wait(600):
                sys.exit((folder / "log").read_text())
            pairs = zip(metrics(folder / name), metrics(folder / "alone"), strict=True)
            norms = max(abs(one["grad_norm"] / other["grad_norm"] - 1) for one, other in pairs)
            weights = weights_gap(folder / name, folder / "alone")
            assert norms < 1e-3 and weights < 1e-3, (norms, weights)
            return f"gradient norms differ from one process's by {norms:.1g}, and weights by {weights:.1g}"

        finish("alone", on_cluster=False)
        first.start_node()
        second.start_node()
        print(f"A learner on each node: {finish('both')}.", flush=True)

        for name, fault in {"killed": second.kill, "cut off": lambda: second.set_link("down")}.items():
            run = train(name)
            while len(metrics(folder / name)) < 2 and run.poll() is None:
                time.sleep(0.01)
            (folder / "wait").touch()  # This keeps the run from ending before the fault.
            fault()
            started = time.monotonic()
            (folder / "wait").unlink()
            status, seconds = run.wait(600), time.monotonic() - started
            log = (folder / "log").read_text()
            message = log[log.rfind("failed: ") :].strip()
            print(
                f"The second node is {name}: status {status} after {seconds:.0f} s.\n  {message}", flush=True
            )
            assert status == 1 and ADDRESSES[1] in message and seconds < TIMEOUT + 5, log
            second.kill()
            second.set_link("up")
            second.start_node()
            print(f"  The same command resumes: {finish(name)}.", flush=True)

        logs = [path for host in (first, second) for path in host.private.rglob("logs/*") if path.is_file()]
        outward = [path.name for path in logs if b"external connectivity" in path.read_bytes()]
        assert logs and not outward, f"Ray looked for a route out: {outward}"


if __name__ == "__main__":
    if sys.argv[1:]:
        run_node(int(sys.argv[1]))
    else:
        shared = Path(tempfile.mkdtemp(prefix="sapwood-shared-", dir="/var/tmp"))  # The hosts hide /tmp.
        try:
            main(shared)
        finally:
            shutil.rmtree(shared)
