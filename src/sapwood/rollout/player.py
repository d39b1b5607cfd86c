"""Plays and scores groups of episodes, inside one reservation on the ledger."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from sapwood.engines.base import Sampler
from sapwood.episode import Episode, Group, Task
from sapwood.rewards.scorer import Scorer
from sapwood.rollout.actor import ActorFactory
from sapwood.rollout.batching import RequestBatcher
from sapwood.rollout.config import RolloutConfig
from sapwood.rollout.episodes import play_episode
from sapwood.runs.ledger import Ledger
from sapwood.utils.seeds import keyed_seed
from sapwood.utils.stopwatch import Stopwatch


@dataclass
class Timers:
    sampling: Stopwatch = field(default_factory=Stopwatch)
    tools: Stopwatch = field(default_factory=Stopwatch)
    rewards: Stopwatch = field(default_factory=Stopwatch)


class GroupScorer(Protocol):
    async def score(self, episodes: Sequence[Episode]) -> list[Episode]: ...


class GroupPlayer(Protocol):
    """A `Player`, or what deals groups out to the players of a cluster."""

    longest_episode: int

    async def play(
        self, tasks: Sequence[Task], attempts: int, scorer: Scorer, times: Timers, greedy: bool = False
    ) -> list[Group]: ...


class Player:
    def __init__(
        self,
        config: RolloutConfig,
        new_env: Callable[[], Any],
        actors: ActorFactory,
        sampler: Sampler,
        ledger: Ledger,
        notify: Callable[[str], None],
    ) -> None:
        assert config.max_turns
        self._config, self._new_env, self._actors = config, new_env, actors
        self._sampler, self._ledger, self._notify = sampler, ledger, notify
        self._max_turns = config.max_turns
        self._places = asyncio.Semaphore(config.max_envs)
        self._can_keep_step = True
        self.longest_episode = config.max_turns * actors.decisions_per_turn

    def _give_up_step(self) -> None:
        self._can_keep_step = False
        self._notify(
            "Some environments are very slow or wait for each other, so episodes no longer advance together, "
            "and the run may not repeat bit for bit. If they share a pool, set rollout.max_envs to its size."
        )

    async def play(
        self, tasks: Sequence[Task], attempts: int, scorer: GroupScorer, times: Timers, greedy: bool = False
    ) -> list[Group]:
        """Each task's `seed` decides its randomness. A group is scored as soon as it is complete."""
        count = len(tasks) * attempts
        players = min(count, self._config.max_envs)
        if room := getattr(self._new_env, "room", None):  # a server may admit fewer
            players = await room(players)
        in_step = self._can_keep_step and (greedy or not self._config.max_staleness)
        waves = RequestBatcher(self._sampler, players, in_step, self._give_up_step)
        orders = iter(range(count))
        played: list[dict[int, Episode]] = [{} for _ in tasks]
        scoring: dict[int, asyncio.Task[list[Episode]]] = {}

        async def score(episodes: list[Episode]) -> list[Episode]:
            with times.rewards:
                return await scorer.score(episodes)

        async def play_some() -> None:
            for order in orders:
                index, attempt = divmod(order, attempts)
                async with self._places:
                    env, seed = self._new_env(), keyed_seed(tasks[index].seed, attempt)
                    ask = partial(waves.ask, order, sampling=times.sampling)
                    new_actor = partial(self._actors.new, tasks[index], env, ask, seed, greedy)
                    played[index][attempt] = await play_episode(
                        tasks[index], env, new_actor, self._max_turns, times.tools
                    )
                if len(played[index]) == attempts:
                    scoring[index] = jobs.create_task(score([played[index][one] for one in range(attempts)]))
            waves.leave()

        what = "evaluation" if greedy else "sampling"
        async with self._ledger.reserve(what, {"sampled_tokens": count * self.longest_episode}) as held:
            try:
                async with asyncio.TaskGroup() as jobs:
                    for _ in range(players):
                        jobs.create_task(play_some())
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from failures.exceptions[0].__cause__
            finally:
                episodes = [episode for group in played for episode in group.values()]
                unfinished = (count - len(episodes)) * self.longest_episode
                held.cost = {"sampled_tokens": sum(episode.sampled for episode in episodes) + unfinished}
        return [Group(tuple(scoring[index].result())) for index in range(len(tasks))]
