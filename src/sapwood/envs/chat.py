"""Wraps a user's environment for a language model, adding tool calls and a timeout on each call."""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from sapwood.chat.calls import call_problem, unknown_tool
from sapwood.data.prompts import checked_messages
from sapwood.data.row_tools import row_tools
from sapwood.data.rows import with_original_text
from sapwood.envs.base import ReportingEnv, Step
from sapwood.envs.tools import Tool, as_text
from sapwood.episode import FailedCall, Message, Task
from sapwood.errors import BadInput, BudgetReached
from sapwood.sandbox import SandboxError
from sapwood.utils.background import DedicatedThread
from sapwood.utils.user_calls import call_user, unwrap
from sapwood.utils.user_loop import CallTimeoutError

_TRL_RESERVED_METHODS = ("reset", "get_reward", "close")
_ERROR_PREFIX = "Error:"  # A tool result that begins with this counts as a failed call.


class SingleTurnEnv:
    """The environment of a recipe that names none."""

    async def reset(self, task: Task) -> None:
        return None

    async def step(self, action: Message) -> Step:
        return Step(reward={}, done=True)


class ChatEnv:
    """Plays one episode: it runs the tools that a reply calls, and gives other replies to the environment.

    `factory` makes the user's environment. In a class written for TRL, `reset` takes the row's columns,
    `get_reward` returns the episode's reward, and every other public method except `close` is a tool.
    """

    def __init__(self, factory: Callable[[], Any], tools: Sequence[Tool], timeout: float) -> None:
        self._factory = factory
        self._timeout = timeout
        self._thread = DedicatedThread()
        self._tools = {tool.name: tool for tool in tools}
        self._is_trl_style = False
        self.inner: Any = None  # The user's environment, once `reset` has made it.
        self.tools: list[dict[str, Any]] = []  # The schemas that the model is shown.
        self.stop_strings: tuple[str, ...] = ()
        self.failed_calls: list[FailedCall] = []

    async def _call(self, function: Callable[[], Any], on_event_loop: bool = False) -> Any:
        """Calls the user's code under the timeout. Synchronous code runs on this episode's own thread."""
        if getattr(unwrap(function), "has_deadline", False):  # It is async, and has a time limit of its own.
            return await function()
        try:
            return await call_user(function, self._timeout, self._thread, on_event_loop)
        except CallTimeoutError:
            self._thread.close()  # It may still be busy, and later calls must not queue behind it.
            self._thread = DedicatedThread()
            name = getattr(unwrap(function), "__name__", "the call")
            raise TimeoutError(f"`{name}` took over {self._timeout:g} s (rollout.timeout)") from None

    async def reset(self, task: Task) -> list[Message]:
        """Makes and resets the user's environment, collects its tools, and returns the first messages."""
        # An async environment is made on its event loop, since it may open a session there.
        is_async = inspect.iscoroutinefunction(getattr(unwrap(self._factory), "reset", None))
        self.inner = inner = await self._call(self._factory, on_event_loop=is_async)
        self._is_trl_style = follows_trl(inner)
        self.stop_strings = getattr(inner, "stop_strings", ()) if isinstance(inner, ReportingEnv) else ()
        env_task = task if isinstance(inner, ReportingEnv) else with_original_text(task)
        if self._is_trl_style:
            # As in TRL, what `reset` returns is appended to the prompt.
            suffix = await self._call(partial(inner.reset, **env_task.columns))
            last = task.messages[-1]
            observation = None if suffix is None else f"{last['content']}{suffix}"
            env_tools = [
                getattr(inner, name)
                for name, _ in inspect.getmembers(type(inner), inspect.isfunction)
                if not name.startswith("_") and name not in _TRL_RESERVED_METHODS
            ]
        else:
            observation = await self._call(partial(inner.reset, env_task))
            env_tools = getattr(inner, "tools", [])

        runnable_tools = [Tool.of(tool) for tool in env_tools if callable(tool)]
        self._tools |= {tool.name: tool for tool in runnable_tools}
        # A bare schema is shown to the model, and its calls are left to `step` or the rewards.
        bare_schemas = [tool for tool in env_tools if not callable(tool)]
        self.tools = [tool.schema for tool in self._tools.values()] + bare_schemas
        if not self.tools:
            self.tools = row_tools(task)

        if isinstance(observation, str):  # It replaces the task's text, but not the messages before that.
            return [*task.messages[:-1], {"role": "user", "content": observation}]
        return task.messages if observation is None else _as_messages(observation)

    async def step(self, action: Message) -> Step:
        """Answers a reply with the results of its tool calls, or else with the environment's `step`."""
        calls = action.get("tool_calls", [])
        bare_schema_names = {schema["function"]["name"] for schema in self.tools} - set(self._tools)
        calls_bare_schema = any(call["function"]["name"] in bare_schema_names for call in calls)
        if calls and self._tools and not calls_bare_schema:
            return await self._run_tool_calls(calls)
        problems = [call_problem(call, self.tools) for call in calls]
        self.failed_calls += [FailedCall(problem, malformed=True) for problem in problems if problem]
        if self._is_trl_style or not hasattr(self.inner, "step"):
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
                self._record_if_error(result, malformed=False)
        return replace(step, observation=messages)

    async def _run_tool_calls(self, calls: Sequence[Mapping[str, Any]]) -> Step:
        """Runs all of a reply's tool calls in order, even those after a call that ends the episode."""
        results, done = [], False
        rewards: Counter[str] = Counter()
        for call in calls:
            step = await self._run_tool_call(call)
            results.append({"role": "tool", "name": call["function"]["name"], "content": step.observation})
            if step.reward:
                rewards.update(step.reward if isinstance(step.reward, Mapping) else {"env": step.reward})
            done |= step.done
        return Step(results, dict(rewards), done)

    async def _run_tool_call(self, call: Mapping[str, Any]) -> Step:
        """Runs one tool call. An error becomes the call's result, so that the model can read it."""
        name = call["function"]["name"]
        bound_tool = None  # It stays None if the call is malformed.
        if "error" in call or name not in self._tools:
            result = f"{_ERROR_PREFIX} {call.get('error') or unknown_tool(name, self.tools)}"
        else:
            try:
                bound_tool = self._tools[name].bind(call["function"]["arguments"])
                result = await self._call(bound_tool)
            except (SandboxError, BudgetReached):  # These are not the policy's fault.
                raise
            except Exception as error:
                result = f"{_ERROR_PREFIX} {type(error).__name__}: {error}"
        step = result if isinstance(result, Step) else Step(as_text(result))
        text = "" if step.observation is None else as_text(step.observation)
        self._record_if_error(text, malformed=bound_tool is None)
        return replace(step, observation=text)

    def _record_if_error(self, result: str, malformed: bool) -> None:
        if result.startswith(_ERROR_PREFIX):
            self.failed_calls.append(FailedCall(result.removeprefix(_ERROR_PREFIX).strip()[:300], malformed))

    async def outcome(self) -> float | Mapping[str, float]:
        """Returns the reward that the environment gives for the whole episode, if it gives one."""
        get_reward = getattr(self.inner, "get_reward" if self._is_trl_style else "outcome", None)
        return await self._call(get_reward) if get_reward else {}

    async def close(self) -> None:
        try:
            if hasattr(self.inner, "close"):
                await self._call(self.inner.close)
        finally:
            self._thread.close()


def follows_trl(env: Any) -> bool:
    """Returns whether an environment has TRL's interface rather than Sapwood's.

    A `step` method does not settle it, because a TRL class may have a tool of that name. What marks a TRL
    class is `get_reward`, or a `reset` that takes the row's columns as keyword arguments.
    """
    if not callable(getattr(env, "reset", None)):
        raise BadInput(f"env: {getattr(env, '__name__', type(env).__name__)} has no `reset` method")
    parameters = inspect.signature(env.reset).parameters
    takes_keywords = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if hasattr(env, "get_reward") or takes_keywords:
        return True
    takes_task = [name for name in parameters if name != "self"] == ["task"]
    return not (takes_task or hasattr(env, "step") or hasattr(env, "outcome"))


def _as_messages(observation: Any) -> list[Message]:
    if isinstance(observation, str | int | float):
        return [{"role": "user", "content": str(observation)}]
    return checked_messages(observation if isinstance(observation, list | tuple) else [observation], "env")
