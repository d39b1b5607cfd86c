"""Deals a batch's groups out to the samplers, whole, and keeps their costs on the run's one ledger."""

import asyncio
import itertools
import pickle
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ray.exceptions import RayError

from sapwood.cluster.rollout_worker import Job, JobUpdate
from sapwood.cluster.samplers import ClusterSamplers
from sapwood.cluster.worker_config import pack
from sapwood.cluster.worker_group import WorkerDied, WorkerGroup, WorkerHandle
from sapwood.engines.base import Generation
from sapwood.episode import Episode, Group, Task
from sapwood.rewards.scorer import Scorer, Verdicts
from sapwood.rollout.player import Timers
from sapwood.runs.ledger import Ledger
from sapwood.utils.background import gather, in_thread

_PING_SECONDS = 1.0


@dataclass
class _PendingBatch:
    scorer: Scorer
    times: Timers
    phase: str
    lengths: dict[int, int] = field(default_factory=dict)  # of the groups that have arrived, in tokens
    scoring: dict[int, asyncio.Task[list[Episode]]] = field(default_factory=dict)

    async def score(self, episodes: Sequence[Episode], known: Verdicts) -> list[Episode]:
        with self.times.rewards:
            return await self.scorer.score(episodes, known)


class ClusterPlayer:
    def __init__(
        self,
        crew: WorkerGroup,
        samplers: ClusterSamplers,
        scorers: Sequence[Scorer],
        ledger: Ledger,
        longest_episode: int,
        notify: Callable[[str], None],
    ) -> None:
        self._crew, self._samplers, self._scorers = crew, samplers, list(scorers)
        self._ledger, self.longest_episode, self._notify = ledger, longest_episode, notify
        self._numbers = itertools.count()
        self._busy: Counter[WorkerHandle] = Counter()  # groups under way
        self._relayed: dict[Any, dict[int, asyncio.Future[Generation]]] = defaultdict(dict)  # by actor

    async def play(
        self, tasks: Sequence[Task], attempts: int, scorer: Scorer, times: Timers, greedy: bool = False
    ) -> list[Group]:
        batch = _PendingBatch(scorer, times, "evaluating" if greedy else "sampling")
        make = partial(
            Job,
            attempts=attempts,
            greedy=greedy,
            scorer=self._scorers.index(scorer),
            progress=scorer.progress,
        )
        try:
            async with asyncio.TaskGroup() as jobs:
                watching = jobs.create_task(self._watch_learners())
                # More than once only after a sampler was replaced.
                while left := {place: task for place, task in enumerate(tasks) if place not in batch.lengths}:
                    await self._round(left, make, attempts, batch, jobs)
                watching.cancel()
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from failures.exceptions[0].__cause__
        return [Group(tuple(batch.scoring[place].result())) for place in range(len(tasks))]

    async def _round(
        self,
        tasks: Mapping[int, Task],
        make: Callable[..., Job],
        attempts: int,
        batch: _PendingBatch,
        jobs: asyncio.TaskGroup,
    ) -> None:
        worst = attempts * self.longest_episode
        what = "evaluation" if batch.phase == "evaluating" else "sampling"
        async with self._ledger.reserve(what, {"sampled_tokens": len(tasks) * worst}) as held:
            # What is batched together depends on the tasks alone, so a run repeats whoever plays it.
            members, places = sorted(self._crew.players, key=self._busy.__getitem__), list(tasks)
            shares = [
                self._share(member, make({place: tasks[place] for place in own}), batch, jobs)
                for number, member in enumerate(members)
                if (own := places[number :: len(members)])
            ]
            try:
                spans = await gather(shares)
            finally:
                held.cost = {"sampled_tokens": sum(batch.lengths.get(place, worst) for place in tasks)}
        for name, watch in vars(batch.times).items():
            watch.seconds += max(seconds.get(name, 0.0) for seconds in spans)

    async def _share(
        self, member: WorkerHandle, job: Job, batch: _PendingBatch, jobs: asyncio.TaskGroup
    ) -> dict[str, float]:
        actor, number = member.actor, next(self._numbers)
        self._busy[member] += len(job.tasks)
        try:
            self._crew.require_whole()
            started = actor.play.remote("start", number, pack(job, job.tasks[min(job.tasks)].place))
            await self._answer(member, batch.phase, started)
            return await self._follow(member, actor, number, batch, jobs)
        except WorkerDied as death:
            await in_thread(partial(self._samplers.replace, death, actor))
            return {}
        except BaseException:
            actor.play.remote("abandon", number)
            raise
        finally:
            self._busy[member] -= len(job.tasks)
            if not self._busy[member] or actor is not member.actor:
                for reply in self._relayed.pop(actor, {}).values():
                    reply.cancel()

    async def _follow(
        self, member: WorkerHandle, actor: Any, number: int, batch: _PendingBatch, jobs: asyncio.TaskGroup
    ) -> dict[str, float]:
        relayed, moved = self._relayed[actor], time.monotonic()
        while True:
            replies = {key: relayed.pop(key).result() for key, reply in list(relayed.items()) if reply.done()}
            call = actor.play.remote("poll", number, pickle.dumps(replies))
            news: JobUpdate = pickle.loads(await self._answer(member, batch.phase, call))
            self._samplers.forward_passes += news.forward_passes
            for notice in news.notices:
                self._notify(notice)
            if news.requests:
                keys, requests = zip(*news.requests, strict=True)
                relayed.update(zip(keys, self._samplers.submit(requests), strict=True))
            for place, episodes, verdicts in news.groups:
                batch.lengths[place] = sum(episode.sampled for episode in episodes)
                batch.scoring[place] = jobs.create_task(batch.score(episodes, verdicts))
            if news.error:
                raise news.error
            if news.seconds:
                return news.seconds
            if relayed or not news.is_empty:  # a server's requests have deadlines of their own
                moved = time.monotonic()
            elif time.monotonic() - moved > self._crew.timeout:
                raise self._crew.stalled([member], batch.phase)

    async def _answer(self, member: WorkerHandle, phase: str, call: Any) -> Any:
        try:
            return await asyncio.wait_for(asyncio.wrap_future(call.future()), self._crew.timeout)
        except RayError as error:
            raise self._crew.failed(member, phase, error) from None
        except TimeoutError:
            raise self._crew.stalled([member], phase) from None

    async def _watch_learners(self) -> None:
        """Or a dead one would be noticed only once the batch had been paid for."""
        while True:
            await asyncio.sleep(_PING_SECONDS)
            for member in self._crew.learners:
                try:
                    await asyncio.wrap_future(member.actor.ping.remote().future())
                except RayError as error:
                    raise self._crew.failed(member, "waiting for episodes", error) from None
