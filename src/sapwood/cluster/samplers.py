"""Keeps a cluster's samplers at one version of the weights, and replaces a dead one if the recipe allows."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ray

from sapwood.cluster.learner import WEIGHTS_PHASE, ClusterLearner
from sapwood.cluster.worker_group import WorkerDied, WorkerGroup, WorkerHandle
from sapwood.cluster.worker_setup import WorkerSetup
from sapwood.engines.base import Generation, Request, Sampler
from sapwood.errors import RunFailed
from sapwood.protocols import Metrics


class ClusterSamplers:
    """With a `server`, that holds the weights, and the workers only play."""

    def __init__(
        self,
        crew: WorkerGroup,
        briefing: WorkerSetup,
        learner: ClusterLearner,
        server: Sampler | None,
        restarts: int,
        notify: Callable[[str], None],
    ) -> None:
        self._crew, self._briefing, self._learner, self._server = crew, briefing, learner, server
        self._restarts, self._notify = restarts, notify
        self.forward_passes = 0
        self._replaced = self._reported = 0
        self._shards: list[Any] = []  # of the latest weights, kept for a replacement
        self._version = 0
        self._lock = crew.changing  # a replacement must not miss an update

    def submit(self, requests: Sequence[Request], fresh: bool = False) -> list["asyncio.Future[Generation]"]:
        assert self._server is not None, "a built-in sampler is asked by the worker that it is in"
        return self._server.submit(requests, fresh)

    def load(self, weights: Mapping[str, Any], version: int) -> Metrics:
        metrics = dict(self._server.load(weights, version) or {}) if self._server else {}
        with self._lock:
            if self._server is None:
                self._send(bool(weights), version)
            if self._restarts:
                metrics["samplers_replaced"], self._reported = self._replaced - self._reported, self._replaced
        return metrics

    def _send(self, changed: bool, version: int) -> None:
        crew = self._crew
        if crew.players[0].learns:
            crew.call(WEIGHTS_PHASE, crew.players, "load", None, version)
            return
        if changed:
            self._shards = []  # or the object store would have to hold two versions
        shards = self._learner.publish() if changed else []
        self._shards, self._version = (self._shards or shards) if self._restarts else [], version
        calls = {member: member.actor.load.remote(shards, version) for member in crew.players}
        while calls:
            try:
                crew.wait(WEIGHTS_PHASE, calls)
                return
            except WorkerDied as death:
                self.replace(death, death.member.actor)
                del calls[death.member]

    def replace(self, death: WorkerDied, actor: Any) -> None:
        """Raises the death, unless the recipe allows another sampler to take the place of that actor."""
        member: WorkerHandle = death.member
        with self._lock:
            if member.learns:
                raise death
            if member.actor is not actor:  # other work noticed first
                return
            if self._replaced == self._restarts:
                used = f"All {self._restarts} of cluster.sampler_restarts are used up"
                raise RunFailed(f"{death}\n{used if self._restarts else 'cluster.sampler_restarts is 0'}.")
            self._crew.require_whole()
            self._replaced += 1
            self._notify(
                f"{death}\nIt is being replaced ({self._replaced} of cluster.sampler_restarts = "
                f"{self._restarts}), and the groups that it had not finished will be played again."
            )
            ray.kill(actor)
            new = WorkerHandle(member.name, False, True, member.needs)
            self._crew.start(new, instead_of=member)
            try:
                self._briefing.admit([new])
                self._briefing.equip([new])
                self._crew.call(WEIGHTS_PHASE, [new], "load", self._shards, self._version)
            except WorkerDied as again:
                raise RunFailed(f"the replacement failed too: {again}") from None
            member.actor, member.node = new.actor, new.node

    def close(self) -> None:
        self._shards = []
