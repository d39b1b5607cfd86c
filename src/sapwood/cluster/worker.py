"""The Ray actor. It holds a learner, a station that plays episodes, or both on one device.

Ray runs its calls one at a time, on the main thread. Torch is imported only once the worker is accepted.
"""

import contextlib
import datetime
import os
import pickle
import socket
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
import ray

from sapwood.cluster import consistency
from sapwood.cluster.code import SourceImporter, Sources
from sapwood.cluster.connection import COLLECTIVES_ON_LOOPBACK, USER_HOME, is_loopback

if TYPE_CHECKING:
    from sapwood.cluster.rollout_worker import RolloutWorker
    from sapwood.cluster.worker_config import WorkerConfig
    from sapwood.learner.local import LocalLearner

_AFTER_THE_LAUNCHER = 60.0  # seconds; its deadline comes first, since its message names the phase


class Worker:
    learner: "LocalLearner"
    station: "RolloutWorker"

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._address = ray.util.get_node_ip_address()
        if is_loopback(self._address):
            os.environ |= COLLECTIVES_ON_LOOPBACK
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # Ray shows them all in the launcher
        self._scratch = None
        if USER_HOME in os.environ:  # the cluster is Sapwood's own, and its folder goes when it does
            self._scratch, os.environ["HOME"] = os.environ["HOME"], os.environ[USER_HOME]

    def describe(self, modules: list[str]) -> dict[str, Any]:
        node = {"node": self._address, "memory": psutil.virtual_memory().total}
        return {"software": consistency.software(modules), **node}

    def sees(self, path: str) -> bool:
        return Path(path).exists()

    def receive(self, sources: Sources, folder: str, order: bytes, weights: bool) -> dict[str, str]:
        """Gives the hashes of the model's files on this node."""
        with contextlib.suppress(OSError):  # another node need not have it
            os.chdir(folder)
        finder = SourceImporter(sources)
        sys.meta_path.insert(0, finder)
        self._stack.callback(sys.meta_path.remove, finder)

        from sapwood.rewards.calls import watch_signals

        watch_signals()  # before any of the user's modules is imported
        self._order: WorkerConfig = pickle.loads(order)
        if self._order.threads:
            import torch

            torch.set_num_threads(self._order.threads)
        return consistency.model_hashes(self._order.model_names, weights)

    def listen(self) -> str | tuple[str, int]:
        """Where the ranks meet: a file, or a host and port."""
        if is_loopback(self._address):  # torch's store on a socket would ask a name server about its peers
            handle, path = tempfile.mkstemp(prefix="sapwood-ranks-", dir=self._scratch)
            os.close(handle)
            return path
        # Torch itself would listen on every address of the node.
        family = socket.AF_INET6 if ":" in self._address else socket.AF_INET
        self._listener = socket.create_server((self._address, 0), family=family, backlog=socket.SOMAXCONN)
        return self._address, self._listener.getsockname()[1]

    def join(self, rank: int, size: int, place: str | tuple[str, int]) -> None:
        import torch.distributed as dist

        recipe = self._order.recipe
        assert recipe.cluster is not None
        timeout = datetime.timedelta(seconds=recipe.cluster.timeout + _AFTER_THE_LAUNCHER)
        store: dist.Store
        if isinstance(place, str):
            store = dist.FileStore(place, size)
        else:
            listener = None if rank else self._listener.detach()
            store = dist.TCPStore(*place, size, not rank, timeout, master_listen_fd=listener)
        backend = "nccl" if recipe.device == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
        self._stack.callback(dist.destroy_process_group)

    def build(self, learns: bool, plays: bool) -> dict[str, Any] | None:
        from sapwood.cluster.building import build

        self._colocated, self._version = learns and plays, 0
        return build(self, self._order, learns, plays, self._stack)

    def learn(self, method: str, arguments: bytes) -> bytes:
        result = getattr(self.learner, method)(*pickle.loads(arguments))
        if self._colocated and method in ("logprobs", "export"):  # after an update, `load` comes anyway
            self.load(None, self._version)
        return pickle.dumps(result)

    def publish(self) -> tuple[None, dict[str, Any]]:
        """This rank's rows of what trains, as arrays, which samplers read from the object store in place."""
        part = self.learner.ranks.part
        return None, {name: part(p.detach()).cpu().numpy() for name, p in self.learner.parameters.items()}

    def load(self, shards: Sequence[Any] | None, version: int) -> None:
        """Without shards, from the learner beside it.

        That one's sampler gives up its weights while the learner computes, and only all ranks together can
        bring them back. So it is given them even when they have not changed.
        """
        self._version = version
        self.station.load(self.learner.weights() if shards is None else _joined(shards), version)

    def play(self, method: str, *arguments: Any) -> Any:
        return getattr(self.station, method)(*arguments)

    def ping(self) -> None:
        pass

    def close(self) -> None:
        self._stack.close()


def _joined(references: Sequence[Any]) -> Any:
    import numpy as np
    import torch

    from sapwood.learner.weights import OneByOne

    shards = ray.get(list(references))
    names = list(shards[0]) if shards else []

    def whole(name: str) -> torch.Tensor:
        parts = [shard[name] for shard in shards]
        return torch.from_numpy(np.concatenate(parts) if parts[0].ndim else parts[0].copy())

    return OneByOne(names, whole)
