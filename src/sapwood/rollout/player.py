"""Plays groups of episodes concurrently and scores them, within one reservation on the ledger."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

from sapwood.engines.base import Sampler
from sapwood.episode import Episode, Group, Task
from sapwood.rewards.scorer import Scorer
from sapwood.rollout.actor import ActorFactory
from sapwood.rollout.agent import Agent, EpisodeModel, Sampling
from sapwood.rollout.batching import RequestBatcher
from sapwood.rollout.config import RolloutConfig
from sapwood.runs.ledger import Ledger
from sapwood.utils.seeds import keyed_seed
from sapwood.utils.stopwatch import Stopwatch


@dataclass
class Timers:
    """The time during which at least one episode was waiting for each kind of work."""

    sampling: Stopwatch = field(default_factory=Stopwatch)
    tools: Stopwatch = field(default_factory=Stopwatch)
    rewards: Stopwatch = field(default_factory=Stopwatch)


@dataclass
class EvalPlay:
    """Marks a call of `play` as an evaluation, and counts its progress for another thread to read."""

    temperature: float = 0.0  # 0 is greedy.
    groups_done: int = 0


class GroupScorer(Protocol):
    async def score(self, episodes: Sequence[Episode]) -> list[Episode]: ...


class GroupPlayer(Protocol):
    """A `Player`, or the `ClusterPlayer` that deals groups out to a player on each worker."""

    longest_episode: int  # The most action tokens that an episode can have.

    async def play(
        self,
        tasks: Sequence[Task],
        group_size: int,
        scorer: Scorer,
        timers: Timers,
        evaluation: EvalPlay | None = None,
        first_member: int = 0,
    ) -> list[Group]: ...


class Player:
    """Hands each task and a model to the agent, as many at a time as `rollout.max_envs` allows."""

    def __init__(
        self,
        config: RolloutConfig,
        agent: Agent,
        actors: ActorFactory,
        sampler: Sampler,
        ledger: Ledger,
        warn: Callable[[str], None],
    ) -> None:
        assert config.max_turns
        self._config, self._agent, self._actors = config, agent, actors
        self._sampler, self._ledger, self._warn = sampler, ledger, warn
        self._slots = asyncio.Semaphore(config.max_envs)
        self._can_lockstep = True
        self.longest_episode = config.max_turns * actors.max_turn_tokens

    async def play(
        self,
        tasks: Sequence[Task],
        group_size: int,
        scorer: GroupScorer,
        timers: Timers,
        evaluation: EvalPlay | None = None,
        first_member: int = 0,
    ) -> list[Group]:
        """Returns a scored group for each task. The task's `seed` decides all of the group's randomness.

        `first_member` is the number of rollouts that each task has had already, which these then add to.
        """
        count = len(tasks) * group_size
        concurrency = await self._agent.capacity(min(count, self._config.max_envs))
        lockstep = self._can_lockstep and (evaluation is not None or not self._config.max_staleness)
        batcher = RequestBatcher(self._sampler, concurrency, lockstep, self._give_up_lockstep)
        unplayed = iter(range(count))
        played: list[dict[int, Episode]] = [{} for _ in tasks]
        scoring: dict[int, asyncio.Task[list[Episode]]] = {}

        async def score(episodes: list[Episode]) -> list[Episode]:
            with timers.rewards:
                scored = await scorer.score(episodes)
            if evaluation:
                evaluation.groups_done += 1
            return scored

        async def play_until_none_left() -> None:
            for number in unplayed:
                index, member = divmod(number, group_size)
                sampling = Sampling(
                    ask=partial(batcher.ask, number, sampling=timers.sampling),
                    wait_for_others=partial(batcher.wait_for_others, number),
                    seed=keyed_seed(tasks[index].seed, first_member + member),
                    temperature=evaluation.temperature if evaluation else self._config.temperature,
                )
                group = played[index]
                group[member] = await self._play_one(tasks[index], sampling, timers)
                if len(group) == group_size:  # It is scored at once, while other groups still play.
                    scoring[index] = jobs.create_task(score([group[key] for key in sorted(group)]))
            batcher.leave()

        purpose = "evaluation" if evaluation else "sampling"
        async with self._ledger.reserve(purpose, {"sampled_tokens": count * self.longest_episode}) as held:
            try:
                async with asyncio.TaskGroup() as jobs:
                    for _ in range(concurrency):
                        jobs.create_task(play_until_none_left())
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from failures.exceptions[0].__cause__
            finally:
                finished = [episode for group in played for episode in group.values()]
                # An episode that was cut short is charged the most that it could have sampled.
                unfinished = (count - len(finished)) * self.longest_episode
                held.cost = {"sampled_tokens": sum(episode.sampled for episode in finished) + unfinished}
        return [Group(tuple(scoring[index].result())) for index in range(len(tasks))]

    async def _play_one(self, task: Task, sampling: Sampling, timers: Timers) -> Episode:
        greedy = sampling.temperature == 0

        async def ask(request: Any) -> Any:
            if not greedy and sampling.temperature != self._config.temperature:
                request = replace(request, temperature=sampling.temperature)
            (result,) = await sampling.ask([request])
            return result

        new_actor = partial(self._actors.new, task, ask=ask, seed=sampling.seed, greedy=greedy)
        async with self._slots:
            return await self._agent.play(task, EpisodeModel(task, new_actor, timers.tools, sampling))

    def _give_up_lockstep(self) -> None:
        self._can_lockstep = False
        self._warn(
            "Some environments or agents are very slow or wait for each other, so episodes no longer advance "
            "together, and the run may not repeat bit for bit. If they share a pool, set rollout.max_envs to "
            "its size."
        )
