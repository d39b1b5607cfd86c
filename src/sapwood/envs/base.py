"""What an environment is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from sapwood.episode import Message, Task
from sapwood.errors import BadInput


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
    `outcome()`, which gives a reward for the whole episode, also when a cap ended it. An environment that
    is only tools and an outcome needs no `step`.
    """

    async def reset(self, task: Task) -> Any:
        """The first observation. None means the task's own prompt."""
        return None

    async def step(self, action: Any) -> Step:
        """The answer to a reply that calls no tool. By default such a reply ends the episode."""
        return Step(reward={}, done=True)

    async def close(self) -> None:
        """Called once, however the episode ended."""
        return


@dataclass(frozen=True)
class Report:
    measures: Mapping[str, float]  # logged with the reward's parts, and never added to it
    trace: Mapping[str, Any]  # series of numbers, for the episode's record and the viewer


class BuiltInEnv(ABC):
    """An environment that a recipe names by a word. Made from `env_options`, which it checks."""

    most_turns: int | None = None  # that one of its tasks takes, if `check` can tell

    @abstractmethod
    def maker(self, chat: bool) -> Callable[[], Any]:
        """Of the environment for one episode; with `chat`, for a language model."""

    @abstractmethod
    def check(self, tasks: Sequence[Task]) -> None: ...

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """Hashes of the files that it reads."""

    def demonstration(self, task: Task) -> list[tuple[list[Message], Message]] | None:
        """Each observation with the right reply, if it knows them without playing."""
        return None

    @staticmethod
    def tasks(prompt: list[Message]) -> tuple[list[Task], list[Task]]:
        """Its own, for training and held out."""
        raise BadInput("data.train is missing: name a file of tasks")


class ReportingEnv(ABC):
    """One of Sapwood's own environments, which has more to tell of an episode than its reward."""

    @abstractmethod
    async def report(self) -> Report: ...
