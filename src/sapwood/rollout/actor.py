"""The policy's side of a conversation: it asks the sampler for a reply to each observation."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np

from sapwood.chat.calls import Schemas
from sapwood.episode import Stop, Task, Turn

Ask = Callable[[Any], Awaitable[Any]]  # Gives one request to the sampler, and waits for its result.


@dataclass(frozen=True)
class ConversationOptions:
    """What an agent tells the policy when it opens a conversation."""

    tools: Schemas = ()
    stop_strings: tuple[str, ...] = ()


class Actor(Protocol):
    """One conversation with the policy. It keeps the history, so it is given only what is new."""

    async def act(self, observation: Any) -> tuple[Turn | None, Stop | None]:
        """Returns the next turn, or None if there is no room for one, and the reason if it is the last."""

    def look(self, observation: Any) -> np.ndarray | None:
        """Returns the state in which a further turn would begin, for a critic. It samples nothing."""


@runtime_checkable
class ScriptedActor(Protocol):
    """An actor that can also take a turn that is given to it, for demonstrations and branches."""

    def follow(
        self, observation: Any, lead: Turn | str, kept: Sequence[int]
    ) -> tuple[Turn | None, Stop | None]:
        """Acts by repeating another episode's turn, or by saying a text whose first tokens are `kept`."""

    def decisions_within(self, turn: Turn, opening: str) -> list[int]:
        """Returns the tokens of the turn that spell `opening`, the beginning of its reply."""


class ActorFactory(Protocol):
    max_turn_tokens: int  # The most action tokens that one turn can have.

    def new(self, task: Task, options: ConversationOptions, ask: Ask, seed: int, greedy: bool) -> Actor: ...
