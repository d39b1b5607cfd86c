"""Plays a `[[mix]]`: each task is drawn from one entry, and goes to that entry's agent and conversation."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from sapwood.episode import Episode, Task
from sapwood.rollout.actor import Actor, ActorFactory
from sapwood.rollout.agent import Agent, EpisodeModel
from sapwood.rollout.order import TaskOrder
from sapwood.utils.seeds import keyed_seed


def turn_of(draw: int, weights: Sequence[float]) -> tuple[int, int]:
    """Returns the entry whose turn a draw is, and how many turns that entry has had before.

    An entry's n-th turn is due at the time (n + 1/2) / weight, so every run of draws is close to the stated
    proportions, and a step has them exactly if its tasks divide so.
    """
    counts = [max(0, math.floor(draw * weight / sum(weights)) - len(weights)) for weight in weights]
    for _ in range(draw + 1 - sum(counts)):
        entry = min(range(len(weights)), key=lambda index: (counts[index] + 0.5) / weights[index])
        counts[entry] += 1
    return entry, counts[entry] - 1


class MixOrder(TaskOrder):
    """Each entry goes through its own tasks, in shuffled epochs of its own."""

    def __init__(
        self, tasks: Sequence[Task], weights: Mapping[str, float], seed: int, state: Mapping[str, Any] | None
    ) -> None:
        super().__init__(tasks, seed, state)
        names = [name for name, weight in weights.items() if weight]
        self._weights = [weights[name] for name in names]
        self._orders = [
            TaskOrder([task for task in tasks if task.source == name], keyed_seed(seed, "mix", name))
            for name in names
        ]

    def task(self, draw: int) -> Task:
        entry, own_draw = turn_of(draw, self._weights)
        return self._orders[entry].task(own_draw)


class MixAgent:
    def __init__(self, agents: Mapping[Any, Agent]) -> None:
        self._agents = agents

    async def play(self, task: Task, model: EpisodeModel) -> Episode:
        return await self._agents[task.source].play(task, model)

    async def capacity(self, wanted: int) -> int:
        return min([await agent.capacity(wanted) for agent in self._agents.values()])


class MixActors:
    def __init__(self, factories: Mapping[Any, ActorFactory]) -> None:
        self._factories = factories
        self.max_turn_tokens = max(factory.max_turn_tokens for factory in factories.values())

    def new(self, task: Task, *arguments: Any, **options: Any) -> Actor:
        return self._factories[task.source].new(task, *arguments, **options)
