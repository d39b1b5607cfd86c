"""Plays one episode for a client of the server.

A `ValueError` from an episode means that the client made a mistake, and that the episode is unchanged.
"""

import asyncio
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from sapwood.chat.calls import Schemas, broken_call, make_call
from sapwood.chat.reading import calls_in_text
from sapwood.envs.chat import ChatEnv
from sapwood.episode import Message, Task, Turn
from sapwood.rewards.scorer import Scorer
from sapwood.rollout.actor import ConversationOptions
from sapwood.rollout.agent import Agent, EpisodeModel
from sapwood.utils.stopwatch import Stopwatch


@dataclass(frozen=True)
class ServedStep:
    """What the client gets from a reset or a step. `fields` holds the observation."""

    fields: Mapping[str, Any]
    reward: float | None = None
    done: bool = False
    metadata: Mapping[str, Any] = field(default_factory=dict)


def _reward_parts(reward: Any) -> dict[str, float]:
    """Returns a reward as a table of named numbers. Raises RuntimeError if one is not finite."""
    parts = dict(reward) if isinstance(reward, Mapping) else {"env": reward}
    if not all(map(math.isfinite, parts.values())):
        raise RuntimeError(f"it paid {reward!r:.60}, which is not a finite number")
    return {name: float(value) for name, value in parts.items()}


class TypedEpisode(ChatEnv):
    """An episode of an environment that declares its own `Action` and `Observation` models.

    Actions and observations pass through unchanged. It inherits from `ChatEnv` only to call the environment
    with the same timeouts and threading.
    """

    async def try_options(self) -> None:
        """Makes and closes one environment, so that bad `env_options` fail before the server starts."""
        try:
            self.inner = await self._call(self._factory)
        finally:
            await self.close()

    async def begin(self, task: Task) -> ServedStep:
        self.inner = await self._call(self._factory)
        observation = await self._call(partial(self.inner.reset, task))
        return self._result(observation, reward=None, done=False)

    async def act(self, action: BaseModel) -> ServedStep:
        step = await self._call(partial(self.inner.step, action.model_dump()))
        reward = sum(_reward_parts(step.reward).values())
        if step.done:
            reward += sum(_reward_parts(await self.outcome()).values())
        return self._result(step.observation or {}, reward, step.done)

    def _result(self, observation: Mapping[str, Any], reward: float | None, done: bool) -> ServedStep:
        fields = {key: value for key, value in observation.items() if key not in ("reward", "done")}
        metadata = fields.pop("metadata", {})
        if reward is None:
            reward = observation.get("reward")
        return ServedStep(fields, reward, done, metadata)


# The names and docstrings of the next four models are published in the server's JSON schemas.
class _Function(BaseModel):
    name: str
    arguments: dict[str, Any] | str = Field({}, description="An object, or its JSON.")


class _Call(BaseModel):
    type: Literal["function"] = "function"
    function: _Function
    error: str | None = Field(None, description="Why the model's call could not be read.")


class Reply(BaseModel):
    """The model's message."""

    model_config = ConfigDict(extra="forbid")

    content: str = ""
    tool_calls: list[_Call] | None = Field(None, max_length=64, description="If null, read from tags.")


class Messages(BaseModel):
    messages: list[Message] = Field(description="Those since the model's last reply.")
    tools: list[dict[str, Any]] = Field(description="The schemas of what the model may call.")
    done: bool
    reward: float | None
    metadata: dict[str, Any] = Field(description="At the end: `stop`, and the reward's `parts`.")


def _read_call(call: _Call) -> dict[str, Any]:
    name = call.function.name
    if call.error is not None:
        return broken_call(call.error, name)
    return make_call(name, call.function.arguments)


class _ClientActor:
    """An actor that takes the policy's place, and whose turns are the replies that the client sends."""

    def __init__(self) -> None:
        self.tools: Schemas = ()
        self.observations: asyncio.Queue[list[Message]] = asyncio.Queue()
        self.replies: asyncio.Queue[Message] = asyncio.Queue()

    def open(self, options: ConversationOptions) -> Self:
        self.tools = options.tools
        return self

    async def act(self, observation: list[Message]) -> tuple[Turn, None]:
        self.observations.put_nowait(observation)
        return Turn(observation, await self.replies.get()), None

    def look(self, observation: Any) -> None:
        return None


class ChatEpisode:
    """An episode in which the client exchanges chat messages with the environment.

    The agent that is used in training plays it, so its rewards add up to what training would pay.
    """

    def __init__(self, agent: Agent, scorer: Scorer) -> None:
        self._agent, self._scorer = agent, scorer
        self._client = _ClientActor()

    async def begin(self, task: Task) -> ServedStep:
        """Starts the agent in the background, and returns its first observation."""
        self._model = EpisodeModel(task, self._client.open, Stopwatch())
        self._playing = asyncio.create_task(self._agent.play(task, self._model))
        return ServedStep({"messages": await self._next_observation(), "tools": self._client.tools})

    async def act(self, reply: Reply) -> ServedStep:
        """Hands the client's reply to the agent, and returns the next observation or the final result."""
        message: Message = {"role": "assistant", "content": reply.content}
        if reply.tool_calls is not None:
            calls = [_read_call(call) for call in reply.tool_calls]
        else:
            calls = calls_in_text(reply.content, self._client.tools)
        paid_before = sum(self._model.rewards.values())
        self._client.replies.put_nowait(message | {"tool_calls": calls} if calls else message)
        try:
            observation = await self._next_observation()
            if observation is None:
                return await self._final_result(paid_before)
        except ValueError as error:  # Any reply is a valid action here, so the client is not at fault.
            raise RuntimeError(f"{type(error).__name__}: {error}") from error
        fields = {"messages": observation, "tools": self._client.tools}
        return ServedStep(fields, self._model.turns[-1].reward)

    async def close(self) -> None:
        self._playing.cancel()
        await asyncio.wait([self._playing])  # The agent closes the environment as it ends.
        self._raise_failure("close")

    async def _next_observation(self) -> list[Message] | None:
        """Waits until the agent wants a reply. Returns None if the episode has ended instead."""
        observation = asyncio.create_task(self._client.observations.get())
        try:
            await asyncio.wait([observation, self._playing], return_when=asyncio.FIRST_COMPLETED)
        finally:
            observation.cancel()
        if not self._playing.done():
            return observation.result()
        self._playing.result()  # This raises if the agent did.
        self._raise_failure("error")
        return None

    async def _final_result(self, paid_before: float) -> ServedStep:
        """Scores the finished episode, and pays the part of its reward that earlier steps did not."""
        (episode,) = await self._scorer.score([self._playing.result()])
        if episode.reward is None:
            raise RuntimeError(f"the episode could not be scored: {'; '.join(episode.notes.values())}")
        fields = {"messages": episode.last_observation or [], "tools": self._client.tools}
        metadata = {"stop": episode.stop.value, "parts": dict(episode.parts)}
        return ServedStep(fields, episode.reward - paid_before, True, metadata)

    def _raise_failure(self, name: str) -> None:
        """Raises the failure that the agent recorded under this name, if there is one."""
        if failure := self._model.failures.get(name):
            raise failure.error or RuntimeError(str(failure))
