"""What every reward looks like to the rest of Sapwood."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sapwood.episode import Episode, Task


@dataclass(frozen=True)
class TurnVerdict:
    credit: float  # the share of the episode's value that this turn earned
    facts: Mapping[str, Any]  # for the record: `good`, `reason`, and what else decided it


@dataclass(frozen=True)
class Verdict:
    """A value of None is unscored: the fault is ours or the grader's, and `note` says what it was."""

    value: float | None
    parts: Mapping[str, float | None] = field(default_factory=dict)  # logged as `<reward>/<part>`
    note: str = ""
    turns: Mapping[int, TurnVerdict] = field(default_factory=dict)


class Reward:
    async def score(self, episodes: Sequence[Episode]) -> list[Verdict]:
        """One verdict for each attempt of one group. Groups are scored at the same time."""
        raise NotImplementedError

    def check_task(self, task: Task) -> None:
        """Raises BadInput, naming `task.place`, for a row that could never be scored. Must be quick."""

    def reference_reply(self, task: Task) -> str | None:
        """A reply that ought to win, if the row holds one. `sapwood check` probes with it."""
        return None

    def worst_cost(self, task: Task, reply_tokens: int) -> Mapping[str, float]:
        """The most that scoring one attempt can charge to the ledger."""
        return {}

    async def close(self) -> None:
        """Ends the reward's processes and connections."""
