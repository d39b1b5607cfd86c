"""What an environment is."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from sapwood.episode import Task


@dataclass(frozen=True)
class Step:
    """An environment's answer to one action. A reward is a number, or numbers by name."""

    observation: Any = None
    reward: float | Mapping[str, float] = 0.0
    done: bool = False


class Env(Protocol):
    """One is made for each episode. Inheriting from it is optional, and so is `async`.

    For a language model an observation is text, a message or a list of messages, and an action is the
    model's message. Two members are optional: `tools`, a list of functions that the model may call, and
    `outcome()`, which gives a reward for the whole episode, also when a cap ended it.
    """

    async def reset(self, task: Task) -> Any:
        """The first observation. None means the task's own prompt."""
        return None

    async def step(self, action: Any) -> Step: ...

    async def close(self) -> None:
        """Called once, however the episode ended."""
        return


@dataclass(frozen=True)
class Report:
    measures: Mapping[str, float]  # logged with the reward's parts, and never added to it
    trace: Mapping[str, Any]  # series of numbers, for the episode's record and the viewer


class Reporting(ABC):
    """One of Sapwood's own environments, which has more to tell of an episode than its reward."""

    @abstractmethod
    async def report(self) -> Report: ...
