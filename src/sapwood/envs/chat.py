"""Puts an environment for a language model together: the user's own, tools around it, and deadlines."""

import asyncio
import inspect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from sapwood.chat.calls import call_problem, unknown_tool
from sapwood.data.prompts import checked_messages
from sapwood.data.rows import as_given
from sapwood.envs.base import ReportingEnv, Step
from sapwood.envs.tools import Tool, as_text
from sapwood.episode import FailedCall, Message, Task
from sapwood.errors import BadInput, BudgetReached
from sapwood.sandbox import SandboxError
from sapwood.utils.background import DedicatedThread

_NOT_TOOLS = ("reset", "get_reward", "close")
_ERROR = "Error:"  # begins the result of a call that failed


class OneReply:
    """The environment of a recipe that names none."""

    async def reset(self, task: Task) -> None:
        return None

    async def step(self, action: Message) -> Step:
        return Step(reward={}, done=True)


class ChatEnv:
    """A reply that calls tools is answered by them. Any other goes to the user's environment.

    In a class written for TRL, `reset` takes the row's columns, every other public method is a
    tool, and `get_reward` pays for the episode.
    """

    def __init__(self, factory: Callable[[], Any], tools: Sequence[Tool], timeout: float) -> None:
        self._factory, self._timeout = factory, timeout
        self._thread = DedicatedThread()
        self._tools = {tool.name: tool for tool in tools}
        self._like_trl = False
        self.inner: Any = None
        self.tools: list[dict[str, Any]] = []
        self.stop_strings: tuple[str, ...] = ()
        self.failed_calls: list[FailedCall] = []

    async def _call(self, function: Callable[[], Any]) -> Any:
        plain = getattr(function, "func", function)
        async with asyncio.timeout(
            None if getattr(plain, "has_deadline", False) else self._timeout
        ) as deadline:
            try:
                is_async = inspect.iscoroutinefunction(function)
                result = function() if is_async else await self._thread.call(function)
                return await result if inspect.isawaitable(result) else result
            except asyncio.CancelledError:
                if deadline.expired():
                    self._thread.close()  # it is still busy, and later calls must not queue behind it
                    self._thread = DedicatedThread()
                    name = getattr(plain, "__name__", "the call")
                    raise TimeoutError(f"`{name}` took over {self._timeout:g} s (rollout.timeout)") from None
                raise

    async def reset(self, task: Task) -> list[Message]:
        kind = getattr(self._factory, "func", self._factory)
        is_async = inspect.iscoroutinefunction(getattr(kind, "reset", None))
        self.inner = inner = self._factory() if is_async else await self._call(self._factory)
        self._like_trl = follows_trl(inner)
        self.stop_strings = getattr(inner, "stop_strings", ()) if isinstance(inner, ReportingEnv) else ()
        given = task if isinstance(inner, ReportingEnv) else as_given(task)
        if self._like_trl:
            added = await self._call(partial(inner.reset, **given.columns))
            last = task.messages[-1]
            opening = None if added is None else f"{last['content']}{added}"
            methods = inspect.getmembers(type(inner), inspect.isfunction)
            own = [getattr(inner, name) for name, _ in methods if name[0] != "_" and name not in _NOT_TOOLS]
        else:
            opening = await self._call(partial(inner.reset, given))
            own = getattr(inner, "tools", [])
        self._tools |= {tool.name: tool for tool in (Tool.of(one) for one in own if callable(one))}
        # A bare schema is shown to the model, and its calls are left to `step` or the rewards.
        self.tools = [tool.schema for tool in self._tools.values()] + [
            one for one in own if not callable(one)
        ]
        self.tools = self.tools or row_tools(task)
        if isinstance(opening, str):  # replaces the task's text, after any system message and examples
            return [*task.messages[:-1], {"role": "user", "content": opening}]
        return task.messages if opening is None else _as_messages(opening)

    async def step(self, action: Message) -> Step:
        calls = action.get("tool_calls", [])
        shown = {schema["function"]["name"] for schema in self.tools} - set(self._tools)
        if calls and self._tools and not any(call["function"]["name"] in shown for call in calls):
            return await self._run_calls(calls)
        problems = [call_problem(call, self.tools) for call in calls]
        self.failed_calls += [FailedCall(problem, malformed=True) for problem in problems if problem]
        if self._like_trl or not hasattr(self.inner, "step"):
            return Step(reward={}, done=True)
        step = await self._call(partial(self.inner.step, action))
        if not isinstance(step, Step):
            raise BadInput(f"env: `step` must return a sapwood.Step (got {step!r:.60})")
        if step.observation is None and not step.done:
            raise BadInput("env: `step` gave no observation, and did not set done=True")
        if step.observation is None:
            return step
        messages = _as_messages(step.observation)
        results = [message["content"] for message in messages if message["role"] == "tool"]
        for problem, result in zip(problems, results, strict=False):
            if not problem:
                self._note_error(result, malformed=False)
        return replace(step, observation=messages)

    async def _run_calls(self, calls: Sequence[Mapping[str, Any]]) -> Step:
        """All of a reply's calls are run, even after one that ends the episode."""
        results, done = [], False
        paid: Counter[str] = Counter()
        for call in calls:
            step = await self._run(call)
            results.append({"role": "tool", "name": call["function"]["name"], "content": step.observation})
            if step.reward:
                paid.update(step.reward if isinstance(step.reward, Mapping) else {"env": step.reward})
            done |= step.done
        return Step(results, dict(paid), done)

    async def _run(self, call: Mapping[str, Any]) -> Step:
        name, run = call["function"]["name"], None
        if "error" in call or name not in self._tools:
            result = f"{_ERROR} {call.get('error') or unknown_tool(name, self.tools)}"
        else:
            try:
                run = self._tools[name].bind(call["function"]["arguments"])
                result = await self._call(run)
            except (SandboxError, BudgetReached):  # not the policy's doing
                raise
            except Exception as error:
                result = f"{_ERROR} {type(error).__name__}: {error}"
        step = result if isinstance(result, Step) else Step(as_text(result))
        text = "" if step.observation is None else as_text(step.observation)
        self._note_error(text, malformed=run is None)
        return replace(step, observation=text)

    def _note_error(self, result: str, malformed: bool) -> None:
        if result.startswith(_ERROR):
            self.failed_calls.append(FailedCall(result.removeprefix(_ERROR).strip()[:300], malformed))

    async def outcome(self) -> float | Mapping[str, float]:
        pay = getattr(self.inner, "get_reward" if self._like_trl else "outcome", None)
        return await self._call(pay) if pay else {}

    async def close(self) -> None:
        try:
            if hasattr(self.inner, "close"):
                await self._call(self.inner.close)
        finally:
            self._thread.close()


def follows_trl(env: Any) -> bool:
    """TRL's classes may have a tool called `step` too, but their `reset` takes the row as keywords."""
    if not callable(getattr(env, "reset", None)):
        raise BadInput(f"env: {getattr(env, '__name__', type(env).__name__)} has no `reset` method")
    parameters = inspect.signature(env.reset).parameters
    if hasattr(env, "get_reward") or any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
        return True
    takes_task = [name for name in parameters if name != "self"] == ["task"]
    return not (takes_task or hasattr(env, "step") or hasattr(env, "outcome"))


def row_tools(task: Task) -> list[dict[str, Any]]:
    """The schemas in a row's `tools` column."""
    listed = task.columns.get("tools") or []
    if not isinstance(listed, list) or not all(isinstance(one, dict) for one in listed):
        raise BadInput(f"{task.place}: `tools` must be a list of JSON schemas (got {listed!r:.60})")
    schemas = [one if "function" in one else {"type": "function", "function": one} for one in listed]
    if not all(isinstance(one["function"], dict) and "name" in one["function"] for one in schemas):
        raise BadInput(f"{task.place}: a schema in `tools` has no name")
    return schemas


def _as_messages(observation: Any) -> list[Message]:
    if isinstance(observation, str | int | float):
        return [{"role": "user", "content": str(observation)}]
    return checked_messages(observation if isinstance(observation, list | tuple) else [observation], "env")
