"""Plays one episode: the environment and the policy take turns until one of them, or a cap, ends it."""

import asyncio
import math
import traceback
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from sapwood.envs.base import ReportingEnv
from sapwood.episode import Episode, GuidedTask, Stop, Task, Turn
from sapwood.errors import BadInput, BudgetReached, RunFailed
from sapwood.rollout.actor import Actor, ScriptedActor
from sapwood.utils.stopwatch import Stopwatch
from sapwood.utils.text import redact


class _Unscorable(Exception):
    """The episode went wrong through no fault of the policy."""


class _Play:
    def __init__(self, env: Any, waiting: Stopwatch) -> None:
        self.env, self.waiting = env, waiting
        self.turns: list[Turn] = []
        self.parts: dict[str, float] = {}
        self.unseen: Any = None

    async def call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        try:
            with self.waiting:
                return await method(*arguments)
        except (BadInput, BudgetReached, RunFailed):
            raise
        except Exception as error:
            raise _Unscorable(redact("".join(traceback.format_exception(error, limit=-4)))) from None

    def pay(self, reward: Any) -> None:
        """Adds to the last turn, and to the episode's parts."""
        for name, value in (reward if isinstance(reward, Mapping) else {"env": reward}).items():
            if not isinstance(value, int | float | np.number | np.bool_) or not math.isfinite(value):
                raise _Unscorable(f"the environment paid {value!r:.60}, which is not a finite number")
            self.parts[name] = self.parts.get(name, 0.0) + float(value)
            self.turns[-1] = replace(self.turns[-1], reward=self.turns[-1].reward + float(value))

    async def act(self, actor: Actor, task: Task) -> tuple[Turn | None, Stop | None]:
        if isinstance(task, GuidedTask):
            count = len(self.turns)
            leads: list[Turn | str] = [*task.taken[:-1], *task.replies]
            if count < len(task.taken) and task.taken[count].observation != self.unseen:
                raise _Unscorable("the environment did not answer the turns of this branch as it had before")
            if count < len(leads):
                assert isinstance(actor, ScriptedActor)
                replaces = count == len(task.taken) - 1
                kept = actor.decisions_within(task.taken[-1], task.opening) if replaces else []
                return actor.follow(self.unseen, leads[count], kept)
        return await actor.act(self.unseen)

    async def take_turns(self, actor: Actor, task: Task, max_turns: int) -> Stop:
        while len(self.turns) < max_turns:
            turn, stop = await self.act(actor, task)
            if turn is None:
                assert stop is not None
                if not self.turns:
                    raise _Unscorable("the first observation leaves no room in the context for a reply")
                return stop
            self.turns.append(turn)
            self.unseen = None
            if not np.isfinite(turn.logprobs).all():
                raise _Unscorable("the sampler gave a log-probability that is not finite")
            step = await self.call(self.env.step, turn.action)
            self.unseen = step.observation
            self.pay(step.reward)
            if stop or step.done:
                return stop or Stop.STOP
        return Stop.MAX_TURNS


async def play_episode(
    task: Task, env: Any, new_actor: Callable[[], Actor], max_turns: int, waiting: Stopwatch
) -> Episode:
    play = _Play(env, waiting)
    notes, reported = {}, {}
    try:
        play.unseen = await play.call(env.reset, task)
        stop = await play.take_turns(actor := new_actor(), task, max_turns)
        play.pay(outcome := await play.call(env.outcome))
        if stop is Stop.MAX_TURNS and outcome == {} and (after := actor.look(play.unseen)) is not None:
            play.turns[-1] = replace(play.turns[-1], payload={**play.turns[-1].payload, "after": after})
        if isinstance(inner := getattr(env, "inner", env), ReportingEnv):
            reported = vars(await play.call(inner.report))
    except _Unscorable as error:
        stop, notes["error"] = Stop.ERROR, str(error)
    finally:
        closing = asyncio.ensure_future(play.call(env.close))
        try:
            await asyncio.shield(closing)
        except _Unscorable as error:
            notes["close"] = str(error)
    return Episode(
        task,
        tuple(play.turns),
        stop,
        play.unseen,
        None,
        play.parts,
        notes,
        getattr(env, "inner", env),
        tools=getattr(env, "tools", ()),
        failed_calls=getattr(env, "failed_calls", ()),
        **reported,
    )
