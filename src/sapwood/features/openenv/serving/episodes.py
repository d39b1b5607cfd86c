"""One served episode. A `ValueError` from here is the client's mistake, and changes nothing."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from sapwood.chat.calls import broken_call, make_call
from sapwood.chat.reading import calls_in_text
from sapwood.envs.base import ReportingEnv
from sapwood.envs.chat import ChatEnv
from sapwood.episode import Episode, Message, Stop, Task, Turn
from sapwood.rewards.scorer import Scorer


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


class ChatEpisode:
    """Its rewards add up to what the same replies would get in training."""

    def __init__(self, new_env: Callable[[], ChatEnv], scorer: Scorer, max_turns: int) -> None:
        self._env, self._scorer, self._max_turns = new_env(), scorer, max_turns
        self._turns: list[Turn] = []
        self._paid: dict[str, float] = {}
        self.close = self._env.close

    async def begin(self, task: Task) -> Answer:
        self._task, self._unseen = task, await self._env.reset(task)
        return Answer({"messages": self._unseen, "tools": self._env.tools})

    async def act(self, reply: Reply) -> Answer:
        message: Message = {"role": "assistant", "content": reply.content}
        if reply.tool_calls is not None:
            calls = [_read_call(call) for call in reply.tool_calls]
        else:
            calls = calls_in_text(reply.content, self._env.tools)
        try:
            return await self._take_turn(message | {"tool_calls": calls} if calls else message)
        except ValueError as error:  # an environment of messages refuses nothing, so this is its own fault
            raise RuntimeError(f"{type(error).__name__}: {error}") from error

    async def _take_turn(self, message: Message) -> Answer:
        before = sum(self._paid.values())
        step = await self._env.step(message)
        self._turns.append(Turn(self._unseen, message, reward=self._pay(step.reward)))
        self._unseen = step.observation
        fields = {"messages": self._unseen or [], "tools": self._env.tools}
        if not step.done and len(self._turns) < self._max_turns:
            return Answer(fields, self._turns[-1].reward)
        last = self._turns.pop()
        turns = (*self._turns, replace(last, reward=last.reward + self._pay(await self._env.outcome())))
        stop = Stop.STOP if step.done else Stop.MAX_TURNS
        episode = Episode(self._task, turns, stop, self._unseen, parts=self._paid, env=self._env.inner)
        episode = replace(episode, tools=self._env.tools, failed_calls=self._env.failed_calls)
        if isinstance(self._env.inner, ReportingEnv):
            episode = replace(episode, **vars(await self._env.inner.report()))
        (scored,) = await self._scorer.score([episode])
        if scored.reward is None:
            raise RuntimeError(f"the episode could not be scored: {'; '.join(scored.notes.values())}")
        return Answer(fields, scored.reward - before, True, {"stop": stop.value, "parts": dict(scored.parts)})

    def _pay(self, reward: Any) -> float:
        parts = _parts(reward)
        for name, value in parts.items():
            self._paid[name] = self._paid.get(name, 0.0) + value
        return sum(parts.values(), 0.0)
