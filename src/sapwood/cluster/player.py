"""The launcher's side of rollouts: it divides a batch's tasks among the rollout workers, and polls them.

A group is never split between workers. All sampled tokens are charged here, to the run's one ledger.
"""

import asyncio
import itertools
import pickle
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayError

from sapwood.cluster.rollout_worker import FinishedGroup, JobUpdate, RolloutJob
from sapwood.cluster.samplers import ClusterSamplers
from sapwood.cluster.worker_config import serialize
from sapwood.cluster.worker_group import WorkerDied, WorkerGroup, WorkerHandle
from sapwood.engines.base import Generation
from sapwood.episode import Episode, Group, Task
from sapwood.rewards.scorer import Scorer
from sapwood.rollout.player import EvalPlay, Timers
from sapwood.runs.ledger import Ledger
from sapwood.utils.background import gather, in_thread

_PING_SECONDS = 1.0

_ServerReplies = dict[int, asyncio.Future[Generation]]  # By the id that the worker gave the request.


@dataclass
class _PendingBatch:
    """One call of `ClusterPlayer.play`. Its dicts are keyed by the index of a task in the batch."""

    group_size: int
    evaluation: EvalPlay | None
    scorer: Scorer
    timers: Timers
    task_group: asyncio.TaskGroup
    first_member: int
    sampled_tokens: dict[int, int] = field(default_factory=dict)  # Of each group that has arrived.
    scoring: dict[int, asyncio.Task[list[Episode]]] = field(default_factory=dict)

    @property
    def phase(self) -> str:
        return "evaluating" if self.evaluation else "sampling"

    def add(self, group: FinishedGroup) -> None:
        """Records a group from a worker, and starts to score it with the rewards that run on the launcher."""
        self.sampled_tokens[group.index] = sum(episode.sampled for episode in group.episodes)
        self.scoring[group.index] = self.task_group.create_task(self._score(group))

    async def _score(self, group: FinishedGroup) -> list[Episode]:
        with self.timers.rewards:
            scored = await self.scorer.score(group.episodes, group.verdicts)
        if self.evaluation:
            self.evaluation.groups_done += 1
        return scored


class ClusterPlayer:
    """Plays groups of episodes on the rollout workers. It has the interface of `rollout.player.Player`."""

    def __init__(
        self,
        workers: WorkerGroup,
        samplers: ClusterSamplers,
        scorers: Sequence[Scorer],
        ledger: Ledger,
        longest_episode: int,
        warn: Callable[[str], None],
    ) -> None:
        self._workers, self._samplers, self._scorers = workers, samplers, list(scorers)
        self._ledger, self._warn = ledger, warn
        self.longest_episode = longest_episode
        self._job_ids = itertools.count()
        self._groups_in_progress: Counter[WorkerHandle] = Counter()
        # This is keyed by actor, so that a replacement is never sent the replies of the worker that died.
        self._server_replies: dict[Any, _ServerReplies] = defaultdict(dict)

    async def play(
        self,
        tasks: Sequence[Task],
        group_size: int,
        scorer: Scorer,
        timers: Timers,
        evaluation: EvalPlay | None = None,
        first_member: int = 0,
    ) -> list[Group]:
        """Returns a scored group for each task."""
        try:
            async with asyncio.TaskGroup() as task_group:
                batch = _PendingBatch(group_size, evaluation, scorer, timers, task_group, first_member)
                watcher = task_group.create_task(self._watch_learners())
                unplayed = dict(enumerate(tasks))
                while unplayed:  # This repeats only if a worker died and was replaced.
                    await self._play_round(unplayed, batch)
                    unplayed = {index: task for index, task in unplayed.items() if index not in batch.scoring}
                watcher.cancel()
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from failures.exceptions[0].__cause__
        return [Group(tuple(batch.scoring[index].result())) for index in range(len(tasks))]

    async def _play_round(self, tasks: Mapping[int, Task], batch: _PendingBatch) -> None:
        """Gives each rollout worker a job with some of the tasks, and waits until every job has ended."""
        max_group_tokens = batch.group_size * self.longest_episode
        purpose = "evaluation" if batch.evaluation else "sampling"
        async with self._ledger.reserve(purpose, {"sampled_tokens": len(tasks) * max_group_tokens}) as held:
            # The least busy worker gets the first job. Which tasks share a job does not depend on that, so
            # the run repeats exactly.
            workers = sorted(self._workers.rollout_workers, key=self._groups_in_progress.__getitem__)
            jobs = self._split_into_jobs(tasks, len(workers), batch)
            running = [self._run_job(worker, job, batch) for worker, job in zip(workers, jobs, strict=False)]
            try:
                seconds_by_job = await gather(running)
            finally:
                # A group that did not arrive is charged the most that it could have sampled.
                costs = [batch.sampled_tokens.get(index, max_group_tokens) for index in tasks]
                held.cost = {"sampled_tokens": sum(costs)}
        # The jobs ran at the same time, so the round took as long as the slowest of them.
        for name, stopwatch in vars(batch.timers).items():
            stopwatch.seconds += max(seconds.get(name, 0.0) for seconds in seconds_by_job)

    def _split_into_jobs(
        self, tasks: Mapping[int, Task], max_jobs: int, batch: _PendingBatch
    ) -> list[RolloutJob]:
        """Assigns the tasks to jobs round-robin. With few tasks there are fewer jobs, so none is empty."""
        indexed_tasks = list(tasks.items())
        return [
            RolloutJob(
                tasks=dict(indexed_tasks[first::max_jobs]),
                group_size=batch.group_size,
                evaluation=batch.evaluation,
                scorer_index=self._scorers.index(batch.scorer),
                trainer_state=batch.scorer.progress,
                first_member=batch.first_member,
            )
            for first in range(min(max_jobs, len(tasks)))
        ]

    async def _run_job(self, worker: WorkerHandle, job: RolloutJob, batch: _PendingBatch) -> dict[str, float]:
        """Runs a job to its end, and returns the seconds on each of its timers.

        If the worker dies and is replaced, this returns no timers, and `play` assigns its tasks again.
        """
        actor, job_id = worker.actor, next(self._job_ids)
        self._groups_in_progress[worker] += len(job.tasks)
        try:
            self._workers.raise_if_failed()
            first_task = job.tasks[min(job.tasks)]
            call = actor.start_job.remote(job_id, serialize(job, first_task.place))
            await self._result(worker, batch.phase, call)
            return await self._poll_until_done(worker, actor, job_id, batch)
        except WorkerDied as death:
            await in_thread(partial(self._samplers.replace, death, actor))
            return {}
        except BaseException:
            actor.cancel_job.remote(job_id)
            raise
        finally:
            self._groups_in_progress[worker] -= len(job.tasks)
            was_replaced = actor is not worker.actor
            if was_replaced or not self._groups_in_progress[worker]:
                for reply in self._server_replies.pop(actor, {}).values():
                    reply.cancel()

    async def _poll_until_done(
        self, worker: WorkerHandle, actor: Any, job_id: int, batch: _PendingBatch
    ) -> dict[str, float]:
        """Collects a job's groups as they finish, and passes the worker's requests on to any server."""
        server_replies = self._server_replies[actor]
        last_progress = time.monotonic()
        while True:
            ready_ids = [request_id for request_id, reply in server_replies.items() if reply.done()]
            ready_replies = {request_id: server_replies.pop(request_id).result() for request_id in ready_ids}
            call = actor.poll_job.remote(job_id, pickle.dumps(ready_replies))
            update: JobUpdate = pickle.loads(await self._result(worker, batch.phase, call))

            self._samplers.forward_passes += update.forward_passes
            for warning in update.warnings:
                self._warn(warning)
            if update.server_requests:
                futures = self._samplers.submit(list(update.server_requests.values()))
                server_replies.update(zip(update.server_requests, futures, strict=True))
            for group in update.groups:
                batch.add(group)
            if update.error:
                raise update.error
            if update.timer_seconds is not None:
                return update.timer_seconds

            # Waiting for the server is not a stall, because its requests have deadlines of their own.
            if update.shows_progress or server_replies:
                last_progress = time.monotonic()
            elif time.monotonic() - last_progress > self._workers.timeout:
                raise self._workers.record_stall([worker], batch.phase)

    async def _result(self, worker: WorkerHandle, phase: str, call: ray.ObjectRef) -> Any:
        """Awaits one call, with the deadline and the errors that `WorkerGroup.wait` has."""
        try:
            return await asyncio.wait_for(asyncio.wrap_future(call.future()), self._workers.timeout)
        except RayError as error:
            raise self._workers.record_error(worker, phase, error) from None
        except TimeoutError:
            raise self._workers.record_stall([worker], phase) from None

    async def _watch_learners(self) -> None:
        """Raises as soon as a learner dies, so that the run does not pay for a batch that it cannot use."""
        while True:
            await asyncio.sleep(_PING_SECONDS)
            for learner in self._workers.learners:
                try:
                    await asyncio.wrap_future(learner.actor.ping.remote().future())
                except RayError as error:
                    raise self._workers.record_error(learner, "waiting for episodes", error) from None
