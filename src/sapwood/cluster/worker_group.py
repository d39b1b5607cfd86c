"""Reserves room on the cluster, starts the workers, and calls them with a deadline."""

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

_PLACE_SECONDS = 30.0
_POLL_SECONDS = 0.2
_GRACE_SECONDS = 3.0
_CLOSE_SECONDS = 25.0


@dataclass(eq=False)
class WorkerHandle:
    name: str
    learns: bool
    plays: bool
    needs: Mapping[str, int]
    actor: Any = None
    node: str | None = None
    is_equipped: bool = False

    def __str__(self) -> str:
        return self.name if self.node is None else f"{self.name} on {self.node}"


class WorkerDied(RunFailed):
    def __init__(self, member: WorkerHandle, phase: str, error: Exception) -> None:
        detail = redact((str(error).strip().splitlines() or [type(error).__name__])[-1])
        super().__init__(f"{member} died while {phase}. Ray says: {detail:.300}")
        self.member = member


def _amounts(resources: Mapping[str, float], kinds: Iterable[str]) -> str:
    return " and ".join(
        f"{resources.get(kind, 0):g} {kind}{'s' * (resources.get(kind) != 1)}" for kind in kinds
    )


class WorkerGroup:
    def __init__(self, members: Sequence[WorkerHandle], timeout: float) -> None:
        self.members, self.timeout = list(members), timeout
        self.learners = [member for member in members if member.learns]
        self.players = [member for member in members if member.plays]
        self._failure: Exception | None = None
        self._stalls: dict[WorkerHandle, Exception] = {}
        self._group: Any = None
        self.changing = threading.RLock()  # held while a member is replaced, or its weights are

    def hire(self) -> None:
        """All or none, so that two runs cannot each hold half of what they need."""
        needed = sum((Counter(member.needs) for member in self.members), Counter())
        samplers = len(self.members) - len(self.learners)
        request = f"cluster: learners = {len(self.learners)}{f' and samplers = {samplers}' * bool(samplers)}"
        request += f" need {_amounts(needed, needed)}"
        total = ray.cluster_resources()
        if any(total.get(kind, 0) < amount for kind, amount in needed.items()):
            raise BadInput(f"{request}, and the cluster has {_amounts(total, needed)}")
        free = ray.available_resources()
        self._group = ray.util.placement_group([dict(member.needs) for member in self.members], "PACK")
        if not self._group.wait(min(_PLACE_SECONDS, self.timeout)):
            raise BadInput(
                f"{request}. The cluster has {_amounts(total, needed)}, with {_amounts(free, needed)} free, "
                "and found no room"
            )
        for member in self.members:
            self.start(member)

    def start(self, member: WorkerHandle, instead_of: WorkerHandle | None = None) -> None:
        """Ray neither restarts it nor repeats a call."""
        place = self.members.index(instead_of or member)
        member.actor = (
            ray.remote(Worker)
            .options(
                num_cpus=member.needs["CPU"],
                num_gpus=member.needs.get("GPU", 0),
                max_restarts=0,
                max_task_retries=0,
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, place),
            )
            .remote()
        )

    def require_whole(self) -> None:
        if self._failure is not None:
            raise self._failure

    def call(self, phase: str, members: Sequence[WorkerHandle], method: str, *arguments: Any) -> list[Any]:
        self.require_whole()
        return self.wait(phase, {one: getattr(one.actor, method).remote(*arguments) for one in members})

    def wait(self, phase: str, calls: Mapping[WorkerHandle, Any]) -> list[Any]:
        """The answers, in order. It does not wait for those who may be waiting for one that has failed."""
        owners = {call: member for member, call in calls.items()}
        answers: dict[WorkerHandle, Any] = {}
        errors: dict[WorkerHandle, Exception] = {}
        deadline = time.monotonic() + self.timeout
        while owners and time.monotonic() < deadline:
            self.require_whole()
            for call in ray.wait(list(owners), timeout=_POLL_SECONDS)[0]:
                member = owners.pop(call)
                try:
                    answers[member] = ray.get(call)
                except RayError as error:
                    errors[member] = error
                    # A broken connection may be reported before the death that caused it.
                    grace = _GRACE_SECONDS if isinstance(error, RayTaskError) else 0
                    deadline = min(deadline, time.monotonic() + grace)
        if errors:
            member = min(errors, key=lambda member: isinstance(errors[member], RayTaskError))
            raise self.failed(member, phase, errors[member])
        if owners:
            raise self.stalled(list(owners.values()), phase)
        return [answers[member] for member in calls]

    def failed(self, member: WorkerHandle, phase: str, error: Exception) -> Exception:
        cause = error.cause if isinstance(error, RayTaskError) else None
        if cause is None:  # one that was ended for stalling did not die of itself
            return self._record([member], self._stalls.get(member) or WorkerDied(member, phase, error))
        if isinstance(cause, BadInput | RunFailed):
            return self._record([member], cause)
        if isinstance(cause, OSError):
            return self._record([member], OSError(f"{member}, while {phase}: {cause}"))
        trace = redact(error.traceback_str).strip()  # type: ignore[attr-defined]
        return self._record([member], RunFailed(f"{member} failed while {phase}:\n{trace}"))

    def stalled(self, members: Sequence[WorkerHandle], phase: str) -> Exception:
        names = ", ".join(map(str, members))
        failure = RunFailed(
            f"{names} stalled while {phase}: no progress in {self.timeout:g} s (cluster.timeout)"
        )
        self._stalls |= dict.fromkeys(members, failure)
        return self._record(members, failure, kill=True)

    def _record(self, members: Sequence[WorkerHandle], failure: Exception, kill: bool = False) -> Exception:
        """When one learner fails, all are out of step. When a sampler does, they can still be saved."""
        if self._failure is not None:
            return self._failure
        if any(member.learns for member in members):
            self._failure, members, kill = failure, self.learners, True
        for member in members if kill else ():
            ray.kill(member.actor)
        return failure

    def close(self) -> None:
        self._failure = self._failure or RunFailed("the cluster's workers have been closed")
        if self._group is None:
            return
        with self.changing:  # which any wait gives up at once, now that there is a failure
            # They may have environments to close.
            if closing := [member.actor.close.remote() for member in self.players if member.is_equipped]:
                ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_SECONDS)
            ray.util.remove_placement_group(self._group)  # which ends every actor in it
