"""The optimizer environment for a language model, which acts by calling one tool."""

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
_MISTAKE = -2.0  # below an ordinary step's reward, or a model could gain by never acting


def _show(observation: Mapping[str, Any]) -> str:
    return "step {step_count}: loss {loss:.4g}, gradient norm {grad_norm:.4g}".format_map(observation)


class OptimizerChat(ReportingEnv):
    """Each call is a step of the inner model, and a reply may make several."""

    def __init__(self, env: "OptimizerEnv") -> None:
        self._env, self.tools = env, [_TOOL]

    async def reset(self, task: Task) -> str:
        first = await self._env.reset(task)
        goal = (
            f"You are the optimizer of a small model. Call `{ACT}` once for each step, to bring its loss "
            f"below {first['metadata']['task_spec']['threshold']:g} in few steps, and at most {MAX_STEPS}."
        )
        return "\n\n".join(filter(None, (task.messages[-1]["content"], goal, _show(first))))

    async def step(self, action: Message) -> Step:
        if not (calls := action.get("tool_calls")):
            return Step(f"Error: act by calling the tool `{ACT}`.", _MISTAKE)
        results, reward = [], 0.0
        for call in calls:
            text, paid, done = await self._call(call)
            results.append({"role": "tool", "name": call["function"]["name"], "content": text})
            reward += paid
            if done:
                break
        return Step(results, reward, done)

    async def _call(self, call: Mapping[str, Any]) -> tuple[str, float, bool]:
        if "error" in call or call["function"]["name"] != ACT:
            return f"Error: {call.get('error', f'the only tool is `{ACT}`')}", _MISTAKE, False
        try:
            step = await self._env.step(call["function"]["arguments"])
        except ValueError as error:
            return f"Error: {error}", _MISTAKE, False
        return _show(step.observation), step.observation["reward"], step.done

    async def outcome(self) -> float | Mapping[str, float]:
        return await self._env.outcome()

    async def report(self) -> Report:
        return await self._env.report()
