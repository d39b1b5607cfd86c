"""What flows through the loop. Frozen, typed, and free of torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import numpy as np

from sapwood.chat.reasoning import answer_of
from sapwood.utils.ties import differ

Message = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Task:
    """One row of data."""

    place: str  # where the row came from, such as "train.jsonl line 12"; names it in every message
    prompt: str | list[Message]
    answer: Any = None
    columns: Mapping[str, Any] = field(default_factory=dict)  # the whole row, as it was read
    seed: int = 0  # for an environment's own randomness; the attempts of one group share it

    @property
    def messages(self) -> list[Message]:
        return [{"role": "user", "content": self.prompt}] if isinstance(self.prompt, str) else self.prompt


class Stop(StrEnum):
    """Why an episode ended."""

    STOP = "stop"  # the policy or the environment finished it
    LENGTH = "length"  # one reply reached its token cap
    MAX_TURNS = "max_turns"
    CONTEXT = "context"  # no room was left for another reply
    TOOL_OUTPUT = "tool_output"  # an observation was longer than allowed
    ERROR = "error"  # the environment or the sampler failed, so the episode is unscored


def _empty() -> np.ndarray:
    return np.zeros(0)


@dataclass(frozen=True, slots=True, eq=False)
class Turn:
    """An observation, and the decisions that the policy made after seeing it."""

    observation: Any  # for a language model, the list of messages that came since its last reply
    action: Any  # for a language model, its reply as a message: a view of `decisions`
    decisions: np.ndarray = field(default_factory=_empty)  # for a language model, the sampled ids
    logprobs: np.ndarray = field(default_factory=_empty)  # the sampler's own, one for each decision
    versions: np.ndarray = field(default_factory=_empty)  # of the weights, one for each decision
    payload: Mapping[str, np.ndarray] = field(default_factory=dict)  # read only by the policy
    reward: float = 0.0  # what was paid for this turn
    given: bool = False  # a demonstration or a teacher made the decisions, so they have no log-probabilities
    verdict: Mapping[str, Any] | None = None  # what a reward made of this turn
    padding: int = 0  # how many of the last decisions come after the end of the reply
    trace: Mapping[str, Any] | None = None  # the policy's own account of the turn, for the record
    repeated: np.ndarray | None = None  # in a branch, what its original said here; only that one trains it

    @property
    def said(self) -> np.ndarray:
        if self.repeated is not None:
            return self.repeated
        return self.decisions[: len(self.decisions) - self.padding]


@dataclass(frozen=True, slots=True)
class GuidedTask(Task):
    """A task whose episode begins with given replies. The policy does the rest."""

    taken: tuple[Turn, ...] = ()  # another episode's, which come first; the replies replace the last of them
    replies: tuple[str, ...] = ()
    opening: str = ""  # the start of the replaced reply, with which the first of `replies` begins too

    @classmethod
    def of(
        cls, task: Task, replies: Sequence[str], taken: tuple[Turn, ...] = (), opening: str = ""
    ) -> "GuidedTask":
        own = (taken, tuple(replies), opening)
        return cls(task.place, task.prompt, task.answer, task.columns, task.seed, *own)


@dataclass(frozen=True, slots=True)
class FailedCall:
    error: str
    malformed: bool  # it could not be read, or did not fit the tools. Otherwise the tool itself raised


@dataclass(frozen=True, slots=True, eq=False)
class Episode:
    """One attempt at a task."""

    task: Task
    turns: tuple[Turn, ...]
    stop: Stop = Stop.STOP
    last_observation: Any = None  # what came after the last action, which the policy never saw
    reward: float | None = None  # None is unscored, which is not the same as wrong
    parts: Mapping[str, float | None] = field(default_factory=dict)  # by name, before weighting
    notes: Mapping[str, str] = field(default_factory=dict)  # by part: a verdict's reason, or an error
    env: Any = None  # the environment that was played, for rewards that ask for it; dropped once scored
    measures: Mapping[str, float] = field(default_factory=dict)  # logged, but no part of the reward
    trace: Mapping[str, Any] | None = None  # an environment's own series, for the record
    # The attempt in its group that it branched from. The turns that they share have no decisions here.
    branch_of: int | None = None
    tools: Sequence[Mapping[str, Any]] = ()  # the schemas that the policy was shown
    failed_calls: Sequence[FailedCall] = ()
    missing_rewards: Sequence[str] = ()  # the rewards that were asked, and gave no number

    @property
    def tool_calls(self) -> int:
        return sum(len(turn.action.get("tool_calls") or ()) for turn in self.turns) if self.is_text else 0

    @property
    def length(self) -> int:
        return sum(len(turn.logprobs) for turn in self.turns)

    @property
    def sampled(self) -> int:
        """How many of its decisions the policy made."""
        return sum(len(turn.logprobs) for turn in self.turns if not turn.given)

    def for_each_decision(self, by_turn: Sequence[Any]) -> np.ndarray:
        return np.repeat(by_turn, [len(turn.logprobs) for turn in self.turns])

    def result_of(self, turn: int) -> str:
        """The text with which the environment answered that turn."""
        seen = self.turns[turn + 1].observation if turn + 1 < len(self.turns) else self.last_observation
        return "\n".join(message["content"] for message in seen or ())

    @property
    def is_text(self) -> bool:
        return not self.turns or "content" in self.turns[0].action

    @property
    def reply(self) -> str:
        """The text of the policy's last message. Never the prompt, and never a tool's output."""
        return self.turns[-1].action["content"] if self.turns else ""

    @property
    def answer(self) -> str:
        """The last reply without its reasoning and calls, which is what the built-in rewards grade."""
        return answer_of(self.turns[-1].action) if self.turns else ""

    @property
    def completion(self) -> list[Message]:
        """Every message after the prompt."""
        messages = [message for turn in self.turns for message in (*turn.observation, turn.action)]
        prompt_length = len(self.turns[0].observation) if self.turns else 0
        return messages[prompt_length:] + list(self.last_observation or ())


@dataclass(frozen=True, slots=True, eq=False)
class Group:
    """The attempts at one draw of a task, which are compared with each other and with no others."""

    episodes: tuple[Episode, ...]

    @property
    def has_signal(self) -> bool:
        return differ(episode.reward for episode in self.episodes)
