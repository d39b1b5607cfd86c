"""A worker's side of sampling: it plays and scores the groups that it is dealt, and keeps the news.

As in one process, episodes run on an event loop, and the main thread does errands for it while it waits.
"""

import asyncio
import contextlib
import itertools
import pickle
import traceback
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from ray import cloudpickle

from sapwood.cluster.worker_config import WorkerConfig
from sapwood.engines.base import Generation, Request, Sampler
from sapwood.envs.catalog import env_maker, find_tools
from sapwood.episode import Episode, Task
from sapwood.errors import BadInput, RunFailed
from sapwood.rewards.functions import FunctionReward, TrainerState
from sapwood.rewards.scorer import Scorer, Verdicts
from sapwood.rollout.chat import ChatSetup
from sapwood.rollout.env_agent import EnvAgent
from sapwood.rollout.player import Player, Timers
from sapwood.runs.ledger import Ledger
from sapwood.utils.background import BackgroundLoop
from sapwood.utils.seeds import keyed_seed, seed_global_generators
from sapwood.utils.text import redact

_WAIT_SECONDS = 0.5
_SHORT_WAIT_SECONDS = 0.03  # where weights or replies may be queued behind the call that waits


@dataclass(frozen=True)
class Job:
    tasks: Mapping[int, Task]  # by their places in the batch
    attempts: int
    greedy: bool
    scorer: int
    progress: TrainerState


@dataclass
class JobUpdate:
    groups: list[tuple[int, list[Episode], Verdicts]] = field(default_factory=list)
    seconds: dict[str, float] | None = None  # once the job is done
    error: Exception | None = None
    # The rest concerns the station, and goes with the news of whichever job is asked for next.
    forward_passes: int = 0
    requests: list[tuple[int, Request]] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    @property
    def is_empty(self) -> bool:
        return not (self.groups or self.seconds or self.error or self.forward_passes or self.requests)


class _Relay:
    """Stands in for a server. The launcher alone talks to that, since it must hold requests for updates."""

    forward_passes = 0

    def __init__(self, changed: asyncio.Event) -> None:
        self.unsent: list[tuple[int, Request]] = []
        self._changed, self._numbers = changed, itertools.count()
        self._replies: dict[int, asyncio.Future[Generation]] = {}

    def submit(self, requests: Sequence[Request], fresh: bool = False) -> list["asyncio.Future[Generation]"]:
        numbered = [(next(self._numbers), request) for request in requests]
        self._replies |= {number: asyncio.get_running_loop().create_future() for number, _ in numbered}
        self.unsent += numbered
        self._changed.set()
        return [self._replies[number] for number, _ in numbered]

    def answer(self, replies: Mapping[int, Generation]) -> None:
        for number, reply in replies.items():
            if not (future := self._replies.pop(number)).done():
                future.set_result(reply)

    def load(self, weights: Mapping[str, Any], version: int) -> None:
        pass

    def close(self) -> None:
        pass


class _Reporter:
    """Scores a group with the rewards that are here. The launcher adds its own, and makes the total."""

    def __init__(self, job: Job, scorer: Scorer, news: JobUpdate, changed: asyncio.Event) -> None:
        self._scorer, self._news, self._changed = scorer, news, changed
        self._places = {id(task): place for place, task in job.tasks.items()}

    async def score(self, episodes: Sequence[Episode]) -> list[Episode]:
        verdicts = await self._scorer.verdicts(episodes)
        bare = [replace(episode, env=None) for episode in episodes]
        self._news.groups.append((self._places[id(episodes[0].task)], bare, verdicts))
        self._changed.set()
        return bare


class RolloutWorker:
    def __init__(
        self, order: WorkerConfig, chat: ChatSetup, sampler: Sampler | None, stack: ExitStack
    ) -> None:
        recipe = order.recipe
        self._background = BackgroundLoop()
        stack.callback(self._background.close)
        self._changed = asyncio.Event()
        self._relay = _Relay(self._changed)
        self._sampler: Sampler = sampler or self._relay
        ledger = Ledger()  # never read: the launcher reserves and settles all that is played here
        self._scorers = [self._open(table, order, ledger, stack) for table in order.rewards]
        stack.callback(self._background.cancel_all)
        tools = find_tools(recipe.tools, recipe.sandbox)
        new_env = env_maker(recipe.env, recipe.env_options, tools, recipe.rollout.timeout)
        self._notices: list[str] = []
        self._player = Player(
            recipe.rollout,
            EnvAgent(new_env, recipe.max_turns),
            chat,
            self._sampler,
            ledger,
            self._notices.append,
        )
        self._wait = _SHORT_WAIT_SECONDS if order.relay or recipe.rollout.max_staleness else _WAIT_SECONDS
        self._jobs: dict[int, tuple[Future[None], JobUpdate]] = {}
        self._passes = 0

    def _open(
        self, table: Sequence[tuple[Any, Any]], order: WorkerConfig, ledger: Ledger, stack: ExitStack
    ) -> Scorer:
        scorer = Scorer(dict(table), sandbox=order.recipe.sandbox, ledger=ledger)
        stack.callback(lambda: self._background.run(scorer.close()))
        for reward in scorer.rewards.values():
            if isinstance(reward, FunctionReward):  # it passes None for the columns that a row lacks
                reward.check_tasks(order.kinds_of_task)
        return scorer

    def load(self, weights: Mapping[str, Any], version: int) -> None:
        self._sampler.load(weights, version)

    def start(self, number: int, packed: bytes) -> None:
        job: Job = pickle.loads(packed)
        scorer, news = self._scorers[job.scorer], JobUpdate()
        vars(scorer.progress).update(vars(job.progress))
        seed_global_generators(keyed_seed("global", *(task.seed for task in job.tasks.values())))
        self._jobs[number] = (self._background.start(self._play(job, scorer, news)), news)

    async def _play(self, job: Job, scorer: Scorer, news: JobUpdate) -> None:
        reporter, times = _Reporter(job, scorer, news, self._changed), Timers()
        try:
            await self._player.play(list(job.tasks.values()), job.attempts, reporter, times, job.greedy)
            news.seconds = {name: watch.seconds for name, watch in vars(times).items()}
        except (BadInput, RunFailed) as error:
            news.error = error
        except Exception:
            news.error = RunFailed(f"a sampler failed while sampling:\n{redact(traceback.format_exc())}")
        self._changed.set()

    def poll(self, number: int, replies: bytes) -> bytes:
        """Comes back soon, with or without news, which tells the launcher that this worker lives."""
        news = self._background.run(self._next_news(self._jobs[number][1], pickle.loads(replies)))
        if news.seconds or news.error:
            self.abandon(number)
        return cloudpickle.dumps(news)

    async def _next_news(self, kept: JobUpdate, replies: Mapping[int, Generation]) -> JobUpdate:
        self._relay.answer(replies)
        if not self._relay.unsent and all(news.is_empty for _, news in self._jobs.values()):
            self._changed.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), self._wait)
        passes = self._sampler.forward_passes
        news = replace(
            kept, forward_passes=passes - self._passes, requests=self._relay.unsent, notices=self._notices[:]
        )
        kept.groups, self._passes, self._relay.unsent = [], passes, []
        self._notices.clear()
        return news

    def abandon(self, number: int) -> None:
        if job := self._jobs.pop(number, None):
            job[0].cancel()
