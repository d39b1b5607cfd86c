"""The one way to play an episode: an `Agent` is handed a task and a model, and calls the model as it likes.

The agent decides what the model sees and when the episode ends. The model records each turn with the tokens
that were sampled, so an agent cannot get wrong what is trained.
"""

import math
import traceback
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from sapwood.episode import Episode, GuidedTask, Stop, Task, Turn
from sapwood.rollout.actor import Actor, ConversationOptions, ScriptedActor
from sapwood.utils.stopwatch import Stopwatch
from sapwood.utils.text import redact, shortened, shortened_messages

NOT_FINITE_SAMPLE = "the sampler gave a log-probability that is not finite"
_MAX_NOTE_CHARACTERS = 5_000
# Rewards may read an observation that came too late for the model, but a step must not hold gigabytes.
_MAX_UNSEEN_CHARACTERS = 1_000_000


class Unscorable(Exception):
    """The episode went wrong through no fault of the policy, so it gets no reward."""

    def __init__(self, cause: str | Exception) -> None:
        self.error = (
            cause if isinstance(cause, Exception) else None
        )  # What the user's code raised, if it did.
        if isinstance(cause, Exception):
            cause = redact(
                shortened("".join(traceback.format_exception(cause, limit=-4)), _MAX_NOTE_CHARACTERS)
            )
        super().__init__(cause)


class ModelReply(NamedTuple):
    action: Any  # None if there was no room for a reply.
    stop: Stop | None  # Set if a limit was reached, after which the conversation cannot continue.


@dataclass(frozen=True)
class Sampling:
    """One episode's way to the sampler, for an agent whose episode is more than one conversation."""

    ask: Callable[[Sequence[Any]], Awaitable[list[Any]]]  # Samples several requests in one batch.
    # If episodes advance together, it waits until every other one waits for the model too, and returns True.
    wait_for_others: Callable[[], Awaitable[bool]]
    seed: int
    temperature: float


class EpisodeModel:
    """The policy as one episode sees it. It records the turns and the rewards, and builds the `Episode`."""

    def __init__(
        self,
        task: Task,
        new_actor: Callable[[ConversationOptions], Actor],
        tool_timer: Stopwatch,
        sampling: Sampling | None = None,
    ) -> None:
        self.sampling = sampling
        self._task, self._new_actor = task, new_actor
        self._actor: Actor
        self.tool_timer = tool_timer  # The agent runs it while it waits for a tool or an environment.
        self.turns: list[Turn] = []
        self.rewards: dict[str, float] = {}  # What the agent has paid so far, by name.
        self.failures: dict[str, Unscorable] = {}  # These become the episode's notes.

    def open(self, options: ConversationOptions) -> None:
        """Begins a conversation, which `reply` then continues."""
        self._actor = self._new_actor(options)

    async def reply(self, observation: Any) -> ModelReply:
        """Shows the model what is new since its last reply, and returns and records its action."""
        turn, stop = self._given_turn(observation) or await self._actor.act(observation)
        if turn is None:
            if not self.turns:
                raise Unscorable("the first observation leaves no room in the context for a reply")
            return ModelReply(None, stop)
        self.record(turn)
        return ModelReply(turn.action, stop)

    def record(self, turn: Turn) -> None:
        self.turns.append(turn)
        if not np.isfinite(turn.logprobs).all():
            raise Unscorable(NOT_FINITE_SAMPLE)

    def pay(self, reward: Any) -> None:
        """Adds a number, or a table of named numbers, to the reward of the last turn."""
        for name, value in (reward if isinstance(reward, Mapping) else {"env": reward}).items():
            if not isinstance(value, int | float | np.number | np.bool_) or not math.isfinite(value):
                raise Unscorable(f"the environment paid {value!r:.60}, which is not a finite number")
            self.rewards[name] = self.rewards.get(name, 0.0) + float(value)
            self.turns[-1] = replace(self.turns[-1], reward=self.turns[-1].reward + float(value))

    def truncate(self, observation: Any) -> None:
        """Records the state that a limit kept the model from acting in, so that a critic can bootstrap."""
        state = self._actor.look(observation)
        if state is not None:
            self.turns[-1] = replace(self.turns[-1], payload={**self.turns[-1].payload, "after": state})

    def episode(self, stop: Stop, last_observation: Any = None, **fields: Any) -> Episode:
        """Returns what was played. `fields` are the further fields of `Episode` that the agent knows."""
        notes = {name: str(failure) for name, failure in self.failures.items()}
        unseen = shortened_messages(last_observation, _MAX_UNSEEN_CHARACTERS)
        return Episode(self._task, tuple(self.turns), stop, unseen, parts=self.rewards, notes=notes, **fields)

    def _given_turn(self, observation: Any) -> tuple[Turn | None, Stop | None] | None:
        """Takes the next turn without sampling, if the task prescribes it."""
        task, index = self._task, len(self.turns)
        if not isinstance(task, GuidedTask):
            return None
        if index < len(task.taken) and task.taken[index].observation != observation:
            raise Unscorable("the environment did not answer the turns of this branch as it had before")
        prescribed: list[Turn | str] = [*task.taken[:-1], *task.replies]
        if index >= len(prescribed):
            return None
        assert isinstance(self._actor, ScriptedActor)
        is_branch_point = index == len(task.taken) - 1
        kept = self._actor.decisions_within(task.taken[-1], task.opening) if is_branch_point else []
        return self._actor.follow(observation, prescribed[index], kept)


class Agent(Protocol):
    """Plays episodes. One agent serves a whole stage, so `play` runs many times concurrently."""

    async def play(self, task: Task, model: EpisodeModel) -> Episode: ...

    async def capacity(self, wanted: int) -> int:
        """Returns how many episodes, up to `wanted`, it can play at once."""
