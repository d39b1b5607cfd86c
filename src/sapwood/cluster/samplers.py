"""Sends new weights to a cluster's samplers, and replaces a dead sampler if the recipe allows it."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ray

from sapwood.cluster.learner import WEIGHT_SYNC_PHASE, ClusterLearner
from sapwood.cluster.worker_group import WorkerDied, WorkerGroup, WorkerHandle
from sapwood.cluster.worker_setup import WorkerSetup
from sapwood.engines.base import Generation, Request, Sampler
from sapwood.errors import RunFailed
from sapwood.protocols import Metrics


class ClusterSamplers:
    """Makes the samplers of all rollout workers look like one sampler to the training loop.

    If there is an inference `server`, it gets the weights instead, and the rollout workers hold no model.
    """

    def __init__(
        self,
        workers: WorkerGroup,
        setup: WorkerSetup,
        learner: ClusterLearner,
        server: Sampler | None,
        max_restarts: int,
        warn: Callable[[str], None],
    ) -> None:
        self._workers, self._setup, self._learner, self._server = workers, setup, learner, server
        self._max_restarts, self._warn = max_restarts, warn
        self.forward_passes = 0  # `ClusterPlayer` adds what the workers report.
        self._restarts = 0
        self._reported_restarts = 0
        # The latest weights are kept only if a replacement may need them.
        self._latest_shards: list[ray.ObjectRef] = []
        self._latest_version = 0

    def submit(self, requests: Sequence[Request], fresh: bool = False) -> list["asyncio.Future[Generation]"]:
        assert self._server is not None, "without a server, each rollout worker asks its own sampler"
        return self._server.submit(requests, fresh)

    def load(self, weights: Mapping[str, Any], version: int) -> Metrics:
        """Brings every sampler to that version of the weights. `weights` is empty if none has changed."""
        metrics: Metrics = {}
        if self._server is not None:
            metrics.update(self._server.load(weights, version) or {})
        with self._workers.replacement_lock:
            if self._server is None:
                self._send_weights(bool(weights), version)
            if self._max_restarts:
                metrics["samplers_replaced"] = self._restarts - self._reported_restarts
                self._reported_restarts = self._restarts
        return metrics

    def replace(self, death: WorkerDied, dead_actor: Any) -> None:
        """Starts a sampler with the latest weights in place of the dead actor, or raises if it may not."""
        worker = death.worker
        with self._workers.replacement_lock:
            if worker.is_learner:
                raise death
            if worker.actor is not dead_actor:  # Another caller has already replaced it.
                return
            if not self._max_restarts:
                raise RunFailed(f"{death}\ncluster.sampler_restarts is 0.")
            if self._restarts == self._max_restarts:
                raise RunFailed(f"{death}\nAll {self._max_restarts} of cluster.sampler_restarts are used up.")
            self._workers.raise_if_failed()
            self._restarts += 1
            self._warn(
                f"{death}\nIt is being replaced ({self._restarts} of cluster.sampler_restarts = "
                f"{self._max_restarts}), and the groups that it had not finished will be played again."
            )
            ray.kill(dead_actor)
            replacement = self._start_replacement(worker)
            # The handle changes only now, so that no job is sent to an actor that is not ready.
            worker.actor, worker.node = replacement.actor, replacement.node

    def close(self) -> None:
        self._latest_shards = []

    def _send_weights(self, have_changed: bool, version: int) -> None:
        rollout_workers = self._workers.rollout_workers
        if rollout_workers[0].is_learner:  # Each takes the weights from the learner in its own process.
            self._workers.call(WEIGHT_SYNC_PHASE, rollout_workers, "load_weights", None, version)
            return

        shards = []
        if have_changed:
            self._latest_shards = []  # They are dropped first, so that the object store never holds both.
            shards = self._learner.publish_shards()
            if self._max_restarts:
                self._latest_shards = shards
        self._latest_version = version

        calls = {worker: worker.actor.load_weights.remote(shards, version) for worker in rollout_workers}
        while calls:
            try:
                self._workers.wait(WEIGHT_SYNC_PHASE, calls)
                return
            except WorkerDied as death:
                self.replace(death, death.worker.actor)
                del calls[death.worker]

    def _start_replacement(self, dead: WorkerHandle) -> WorkerHandle:
        new = WorkerHandle(dead.name, is_learner=False, is_rollout_worker=True, resources=dead.resources)
        self._workers.start_actor(new, instead_of=dead)
        try:
            self._setup.check_software([new])
            self._setup.build([new])
            self._workers.call(
                WEIGHT_SYNC_PHASE, [new], "load_weights", self._latest_shards, self._latest_version
            )
        except WorkerDied as death:
            raise RunFailed(f"the replacement failed too: {death}") from None
        return new
