"""What every reward looks like to the rest of Sapwood.

To add a built-in reward, subclass `Reward` and list the class in `PROVIDES` in this package's `__init__.py`.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Self

from sapwood.episode import Episode, Task
from sapwood.settings import Config

if TYPE_CHECKING:
    from sapwood.protocols import Metrics
    from sapwood.runs.ledger import Ledger
    from sapwood.sandbox import SandboxConfig


@dataclass(frozen=True)
class TurnVerdict:
    """A reward's opinion of one turn of an episode."""

    credit: float  # This turn's share of `Verdict.value`, before the reward's weight.
    facts: Mapping[str, Any]  # For the episode's record: `good`, `reason`, and whatever else decided it.


@dataclass(frozen=True)
class Verdict:
    """One reward's score for one episode.

    A value of None leaves the episode unscored. That is for a fault of the grader, which `note` describes,
    and never for a wrong answer.
    """

    value: float | None
    parts: Mapping[str, float | None] = field(default_factory=dict)  # Logged as `<reward>/<part>`.
    note: str = ""
    turns: Mapping[int, TurnVerdict] = field(default_factory=dict)  # By the turn's index.


@dataclass(frozen=True)
class RewardContext:
    """What a reward may need from the run, besides its own options."""

    sandbox: "SandboxConfig"
    ledger: "Ledger"
    max_turns: int
    weight: float = 1.0


class Reward:
    """The base class of rewards. A subclass must define `score`."""

    config_class: ClassVar[type[Config]] = Config  # Its options in the recipe.
    needs_env: ClassVar[str | None] = None  # The built-in environment without which it cannot score.
    uses_ledger: ClassVar[bool] = (
        False  # It may spend a budget, so it runs in the launcher, never on a worker.
    )
    value_range: tuple[float, float] | None = None  # Its lowest and highest value, before its weight.
    identity: Any = None  # What decides its scores, as JSON, if that is more than its options.

    @classmethod
    def build(cls, config: Any, context: RewardContext) -> Self:
        """Makes the reward from its options. Override this to take something from `context` as well."""
        return cls(config)  # type: ignore[call-arg]

    async def score(self, episodes: Sequence[Episode]) -> list[Verdict]:
        """Returns a verdict for each episode of one group. Several groups are scored concurrently."""
        raise NotImplementedError

    def has_reference(self, task: Task) -> bool | None:
        """Whether the row holds what this reward grades against. None if it needs no such thing.

        If this is False, the reward skips the row, provided that it is True for another reward.
        """
        return None

    def check_task(self, task: Task) -> None:
        """Raises BadInput, naming `task.place`, for a row that could never be scored. It must be quick."""

    async def prepare(self, tasks: Sequence[Task]) -> None:
        """Runs any slow checks of the rows, such as those that start a subprocess, before training."""

    def reference_reply(self, task: Task) -> str | None:
        """Returns a reply that ought to score best, if the row holds one. `sapwood check` tries it."""
        return None

    def accepts_silence(self, task: Task) -> bool:
        """Whether an empty reply is right for this row, so that `sapwood check` should try another."""
        return False

    def worst_cost(self, task: Task, reply_tokens: int) -> Mapping[str, float]:
        """Returns the most that scoring one episode can charge to the ledger."""
        return {}

    def warnings(self, recent: Sequence["Metrics"]) -> Iterator[tuple[str, str]]:
        """Yields a kind and a message for each problem that the latest steps' metrics show."""
        return iter(())

    async def close(self) -> None:
        """Ends the reward's processes and connections."""
