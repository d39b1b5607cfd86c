"""The policy's side of one episode."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np

from sapwood.episode import Stop, Task, Turn

Ask = Callable[[Any], Awaitable[Any]]  # gives one request to the sampler, and waits for its reply


class Actor(Protocol):
    async def act(self, observation: Any) -> tuple[Turn | None, Stop | None]:
        """The turn, unless there was no room for one, and a reason if the episode must end with it."""

    def look(self, observation: Any) -> np.ndarray | None:
        """The state that a further turn would begin in, as the policy's critic reads it."""


@runtime_checkable
class ScriptedActor(Protocol):
    def follow(
        self, observation: Any, lead: Turn | str, kept: Sequence[int]
    ) -> tuple[Turn | None, Stop | None]:
        """As `act`, but it repeats another episode's turn, or says a given text that begins with `kept`."""

    def decisions_within(self, turn: Turn, opening: str) -> list[int]:
        """Those of the turn that wrote the opening of its reply."""


class ActorFactory(Protocol):
    decisions_per_turn: int  # at most

    def new(self, task: Task, env: Any, ask: Ask, seed: int, greedy: bool) -> Actor:
        """For an environment that has just been reset."""
