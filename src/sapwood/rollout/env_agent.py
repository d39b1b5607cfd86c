"""The agent for turn-by-turn environments: the model and the environment alternate until the episode ends."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from sapwood.envs.base import ReportingEnv
from sapwood.episode import Episode, Stop, Task
from sapwood.errors import BadInput, BudgetReached, RunFailed
from sapwood.rollout.actor import ConversationOptions
from sapwood.rollout.agent import EpisodeModel, Unscorable


class EnvAgent:
    def __init__(self, new_env: Callable[[], Any], max_turns: int) -> None:
        self._new_env, self._max_turns = new_env, max_turns

    async def capacity(self, wanted: int) -> int:
        room = getattr(self._new_env, "room", None)  # A server may admit fewer.
        return await room(wanted) if room else wanted

    async def play(self, task: Task, model: EpisodeModel) -> Episode:
        env = self._new_env()
        game = _Game(env, model)
        report = {}
        try:
            stop = await game.play(task, self._max_turns)
            if isinstance(game.inner_env, ReportingEnv):
                report = vars(await game.call(game.inner_env.report))
        except Unscorable as failure:
            stop = Stop.ERROR
            model.failures["error"] = failure
        finally:
            await game.close()
        return model.episode(
            stop,
            last_observation=game.unseen,
            env=game.inner_env,
            tools=getattr(env, "tools", ()),
            failed_calls=getattr(env, "failed_calls", ()),
            **report,
        )


class _Game:
    """One episode in progress."""

    def __init__(self, env: Any, model: EpisodeModel) -> None:
        self._env, self._model = env, model
        self.unseen: Any = None  # The latest observation, until the model has replied to it.

    @property
    def inner_env(self) -> Any:
        """The user's own environment, without the `ChatEnv` around it."""
        return getattr(self._env, "inner", self._env)

    async def play(self, task: Task, max_turns: int) -> Stop:
        env, model = self._env, self._model
        self.unseen = await self.call(env.reset, task)
        model.open(ConversationOptions(getattr(env, "tools", ()), getattr(env, "stop_strings", ())))
        stop = await self._take_turns(max_turns)
        outcome = await self.call(env.outcome)
        model.pay(outcome)
        if stop is Stop.MAX_TURNS and outcome == {}:
            model.truncate(self.unseen)
        return stop

    async def _take_turns(self, max_turns: int) -> Stop:
        for _ in range(max_turns):
            action, stop = await self._model.reply(self.unseen)
            if action is None:
                assert stop is not None
                return stop
            self.unseen = None
            step = await self.call(self._env.step, action)
            self.unseen = step.observation
            self._model.pay(step.reward)
            if stop or step.done:
                return stop or Stop.STOP
        return Stop.MAX_TURNS

    async def call(self, method: Callable[..., Awaitable[Any]], *arguments: Any) -> Any:
        """Calls the environment. If it fails, that costs this episode and not the run."""
        try:
            with self._model.tool_timer:
                return await method(*arguments)
        except (BadInput, BudgetReached, RunFailed):
            raise
        except Exception as error:
            raise Unscorable(error) from None

    async def close(self) -> None:
        try:
            # Shielded, so that the environment is closed even if the episode is cancelled.
            await asyncio.shield(asyncio.ensure_future(self.call(self._env.close)))
        except Unscorable as failure:
            self._model.failures["close"] = failure
