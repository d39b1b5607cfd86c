"""The Ray actor. It holds a learner, a rollout worker, or both on one device.

Ray runs its calls one at a time, on the main thread. This module does not import torch, so that a node with
the wrong installation can still report its versions and be refused.
"""

import contextlib
import datetime
import os
import pickle
import socket
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
import ray

from sapwood.cluster import consistency
from sapwood.cluster.code import SourceFile, SourceImporter
from sapwood.cluster.connection import COLLECTIVES_ON_LOOPBACK, USER_HOME_VARIABLE, is_loopback

if TYPE_CHECKING:
    from sapwood.cluster.building import PolicyInfo
    from sapwood.cluster.rollout_worker import RolloutWorker
    from sapwood.cluster.worker_config import WorkerConfig
    from sapwood.learner.local import LocalLearner

# Collective calls time out this much later than the launcher does, because its message names the phase.
_COLLECTIVE_EXTRA_SECONDS = 60.0


@dataclass(frozen=True)
class NodeInfo:
    address: str
    memory_bytes: int
    software_versions: dict[str, str]


@dataclass(frozen=True)
class Rendezvous:
    """Where the learners find each other to form a process group: at a file, or else at a host and port."""

    file: str | None = None
    host: str = ""
    port: int = 0


def interface_with(address: str) -> str | None:
    """Returns the name of this node's network interface that has the address."""
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, own in interfaces if any(one.address == address for one in own)), None)


class Worker:
    """`WorkerSetup` calls the methods up to `build`, in the order in which they stand here."""

    learner: "LocalLearner"
    rollout_worker: "RolloutWorker"

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._address = ray.util.get_node_ip_address()
        if is_loopback(self._address):
            os.environ |= COLLECTIVES_ON_LOOPBACK
        elif interface := interface_with(self._address):
            # Otherwise gloo would use the address of the host's name, which is often loopback.
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        # Ray would print every worker's progress bars in the launcher's terminal.
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        self._temp_folder = None
        if USER_HOME_VARIABLE in os.environ:
            # Sapwood started this cluster, with a temporary home folder that is deleted when it ends.
            self._temp_folder = os.environ["HOME"]
            os.environ["HOME"] = os.environ[USER_HOME_VARIABLE]

    def describe_node(self, modules: list[str]) -> NodeInfo:
        return NodeInfo(self._address, psutil.virtual_memory().total, consistency.software_versions(modules))

    def path_exists(self, path: str) -> bool:
        return Path(path).exists()

    def configure(
        self, sources: Mapping[str, SourceFile], working_folder: str, pickled_config: bytes
    ) -> dict[str, str]:
        """Takes the user's code and the `WorkerConfig`. Returns hashes of the models that it will load."""
        with contextlib.suppress(OSError):  # The folder need not exist on this node.
            os.chdir(working_folder)
        importer = SourceImporter(sources)
        sys.meta_path.insert(0, importer)
        self._stack.callback(sys.meta_path.remove, importer)

        from sapwood.rewards.deadline import watch_signals

        watch_signals()  # This must come first, because unpickling the config imports the user's modules.
        self._config: WorkerConfig = pickle.loads(pickled_config)
        if self._config.threads:
            import torch

            torch.set_num_threads(self._config.threads)
        return {} if self._config.uses_server else consistency.model_hashes(self._config.model_names)

    def open_rendezvous(self) -> Rendezvous:
        """Creates the place at which the learners meet. This is called on rank 0 only."""
        if is_loopback(self._address):  # A file is used, since a TCPStore would look its peers up in DNS.
            descriptor, path = tempfile.mkstemp(prefix="sapwood-ranks-", dir=self._temp_folder)
            os.close(descriptor)
            return Rendezvous(file=path)
        # The socket is opened here, because torch would listen on every address of the node.
        family = socket.AF_INET6 if ":" in self._address else socket.AF_INET
        self._listener = socket.create_server((self._address, 0), family=family, backlog=socket.SOMAXCONN)
        return Rendezvous(host=self._address, port=self._listener.getsockname()[1])

    def join_process_group(self, rank: int, world_size: int, rendezvous: Rendezvous) -> None:
        import torch.distributed as dist

        recipe = self._config.recipe
        assert recipe.cluster is not None
        timeout = datetime.timedelta(seconds=recipe.cluster.timeout + _COLLECTIVE_EXTRA_SECONDS)
        store: dist.Store
        if rendezvous.file is not None:
            store = dist.FileStore(rendezvous.file, world_size)
        else:
            is_master = rank == 0
            listen_fd = self._listener.detach() if is_master else None
            store = dist.TCPStore(
                rendezvous.host, rendezvous.port, world_size, is_master, timeout, master_listen_fd=listen_fd
            )
        backend = "nccl" if recipe.device == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
        self._stack.callback(dist.destroy_process_group)

    def build(self, is_learner: bool, is_rollout_worker: bool) -> "PolicyInfo | None":
        from sapwood.cluster.building import build_components

        self._is_colocated = is_learner and is_rollout_worker
        self._weights_version = 0
        components = build_components(self._config, is_learner, is_rollout_worker, self._stack)
        if components.learner is not None:
            self.learner = components.learner
        if components.rollout_worker is not None:
            self.rollout_worker = components.rollout_worker
        return components.policy_info

    def call_learner(self, method: str, pickled_arguments: bytes) -> bytes:
        """Calls a method of this rank's learner, and returns its result, pickled."""
        result = getattr(self.learner, method)(*pickle.loads(pickled_arguments))
        # A colocated sampler frees its weights whenever the learner computes, so they are restored here.
        # After an update that is not needed, because the launcher always calls `load_weights`.
        if self._is_colocated and method in ("logprobs", "teacher_kl", "export"):
            self.load_weights(None, self._weights_version)
        return pickle.dumps(result)

    def publish_shard(self) -> tuple[None, dict[str, Any]]:
        """Returns None, for the launcher to wait on, and this rank's rows of each trainable weight.

        The rows are NumPy arrays, which a sampler can read from Ray's object store without a copy.
        """
        shard = {
            name: self.learner.ranks.part(parameter.detach()).cpu().numpy()
            for name, parameter in self.learner.parameters.items()
        }
        return None, shard

    def load_weights(self, shards: Sequence[ray.ObjectRef] | None, version: int) -> None:
        """Gives the sampler the weights in `shards`, or those of this worker's learner if that is None.

        In the second case all weights are loaded even if none has changed. The sampler freed its copy while
        the learner computed, and gathering it again is a collective call, which every rank must make.
        """
        self._weights_version = version
        weights = self.learner.weights() if shards is None else _concatenate_shards(shards)
        self.rollout_worker.load_weights(weights, version)

    def start_job(self, job_id: int, pickled_job: bytes) -> None:
        self.rollout_worker.start_job(job_id, pickled_job)

    def poll_job(self, job_id: int, pickled_server_replies: bytes) -> bytes:
        return self.rollout_worker.poll_job(job_id, pickled_server_replies)

    def cancel_job(self, job_id: int) -> None:
        self.rollout_worker.cancel_job(job_id)

    def ping(self) -> None:
        """Does nothing. The launcher calls it to find out whether this process is alive."""

    def close(self) -> None:
        self._stack.close()


def _concatenate_shards(references: Sequence[ray.ObjectRef]) -> Mapping[str, Any]:
    """Returns the whole weights by name. Each is put together only when it is looked up, to save memory."""
    import numpy as np
    import torch

    from sapwood.learner.weights import OneByOne

    shards = ray.get(list(references))
    names = list(shards[0]) if shards else []

    def concatenate(name: str) -> torch.Tensor:
        pieces = [shard[name] for shard in shards]
        is_scalar = pieces[0].ndim == 0  # Every rank holds all of a scalar.
        return torch.from_numpy(pieces[0].copy() if is_scalar else np.concatenate(pieces))

    return OneByOne(names, concatenate)
