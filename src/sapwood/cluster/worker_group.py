"""Reserves resources on the cluster, starts the workers, and calls them with a deadline."""

import re
import threading
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from sapwood.cluster.worker import Worker
from sapwood.errors import BadInput, RunFailed
from sapwood.utils.text import redact

_PLACEMENT_SECONDS = 30.0
_POLL_SECONDS = 0.2
_GRACE_SECONDS = 3.0
_CLOSE_SECONDS = 25.0
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


@dataclass(eq=False)
class WorkerHandle:
    """The launcher's record of one worker. It stays the same object when the worker's actor is replaced."""

    name: str
    is_learner: bool
    is_rollout_worker: bool
    resources: Mapping[str, int]  # What Ray reserves for it, such as {"CPU": 1, "GPU": 1}.
    actor: Any = None
    node: str | None = None  # The address of its node, once it has reported that.
    is_built: bool = False

    def __str__(self) -> str:
        return self.name if self.node is None else f"{self.name} on {self.node}"


class WorkerDied(RunFailed):
    """A worker's process ended, as opposed to raising an exception."""

    def __init__(self, worker: WorkerHandle, phase: str, error: Exception) -> None:
        lines = str(error).strip().splitlines()
        detail = redact(lines[-1] if lines else type(error).__name__)
        super().__init__(f"{worker} died while {phase}. Ray says: {detail:.300}")
        self.worker = worker


class WorkerGroup:
    """All the workers of a stage.

    Several methods take a `phase`, such as "updating the policy", for use in error messages.
    """

    def __init__(self, handles: Sequence[WorkerHandle], timeout: float) -> None:
        self.handles = list(handles)
        self.learners = [worker for worker in handles if worker.is_learner]
        self.rollout_workers = [worker for worker in handles if worker.is_rollout_worker]
        self.timeout = timeout
        # This is held while a worker is replaced and while weights are sent, so a replacement misses none.
        self.replacement_lock = threading.RLock()
        self._failure: Exception | None = None  # Once this is set, every call raises it.
        self._stalls: dict[WorkerHandle, Exception] = {}
        self._placement_group: Any = None

    def start(self) -> None:
        """Starts every worker, or raises BadInput if the cluster has no room for all of them.

        The resources are reserved together, so that two runs cannot each hold half of what they need.
        """
        needed: Counter[str] = Counter()
        for worker in self.handles:
            needed.update(worker.resources)
        counts = f"learners = {len(self.learners)}"
        if samplers := len(self.handles) - len(self.learners):
            counts += f" and samplers = {samplers}"
        request = f"cluster: {counts} need {_format_resources(needed, needed)}"

        total = ray.cluster_resources()
        if any(total.get(kind, 0) < amount for kind, amount in needed.items()):
            raise BadInput(f"{request}, and the cluster has {_format_resources(total, needed)}")
        free = ray.available_resources()
        bundles: list[dict[str, float]] = [dict(worker.resources) for worker in self.handles]
        self._placement_group = ray.util.placement_group(bundles, "PACK")
        if not self._placement_group.wait(min(_PLACEMENT_SECONDS, self.timeout)):
            raise BadInput(
                f"{request}. The cluster has {_format_resources(total, needed)}, "
                f"with {_format_resources(free, needed)} free, and found no room"
            )
        for worker in self.handles:
            self.start_actor(worker)

    def start_actor(self, worker: WorkerHandle, instead_of: WorkerHandle | None = None) -> None:
        """Starts the worker's actor, on the resources that are reserved for it or for `instead_of`."""
        bundle_index = self.handles.index(instead_of or worker)
        actor_class = ray.remote(Worker).options(
            num_cpus=worker.resources["CPU"],
            num_gpus=worker.resources.get("GPU", 0),
            # A restarted actor would have no model, and a retried call could apply an update twice.
            max_restarts=0,
            max_task_retries=0,
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._placement_group, bundle_index),
        )
        worker.actor = actor_class.remote()

    def raise_if_failed(self) -> None:
        """Raises if a learner has failed or the group is closed, since no worker may be called after that."""
        if self._failure is not None:
            raise self._failure

    def call(self, phase: str, workers: Sequence[WorkerHandle], method: str, *arguments: Any) -> list[Any]:
        """Calls a method of `Worker` on each of the workers, and returns the results in the same order."""
        self.raise_if_failed()
        calls = {worker: getattr(worker.actor, method).remote(*arguments) for worker in workers}
        return self.wait(phase, calls)

    def wait(self, phase: str, calls: Mapping[WorkerHandle, ray.ObjectRef]) -> list[Any]:
        """Returns the results of the calls in order, or raises if one fails or the timeout passes.

        After a failure it gives up on the other workers, which may be stuck in a collective call.
        """
        pending = {call: worker for worker, call in calls.items()}
        results: dict[WorkerHandle, Any] = {}
        errors: dict[WorkerHandle, Exception] = {}
        deadline = time.monotonic() + self.timeout
        while pending and time.monotonic() < deadline:
            self.raise_if_failed()
            ready, _ = ray.wait(list(pending), timeout=_POLL_SECONDS)
            for call in ready:
                worker = pending.pop(call)
                try:
                    results[worker] = ray.get(call)
                except RayError as error:
                    errors[worker] = error
                    # A rank may raise because its peer died, before Ray reports the death, so wait for that.
                    grace = _GRACE_SECONDS if isinstance(error, RayTaskError) else 0
                    deadline = min(deadline, time.monotonic() + grace)
        if errors:
            dead = [worker for worker, error in errors.items() if not isinstance(error, RayTaskError)]
            worker = dead[0] if dead else next(iter(errors))  # A death is the likely cause of other errors.
            raise self.record_error(worker, phase, errors[worker])
        if pending:
            raise self.record_stall(list(pending.values()), phase)
        return [results[worker] for worker in calls]

    def record_error(self, worker: WorkerHandle, phase: str, error: Exception) -> Exception:
        """Records that a call ended in that error of Ray's, and returns the exception to raise for it."""
        cause = error.cause if isinstance(error, RayTaskError) else None
        failure: Exception
        if cause is None:
            # The process has ended. If it was killed here because it stalled, the stall is what is reported.
            failure = self._stalls.get(worker) or WorkerDied(worker, phase, error)
        elif isinstance(cause, BadInput | RunFailed):
            failure = cause
        elif isinstance(cause, OSError):
            failure = OSError(f"{worker}, while {phase}: {cause}")
        else:
            trace = redact(_COLOUR.sub("", str(error))).strip()
            failure = RunFailed(f"{worker} failed while {phase}:\n{trace}")
        return self._record_failure([worker], failure)

    def record_stall(self, workers: Sequence[WorkerHandle], phase: str) -> Exception:
        """Kills workers that missed the deadline, and returns the exception to raise for them."""
        names = ", ".join(map(str, workers))
        failure = RunFailed(
            f"{names} stalled while {phase}: no progress in {self.timeout:g} s (cluster.timeout)"
        )
        self._stalls |= dict.fromkeys(workers, failure)
        return self._record_failure(workers, failure, to_kill=workers)

    def _record_failure(
        self, workers: Sequence[WorkerHandle], failure: Exception, to_kill: Sequence[WorkerHandle] = ()
    ) -> Exception:
        """Returns the exception to raise, which is the earlier one if the whole group has already failed.

        A learner's failure leaves the ranks out of step, so all learners are killed. A sampler's failure
        leaves them alive, so that they can still save a checkpoint.
        """
        if self._failure is not None:
            return self._failure
        if any(worker.is_learner for worker in workers):
            self._failure = failure
            to_kill = self.learners
        for worker in to_kill:
            ray.kill(worker.actor)
        return failure

    def close(self) -> None:
        """Lets the rollout workers close their environments, and then ends every worker."""
        # This is set first, so that a thread which holds the lock stops waiting for workers and releases it.
        self._failure = self._failure or RunFailed("the cluster's workers have been closed")
        if self._placement_group is None:
            return
        with self.replacement_lock:
            closing = [worker.actor.close.remote() for worker in self.rollout_workers if worker.is_built]
            if closing:
                ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_SECONDS)
            ray.util.remove_placement_group(self._placement_group)  # This also kills every actor in it.


def _format_resources(resources: Mapping[str, float], kinds: Iterable[str]) -> str:
    """Returns the amounts of those kinds of resource as text, such as "3 CPUs and 1 GPU"."""
    phrases = []
    for kind in kinds:
        amount = resources.get(kind, 0)
        phrases.append(f"{amount:g} {kind}" if amount == 1 else f"{amount:g} {kind}s")
    return " and ".join(phrases)
