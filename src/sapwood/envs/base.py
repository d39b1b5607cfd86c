"""What an environment is: the user's `Env`, and the extra duties of one that is built in."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from sapwood.episode import Message, Task
from sapwood.errors import BadInput
from sapwood.sandbox import SandboxConfig

if TYPE_CHECKING:
    from sapwood.config.recipe import Recipe


@dataclass(frozen=True)
class Step:
    """An environment's answer to one action. A reward is a number, or a table of named numbers.

    >>> Step("Too low. Guess again.", reward=-0.1)
    Step(observation='Too low. Guess again.', reward=-0.1, done=False)
    """

    observation: Any = None
    reward: float | Mapping[str, float] = 0.0
    done: bool = False


class Env(Protocol):
    """An environment. A new one is made for each episode. Inheriting is optional, and so is `async`.

    For a language model an observation is text, a message or a list of messages, and an action is the
    model's message. Two members are optional: `tools`, a list of functions that the model may call, and
    `outcome()`, which gives a reward for the whole episode, even if a limit ended it. An environment that
    is only tools and an outcome needs no `step`.

    >>> class Guess:
    ...     def reset(self, task):
    ...         self.secret = str(task.seed % 10)
    ...         return "Guess my digit."
    ...
    ...     def step(self, action):
    ...         if action["content"].strip() == self.secret:
    ...             return Step(reward=1.0, done=True)
    ...         return Step("No. Guess again.")
    """

    async def reset(self, task: Task) -> Any:
        """Returns the first observation. None stands for the task's own prompt."""
        return None

    async def step(self, action: Any) -> Step:
        """Answers a reply that calls no tool. By default such a reply ends the episode."""
        return Step(reward={}, done=True)

    async def close(self) -> None:
        """Frees what the environment holds. It is called once, however the episode ended."""
        return


class BuiltInEnv(ABC):
    """An environment with a built-in name. One instance for each stage makes its episodes' environments."""

    source_options: ClassVar[tuple[str, ...]] = ()  # The options that may name a file or hold rows.
    sandbox = SandboxConfig()  # Replaced by the recipe's, before any episode is made.
    most_turns: int | None = None  # The turns that its longest task takes, if `check` has found that out.

    @abstractmethod
    def episode_factory(self, chat: bool) -> Callable[[], Any]:
        """Returns a function that makes one episode's environment.

        With `chat`, that environment's observations and actions are chat messages.
        """

    @abstractmethod
    def check(self, tasks: Sequence[Task]) -> None:
        """Raises BadInput for a task that it cannot play."""

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """Returns hashes of the files and code that it reads, for a resume to compare."""

    def demonstration(self, task: Task) -> list[tuple[list[Message], Message]] | None:
        """Returns each observation with the right reply to it, if these are known without playing."""
        return None

    @staticmethod
    def tasks(prompt: list[Message], options: Mapping[str, Any]) -> tuple[list[Task], dict[str, list[Task]]]:
        """Returns its own training tasks and held-out sets, for a recipe that has no data.train."""
        raise BadInput("data.train is missing: name a file of tasks")

    @classmethod
    def check_recipe(cls, recipe: "Recipe") -> None:
        """Raises ValueError if another setting does not suit this environment."""
        return

    @classmethod
    def check_rewards(cls, recipe: "Recipe", is_offline: bool) -> None:
        """Raises BadInput if the rewards cannot score its episodes.

        `is_offline` means that training reads its episodes from the rows, so only evaluation plays them.
        """
        return


def has_deadline(function: Any) -> Any:
    """Exempts an async function from `rollout.timeout`, since it has a time limit of its own.

    The usual timeout would also count any wait for its turn in a queue.
    """
    function.has_deadline = True
    return function


@dataclass(frozen=True)
class Report:
    """What an environment records about an episode, besides its reward."""

    measures: Mapping[str, float]  # Logged with the reward's parts, and never added to the reward.
    trace: Mapping[str, Any]  # For the episode's record, the viewer and the environment's own reward.


class ReportingEnv(ABC):
    """One episode of a built-in environment, which gives a `Report` when the episode ends."""

    @abstractmethod
    async def report(self) -> Report: ...
