"""The data that flows through the loop: tasks, turns, episodes and groups. None of it needs torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from typing import Any

import numpy as np

from sapwood.chat.reasoning import answer_of
from sapwood.utils.ties import differ

Message = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Task:
    """One row of data, as an environment or a reward receives it.

    >>> task = Task("train.jsonl line 12", "What is 2 + 3?", answer="5")
    >>> task.messages
    [{'role': 'user', 'content': 'What is 2 + 3?'}]
    """

    place: str  # Where the row came from. Every message about the row names it.
    prompt: str | list[Message]
    answer: Any = None
    columns: Mapping[str, Any] = field(default_factory=dict)  # The whole row, as it was read.
    seed: int = 0  # For an environment's own randomness. The episodes of one group share it.
    source: str | None = field(default=None, kw_only=True)  # The name of its entry of `[[mix]]`, if any.

    @property
    def messages(self) -> list[Message]:
        return [{"role": "user", "content": self.prompt}] if isinstance(self.prompt, str) else self.prompt


class EpisodeOrigin(Enum):
    """Where the episodes that a stage trains on come from."""

    ROLLOUTS = auto()  # The policy plays them.
    SCRIPTS = auto()  # As ROLLOUTS, but a row with a `demonstration` is played once, with those replies.
    DEMONSTRATIONS = auto()  # Each row holds a whole episode, and nothing is played.
    PAIRS = auto()  # Each row holds a chosen and a rejected episode, and nothing is played.

    @property
    def is_offline(self) -> bool:
        return self in (EpisodeOrigin.DEMONSTRATIONS, EpisodeOrigin.PAIRS)


class Stop(StrEnum):
    """Why an episode ended."""

    STOP = "stop"  # The policy or the environment finished it.
    LENGTH = "length"  # One reply reached rollout.max_tokens.
    MAX_TURNS = "max_turns"
    CONTEXT = "context"  # No room was left for another reply.
    TOOL_OUTPUT = "tool_output"  # An observation was longer than rollout.max_tool_tokens.
    ERROR = "error"  # The environment or the sampler failed, so the episode is unscored.


def _empty() -> np.ndarray:
    return np.zeros(0)


@dataclass(frozen=True, slots=True)
class Link:
    """A turn's place in the episode of an outside agent, whose turns form a tree."""

    continues: int | None  # The index of the turn whose sampled tokens it follows. None if it began afresh.
    cause: str | None = None  # Why it does not simply add to an earlier conversation.
    tools: Sequence[Mapping[str, Any]] = field(default=(), compare=False)  # The schemas that it was shown.


@dataclass(frozen=True, slots=True, eq=False)
class Turn:
    """One observation, and the policy's action in response.

    An action is made of `decisions`, the units that have a log-probability and are trained. For a language
    model these are the sampled token ids, and the code also calls them action tokens.
    """

    observation: Any  # For a language model, the list of messages that came since its last reply.
    action: Any  # For a language model, its reply as a message, decoded from `decisions`.
    # Each of its `tool_calls` is {"type": "function", "function": {"name": ..., "arguments": {...}}},
    # with an `error` as well if it could not be read.
    decisions: np.ndarray = field(default_factory=_empty)
    logprobs: np.ndarray = field(default_factory=_empty)  # From the sampler, one for each decision.
    versions: np.ndarray = field(default_factory=_empty)  # The step of the weights behind each decision.
    payload: Mapping[str, np.ndarray] = field(default_factory=dict)  # What the policy needs to score it.
    reward: float = 0.0  # The part of the episode's reward that this turn earned.
    given: bool = False  # A demonstration or a teacher chose the decisions, so `logprobs` are zeros.
    verdict: Mapping[str, Any] | None = None  # What a reward said about this turn.
    padding: int = 0  # How many of the last decisions come after the end of the reply.
    trace: Mapping[str, Any] | None = None  # Fields that the policy adds to the turn's record.
    repeated: np.ndarray | None = None  # In a branch, the original's tokens here. Only it trains them.
    link: Link | None = None  # Without one, the turn continues the turn before it.

    @property
    def said(self) -> np.ndarray:
        """The tokens of the reply, without padding."""
        if self.repeated is not None:
            return self.repeated
        return self.decisions[: len(self.decisions) - self.padding]


@dataclass(frozen=True, slots=True)
class GuidedTask(Task):
    """A task whose episode begins with given replies. The policy plays the rest.

    For a branch, `taken` is the original's turns up to the branching point. All but the last of them are
    repeated, and `replies` replace the last.
    """

    taken: tuple[Turn, ...] = ()
    replies: tuple[str, ...] = ()
    opening: str = ""  # Text with which both the replaced reply and its replacement begin.

    @classmethod
    def of(
        cls, task: Task, replies: Sequence[str], taken: tuple[Turn, ...] = (), opening: str = ""
    ) -> "GuidedTask":
        row = (task.place, task.prompt, task.answer, task.columns, task.seed)
        return cls(*row, taken, tuple(replies), opening, source=task.source)


@dataclass(frozen=True, slots=True)
class FailedCall:
    """A tool call that gave an error."""

    error: str
    malformed: bool  # True if the call could not be read or did not fit the tools. False if the tool raised.


@dataclass(frozen=True, slots=True)
class AgentResult:
    """What rewards read in place of the turns, if an outside agent played the episode."""

    messages: list[Message]  # The conversation that ends with the model's last reply.
    prompt_length: int  # How many of those come before the model's first reply.
    answer: str | None  # The text that the agent returned, if it returned one.

    @property
    def completion(self) -> list[Message]:
        """The messages after the prompt, with the agent's answer as the last reply."""
        messages = self.messages[self.prompt_length :]
        if self.answer is None:
            return messages
        kept = messages if messages[-1].get("tool_calls") else messages[:-1]
        return [*kept, {"role": "assistant", "content": self.answer}]


@dataclass(frozen=True, slots=True, eq=False)
class Episode:
    """One rollout: everything that happened when the policy played a task once."""

    task: Task
    turns: tuple[Turn, ...]
    stop: Stop = Stop.STOP
    last_observation: Any = None  # What came after the last action. The policy never saw it.
    reward: float | None = None  # None means unscored, which is not the same as wrong.
    parts: Mapping[str, float | None] = field(default_factory=dict)  # Each reward's value, unweighted.
    notes: Mapping[str, str] = field(default_factory=dict)  # Each reward's reason for its value, or error.
    env: Any = None  # The environment that was played, for rewards that read it. Dropped once scored.
    measures: Mapping[str, float] = field(default_factory=dict)  # Logged, but not part of the reward.
    trace: Mapping[str, Any] | None = None  # The environment's own account of the episode.
    branch_of: int | None = None  # The index in its group of the episode from which this one branched.
    tools: Sequence[Mapping[str, Any]] = ()  # The schemas that the policy was shown.
    failed_calls: Sequence[FailedCall] = ()
    missing_rewards: Sequence[str] = ()  # The rewards that were asked and gave no number.
    env_parts: Sequence[str] = ()  # Those of `parts` that the environment or a tool paid, once it is scored.
    agent: AgentResult | None = None

    @property
    def tool_call_count(self) -> int:
        return sum(len(turn.action.get("tool_calls") or ()) for turn in self.turns) if self.is_text else 0

    @property
    def length(self) -> int:
        """The number of action tokens, whether sampled or given."""
        return sum(len(turn.logprobs) for turn in self.turns)

    @property
    def sampled(self) -> int:
        """The number of action tokens that the policy sampled."""
        return sum(len(turn.logprobs) for turn in self.turns if not turn.given)

    @property
    def shared_turns(self) -> int:
        """The number of turns that a branch repeats from its original. They have no action tokens here."""
        return sum(len(turn.decisions) == 0 for turn in self.turns)

    def for_each_decision(self, by_turn: Sequence[Any]) -> np.ndarray:
        """Turns one value for each turn into one value for each action token."""
        return np.repeat(by_turn, [len(turn.logprobs) for turn in self.turns])

    def result_of(self, turn: int) -> str:
        """Returns the text with which the environment answered that turn."""
        seen = self.turns[turn + 1].observation if turn + 1 < len(self.turns) else self.last_observation
        return "\n".join(message["content"] for message in seen or ())

    @property
    def is_text(self) -> bool:
        """Whether the actions are a language model's messages."""
        return not self.turns or "content" in self.turns[0].action

    @property
    def reply(self) -> str:
        """The text of the policy's last message. It is never the prompt, and never a tool's output."""
        if self.agent and self.agent.answer is not None:
            return self.agent.answer
        return self.turns[-1].action["content"] if self.turns else ""

    @property
    def answer(self) -> str:
        """The last reply without its reasoning and tool calls, which is what the built-in rewards grade."""
        if self.agent and self.agent.answer is not None:
            return answer_of({"content": self.agent.answer})
        return answer_of(self.turns[-1].action) if self.turns else ""

    @property
    def completion(self) -> list[Message]:
        """Every message after the prompt."""
        if self.agent:
            return self.agent.completion
        messages = [message for turn in self.turns for message in (*turn.observation, turn.action)]
        prompt_length = len(self.turns[0].observation) if self.turns else 0
        return messages[prompt_length:] + list(self.last_observation or ())

    @property
    def messages(self) -> list[Message]:
        """The whole conversation. An outside agent may have written its own prompt."""
        prompt = self.agent.messages[: self.agent.prompt_length] if self.agent else self.task.messages
        return [*prompt, *self.completion]


@dataclass(frozen=True, slots=True, eq=False)
class Group:
    """The episodes of one draw of a task. Their rewards are compared with each other and with no others."""

    episodes: tuple[Episode, ...]

    @property
    def has_signal(self) -> bool:
        """Whether the rewards differ, without which a group teaches nothing."""
        return differ(episode.reward for episode in self.episodes)
