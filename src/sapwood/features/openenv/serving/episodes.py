"""One served episode. A `ValueError` from here is the client's mistake, and changes nothing."""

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
class Answer:
    fields: Mapping[str, Any]
    reward: float | None = None
    done: bool = False
    metadata: Mapping[str, Any] = field(default_factory=dict)


def _parts(reward: Any) -> dict[str, float]:
    parts = dict(reward) if isinstance(reward, Mapping) else {"env": reward}
    if not all(map(math.isfinite, parts.values())):
        raise RuntimeError(f"it paid {reward!r:.60}, which is not a finite number")
    return {name: float(value) for name, value in parts.items()}


class TypedEpisode(ChatEnv):
    """Observations and actions pass as they are. Of a `ChatEnv` it keeps the deadlines and the thread."""

    async def try_options(self) -> None:
        try:
            self.inner = await self._call(self._factory)
        finally:
            await self.close()

    async def begin(self, task: Task) -> Answer:
        self.inner = await self._call(self._factory)
        return self._as_answer(await self._call(partial(self.inner.reset, task)), None, False)

    async def act(self, action: BaseModel) -> Answer:
        step = await self._call(partial(self.inner.step, action.model_dump()))
        reward = sum(_parts(step.reward).values())
        if step.done:
            reward += sum(_parts(await self.outcome()).values())
        return self._as_answer(step.observation or {}, reward, step.done)

    def _as_answer(self, observation: Mapping[str, Any], reward: float | None, done: bool) -> Answer:
        fields = {key: value for key, value in observation.items() if key not in ("reward", "done")}
        metadata = fields.pop("metadata", {})
        return Answer(fields, observation.get("reward") if reward is None else reward, done, metadata)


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
    return make_call(name, call.function.arguments) if call.error is None else broken_call(call.error, name)


class _ClientActor:
    """Stands where the policy does in training. Its turns are the replies that the client sends."""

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
    """An episode of messages. The agent of training plays it, so its rewards add up to those of training."""

    def __init__(self, agent: Agent, scorer: Scorer) -> None:
        self._agent, self._scorer = agent, scorer
        self._client = _ClientActor()

    async def begin(self, task: Task) -> Answer:
        self._model = EpisodeModel(task, self._client.open, Stopwatch())
        self._playing = asyncio.create_task(self._agent.play(task, self._model))
        return Answer({"messages": await self._next_observation(), "tools": self._client.tools})

    async def act(self, reply: Reply) -> Answer:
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
                return await self._last_answer(paid_before)
        except ValueError as error:  # An environment of messages refuses no reply, so this is its own fault.
            raise RuntimeError(f"{type(error).__name__}: {error}") from error
        return Answer({"messages": observation, "tools": self._client.tools}, self._model.turns[-1].reward)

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

    async def _last_answer(self, paid_before: float) -> Answer:
        (episode,) = await self._scorer.score([self._playing.result()])
        if episode.reward is None:
            raise RuntimeError(f"the episode could not be scored: {'; '.join(episode.notes.values())}")
        fields = {"messages": episode.last_observation or [], "tools": self._client.tools}
        metadata = {"stop": episode.stop.value, "parts": dict(episode.parts)}
        return Answer(fields, episode.reward - paid_before, True, metadata)

    def _raise_failure(self, name: str) -> None:
        if failure := self._model.failures.get(name):
            raise failure.error or RuntimeError(str(failure))
