"""A worker's side of rollouts: it plays and scores the groups of a job while the launcher polls for them.

As in one process, episodes run on a background event loop, and rewards that use signals run on the main
thread while it waits in `poll_job`. An async Ray actor cannot replace the polling, because Ray runs all of
such an actor's methods off the main thread, and does not keep calls in the order in which they were made.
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
from sapwood.policies.base import make_spec
from sapwood.policies.causal import as_language_model
from sapwood.rewards.functions import FunctionReward, TrainerState
from sapwood.rewards.mix import MixScorer
from sapwood.rewards.scorer import Scorer, Verdicts
from sapwood.rollout.actor import ActorFactory
from sapwood.rollout.agent import Agent
from sapwood.rollout.chat import ChatSetup
from sapwood.rollout.env_agent import EnvAgent
from sapwood.rollout.mix import MixActors, MixAgent
from sapwood.rollout.outside.opening import open_program, start_agent
from sapwood.rollout.player import EvalPlay, Player, Timers
from sapwood.runs.ledger import Ledger
from sapwood.utils.background import BackgroundLoop
from sapwood.utils.seeds import keyed_seed, seed_global_generators
from sapwood.utils.text import redact

# The longest that a poll waits for progress. Other calls queue behind it, so the wait is short if new weights
# or a server's replies can arrive during a job.
_POLL_WAIT_SECONDS = 0.5
_SHORT_POLL_WAIT_SECONDS = 0.03


@dataclass(frozen=True)
class RolloutJob:
    """One worker's share of a batch."""

    tasks: Mapping[int, Task]  # By their index in the batch.
    group_size: int
    evaluation: EvalPlay | None
    scorer_index: int  # Which of `WorkerConfig.reward_tables` scores the groups.
    trainer_state: TrainerState  # Reward functions may ask for it.
    first_member: int = 0


@dataclass(frozen=True)
class FinishedGroup:
    index: int  # The index of its task in the batch.
    episodes: list[Episode]
    verdicts: Verdicts  # From the rewards that run on the worker.


@dataclass
class JobUpdate:
    """What has happened since the launcher last polled."""

    groups: list[FinishedGroup] = field(default_factory=list)
    timer_seconds: dict[str, float] | None = None  # This is set when the job has finished.
    error: Exception | None = None  # This is set when the job has failed.

    # The other fields are about the whole worker, and are sent with whichever of its jobs is polled next.
    forward_passes: int = 0
    server_requests: dict[int, Request] = field(default_factory=dict)  # By request id.
    warnings: list[str] = field(default_factory=list)

    @property
    def is_last(self) -> bool:
        return self.timer_seconds is not None or self.error is not None

    @property
    def shows_progress(self) -> bool:
        return self.is_last or bool(self.groups or self.forward_passes or self.server_requests)


@dataclass(frozen=True)
class _RunningJob:
    future: Future[None]
    unsent: JobUpdate


class _ServerRelay:
    """A sampler that hands its requests to the launcher, which sends them to the inference server.

    Only the launcher talks to the server, because requests must be held back while its weights are updated.
    """

    forward_passes = 0

    def __init__(self, has_update: asyncio.Event) -> None:
        self.unsent: dict[int, Request] = {}
        self._has_update = has_update
        self._request_ids = itertools.count()
        self._replies: dict[int, asyncio.Future[Generation]] = {}

    def submit(self, requests: Sequence[Request], fresh: bool = False) -> list["asyncio.Future[Generation]"]:
        futures = []
        for request in requests:
            request_id = next(self._request_ids)
            self.unsent[request_id] = request
            self._replies[request_id] = asyncio.get_running_loop().create_future()
            futures.append(self._replies[request_id])
        self._has_update.set()
        return futures

    def deliver(self, replies: Mapping[int, Generation]) -> None:
        for request_id, reply in replies.items():
            future = self._replies.pop(request_id)
            if not future.done():  # Its job may have been cancelled.
                future.set_result(reply)

    def load(self, weights: Mapping[str, Any], version: int) -> None:
        pass

    def close(self) -> None:
        pass


class _ReportingScorer:
    """Scores a group with the rewards that run on this worker, and queues it for the next poll.

    The launcher adds the remaining rewards, and computes each episode's total.
    """

    def __init__(self, job: RolloutJob, scorer: Scorer, unsent: JobUpdate, has_update: asyncio.Event) -> None:
        self._scorer, self._unsent, self._has_update = scorer, unsent, has_update
        self._index_by_task_id = {id(task): index for index, task in job.tasks.items()}

    async def score(self, episodes: Sequence[Episode]) -> list[Episode]:
        verdicts = await self._scorer.verdicts(episodes)
        # An environment may hold something that cannot be pickled, so it stays here.
        without_envs = [replace(episode, env=None) for episode in episodes]
        index = self._index_by_task_id[id(episodes[0].task)]
        self._unsent.groups.append(FinishedGroup(index, without_envs, verdicts))
        self._has_update.set()
        return without_envs


class RolloutWorker:
    """Runs rollout jobs, several at a time. If `sampler` is None, an inference server samples for it."""

    def __init__(
        self, config: WorkerConfig, chat: ChatSetup, sampler: Sampler | None, stack: ExitStack
    ) -> None:
        recipe = config.recipe
        self._background = BackgroundLoop()
        stack.callback(self._background.close)
        self._has_update = asyncio.Event()
        self._relay = _ServerRelay(self._has_update)
        self._sampler: Sampler = sampler or self._relay

        ledger = Ledger()  # It is never read. The launcher enters these rollouts' cost in its own ledger.
        actors: ActorFactory = chat
        if config.entries:
            entries = config.entries.items()
            chats = {name: as_language_model(make_spec(own.recipe), "a mix").actors for name, own in entries}
            scorers = {name: self._open_scorers(own, ledger, stack) for name, own in entries}
            self._scorers: list[Scorer] = [
                MixScorer({name: pair[index] for name, pair in scorers.items()}) for index in range(2)
            ]
            agent: Agent = MixAgent(
                {name: self._open_agent(own, chats[name], stack) for name, own in entries}
            )
            actors = MixActors(chats)
        else:
            self._scorers = self._open_scorers(config, ledger, stack)
            agent = self._open_agent(config, chat, stack)
        stack.callback(self._background.cancel_all)
        self._warnings: list[str] = []
        self._player = Player(recipe.rollout, agent, actors, self._sampler, ledger, self._warnings.append)

        has_calls_during_jobs = config.uses_server or recipe.rollout.max_staleness > 0
        self._poll_wait = _SHORT_POLL_WAIT_SECONDS if has_calls_during_jobs else _POLL_WAIT_SECONDS
        self._jobs: dict[int, _RunningJob] = {}
        self._reported_passes = 0

    def load_weights(self, weights: Mapping[str, Any], version: int) -> None:
        self._sampler.load(weights, version)

    def start_job(self, job_id: int, pickled_job: bytes) -> None:
        """Starts to play a `RolloutJob` in the background, and returns at once."""
        job: RolloutJob = pickle.loads(pickled_job)
        scorer = self._scorers[job.scorer_index]
        scorer.set_progress(job.trainer_state)
        seed_global_generators(keyed_seed("global", *(task.seed for task in job.tasks.values())))
        unsent = JobUpdate()
        self._jobs[job_id] = _RunningJob(self._background.start(self._play(job, scorer, unsent)), unsent)

    def poll_job(self, job_id: int, pickled_server_replies: bytes) -> bytes:
        """Delivers the server's replies, and returns a pickled `JobUpdate`.

        It returns soon even if nothing has happened, which tells the launcher that this worker is alive.
        """
        unsent = self._jobs[job_id].unsent
        update = self._background.run(self._next_update(unsent, pickle.loads(pickled_server_replies)))
        if update.is_last:
            self.cancel_job(job_id)
        return cloudpickle.dumps(update)

    def cancel_job(self, job_id: int) -> None:
        """Forgets the job, and stops it if it is still running."""
        if job := self._jobs.pop(job_id, None):
            job.future.cancel()

    def _open_agent(self, config: WorkerConfig, chat: ChatSetup, stack: ExitStack) -> Agent:
        recipe = config.recipe
        if recipe.agent is not None:
            return start_agent(open_program(recipe, stack), chat, recipe, self._background, stack)
        tools = find_tools(recipe.tools, recipe.sandbox)
        new_env = env_maker(
            recipe.env, recipe.env_options, tools, recipe.rollout.timeout, sandbox=recipe.sandbox
        )
        return EnvAgent(new_env, recipe.max_turns)

    def _open_scorers(self, config: WorkerConfig, ledger: Ledger, stack: ExitStack) -> list[Scorer]:
        return [self._open_scorer(table, config, ledger, stack) for table in config.reward_tables]

    def _open_scorer(
        self, table: Mapping[Any, Any], config: WorkerConfig, ledger: Ledger, stack: ExitStack
    ) -> Scorer:
        scorer = Scorer(table, sandbox=config.recipe.sandbox, ledger=ledger)
        stack.callback(lambda: self._background.run(scorer.close()))
        for reward in scorer.rewards.values():
            if isinstance(reward, FunctionReward):
                # This records the data's columns, so that the reward gets None for one that a row lacks.
                reward.check_tasks(config.example_tasks)
        return scorer

    async def _play(self, job: RolloutJob, scorer: Scorer, unsent: JobUpdate) -> None:
        reporter = _ReportingScorer(job, scorer, unsent, self._has_update)
        timers = Timers()
        try:
            tasks = list(job.tasks.values())
            await self._player.play(tasks, job.group_size, reporter, timers, job.evaluation, job.first_member)
            unsent.timer_seconds = {name: stopwatch.seconds for name, stopwatch in vars(timers).items()}
        except (BadInput, RunFailed) as error:
            unsent.error = error
        except Exception:
            unsent.error = RunFailed(f"a sampler failed while sampling:\n{redact(traceback.format_exc())}")
        self._has_update.set()

    async def _next_update(self, unsent: JobUpdate, server_replies: Mapping[int, Generation]) -> JobUpdate:
        self._relay.deliver(server_replies)
        # If any job has something to send, this poll must not wait, since that job's poll queues behind it.
        has_unsent = self._relay.unsent or any(job.unsent.shows_progress for job in self._jobs.values())
        if not has_unsent:
            self._has_update.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._has_update.wait(), self._poll_wait)

        forward_passes = self._sampler.forward_passes
        update = replace(
            unsent,
            forward_passes=forward_passes - self._reported_passes,
            server_requests=self._relay.unsent,
            warnings=list(self._warnings),
        )
        unsent.groups = []
        self._reported_passes = forward_passes
        self._relay.unsent = {}
        self._warnings.clear()
        return update
