"""Presents the optimizer environment to a language model, which acts by calling one tool."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from sapwood.envs.base import Report, ReportingEnv, Step
from sapwood.envs.schemas import ACT, tool_schema
from sapwood.episode import Message, Task
from sapwood.features.optimizer.schemas import Action
from sapwood.features.optimizer.tasks import MAX_STEPS

if TYPE_CHECKING:
    from sapwood.features.optimizer.env import OptimizerEnv

_TOOL = tool_schema(ACT, Action.__doc__ or "", Action.model_json_schema())
# This must be below an ordinary step's reward, or a model could gain by never acting.
_INVALID_ACTION_REWARD = -2.0


def _observation_text(observation: Mapping[str, Any]) -> str:
    return "step {step_count}: loss {loss:.4g}, gradient norm {grad_norm:.4g}".format_map(observation)


class OptimizerChat(ReportingEnv):
    """Wraps an `OptimizerEnv` so that each tool call trains the inner model for one step.

    A reply may make several calls.
    """

    def __init__(self, env: "OptimizerEnv") -> None:
        self._env = env
        self.tools = [_TOOL]

    async def reset(self, task: Task) -> str:
        observation = await self._env.reset(task)
        threshold = observation["metadata"]["task_spec"]["threshold"]
        goal = (
            f"You are the optimizer of a small model. Call `{ACT}` once for each step, to bring its loss "
            f"below {threshold:g} in few steps, and at most {MAX_STEPS}."
        )
        paragraphs = (task.messages[-1]["content"], goal, _observation_text(observation))
        return "\n\n".join(filter(None, paragraphs))

    async def step(self, action: Message) -> Step:
        calls = action.get("tool_calls")
        if not calls:
            return Step(f"Error: act by calling the tool `{ACT}`.", _INVALID_ACTION_REWARD)
        results = []
        reward = 0.0
        for call in calls:
            text, call_reward, done = await self._call(call)
            results.append({"role": "tool", "name": call["function"]["name"], "content": text})
            reward += call_reward
            if done:
                break
        return Step(results, reward, done)

    async def _call(self, call: Mapping[str, Any]) -> tuple[str, float, bool]:
        """Carries out one tool call, and returns its result, its reward and whether the episode is over."""
        if "error" in call or call["function"]["name"] != ACT:
            problem = call.get("error", f"the only tool is `{ACT}`")
            return f"Error: {problem}", _INVALID_ACTION_REWARD, False
        try:
            step = await self._env.step(call["function"]["arguments"])
        except ValueError as error:
            return f"Error: {error}", _INVALID_ACTION_REWARD, False
        return _observation_text(step.observation), step.observation["reward"], step.done

    async def outcome(self) -> float | Mapping[str, float]:
        return await self._env.outcome()

    async def report(self) -> Report:
        return await self._env.report()
