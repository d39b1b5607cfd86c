"""The optimizer environment. Steps that are awaited together are computed as one batch."""

import asyncio
import hashlib
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from sapwood.envs.base import BuiltInEnv, Report, ReportingEnv, Step
from sapwood.episode import Message, Task
from sapwood.errors import BadInput
from sapwood.features.optimizer import schemas
from sapwood.features.optimizer.baselines import baseline_curves, pose, rounded
from sapwood.features.optimizer.chat import OptimizerChat
from sapwood.features.optimizer.inner import Trajectory, advance, descend
from sapwood.features.optimizer.tasks import (
    HELD_OUT,
    MAX_STEPS,
    TRAINING,
    SinusoidSpec,
    Spec,
    check_family,
    find_spec,
)
from sapwood.features.optimizer.text import read_text
from sapwood.utils.background import DedicatedThread

T = TypeVar("T")

_FIELDS = tuple(schemas.Action.model_fields)
_PROGRESS = 0.2
_LOG_PROGRESS = 20.0

_waiting: dict[asyncio.AbstractEventLoop, list[tuple[Trajectory, Sequence[float], asyncio.Future[None]]]] = {}
_language_thread = DedicatedThread()


def _join_batch(trajectory: Trajectory, action: Sequence[float]) -> "asyncio.Future[None]":
    loop = asyncio.get_running_loop()
    if loop not in _waiting:
        _waiting[loop] = []
        loop.call_soon(_run_batch, loop)  # after every other episode that is ready to run
    future = loop.create_future()
    _waiting[loop].append((trajectory, action, future))
    return future


def _run_batch(loop: asyncio.AbstractEventLoop) -> None:
    trajectories, actions, futures = zip(*_waiting.pop(loop), strict=True)
    try:
        advance(trajectories, actions, descend)
    except Exception as error:
        for future in futures:
            if not future.done():
                future.set_exception(error)
    for future in futures:
        if not future.done():
            future.set_result(None)


async def _compute(spec: Spec, work: Callable[[], T]) -> T:
    """A transformer would hold up the event loop."""
    return work() if isinstance(spec, SinusoidSpec) else await _language_thread.call(work)


class OptimizerEnv(BuiltInEnv, ReportingEnv):
    """Steer the training of a small model, to bring its loss below the threshold in few steps."""

    Action = schemas.Action
    Observation = schemas.Observation
    source_options = ("text",)

    def __init__(self, type: str = "sinusoid", text: str | None = None, shaped: bool = False) -> None:
        """`type` is for tasks that name none. `text` is a file for the language tasks."""
        try:
            self._family = check_family(type)
        except ValueError as error:
            raise BadInput(f"env_options.{error}") from None
        if not isinstance(shaped, bool):
            raise BadInput(f"env_options.shaped: must be true or false (got {shaped!r:.40})")
        if text is not None:
            read_text(text)
        self._text, self._shaped = text, shaped
        self._trajectory: Trajectory | None = None
        self._actions: list[tuple[float, ...]] = []

    @staticmethod
    def tasks(prompt: list[Message]) -> tuple[list[Task], list[Task]]:
        """For training, and held out."""
        return (
            [Task(f"task {number}", prompt, columns={"task_id": number}) for number in TRAINING],
            [Task(f"task {n}", prompt, columns={"task_id": n, "baselines": True}) for n in HELD_OUT],
        )

    def maker(self, chat: bool) -> Callable[[], Any]:
        new = partial(OptimizerEnv, self._family, self._text, self._shaped)
        return (lambda: OptimizerChat(new())) if chat else new

    def identity(self) -> dict[str, Any]:
        return (
            {}
            if self._text is None
            else {"text": hashlib.sha256(read_text(self._text).tobytes()).hexdigest()}
        )

    def check(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            try:
                self._spec(task)
            except ValueError as error:
                raise BadInput(f"{task.place}: {error}") from None

    def _spec(self, task: Task) -> Spec:
        columns, seed = task.columns, task.seed
        if type(seed) is not int or not 0 <= seed < 2**64:
            raise ValueError(f"seed: must be a whole number from 0 to 2^64 - 1 (got {seed!r:.40})")
        family = self._family if columns.get("type") is None else columns["type"]
        return find_spec(family, columns.get("task_id"), columns.get("task_spec"), seed)

    async def reset(self, task: Task) -> dict[str, Any]:
        spec, seed = self._spec(task), task.seed
        trajectory = await _compute(spec, lambda: Trajectory(pose(spec, seed, self._text)))
        self._trajectory, self._actions = trajectory, []
        self._seed, self._with_baselines = seed, bool(task.columns.get("baselines"))
        return _observe(trajectory, 0.0, _describe(trajectory))

    async def step(self, action: Any) -> Step:
        """An action that is refused changes nothing, and the episode can go on."""
        if (trajectory := self._trajectory) is None:
            raise ValueError("there is no episode yet: call reset first")
        if trajectory.done:
            raise ValueError("the episode has ended: call reset to start another")
        if len(self._actions) > trajectory.steps:
            raise ValueError("the last step has not been answered yet: wait for it, or call reset")
        settings = tuple(vars(schemas.checked(schemas.Action, action, "action")).values())
        self._actions.append(settings)
        if trajectory.problem.stacks:
            await _join_batch(trajectory, settings)
        else:
            await _language_thread.call(partial(advance, [trajectory], [settings], descend))
        reward = _shaped_reward(trajectory) if self._shaped else _plain_reward(trajectory)
        metadata: dict[str, Any] = {}
        if trajectory.done:
            actions = [dict(zip(_FIELDS, action, strict=True)) for action in self._actions]
            metadata = _describe(trajectory) | {"measures": trajectory.measures(), "action_log": actions}
        return Step(_observe(trajectory, reward, metadata), reward, trajectory.done)

    async def outcome(self) -> float | dict[str, float]:
        """An episode that a cap cut short is paid as if it had timed out where it stands."""
        trajectory = self._trajectory
        assert trajectory is not None
        return {} if trajectory.done else trajectory.steps * self._shaped - MAX_STEPS

    async def report(self) -> Report:
        trajectory = self._trajectory
        assert trajectory is not None
        trace = _describe(trajectory) | {
            "loss": rounded(trajectory.losses),
            "actions": dict(zip(_FIELDS, map(rounded, zip(*self._actions, strict=True)), strict=False)),
        }
        if self._with_baselines:
            spec = trajectory.problem.spec
            trace["baselines"] = await _compute(spec, partial(baseline_curves, spec, self._seed, self._text))
        return Report(trajectory.measures(), trace)

    async def close(self) -> None:
        return


def _describe(trajectory: Trajectory) -> dict[str, Any]:
    return {"task_spec": {"type": trajectory.problem.family, **vars(trajectory.problem.spec)}}


def _observe(trajectory: Trajectory, reward: float, metadata: dict[str, Any]) -> dict[str, Any]:
    return {
        "loss": trajectory.losses[-1],
        "step_count": trajectory.steps,
        "grad_norm": trajectory.grad_norm,
        "steps_to_threshold": trajectory.steps if trajectory.solved else None,
        "perplexity": trajectory.perplexity,
        "done": trajectory.done,
        "reward": reward,
        "metadata": trajectory.signals() | metadata,
    }


def _plain_reward(trajectory: Trajectory) -> float:
    before, after = trajectory.losses[-2:]
    used = MAX_STEPS if trajectory.diverged else trajectory.steps if trajectory.done else 0
    return _PROGRESS * (before - after) - used


def _shaped_reward(trajectory: Trajectory) -> float:
    """Diverging costs the steps that were left, at the highest loss there is, so timing out pays more."""
    before, after = trajectory.losses[-2:]
    floor = trajectory.problem.threshold
    forfeited = MAX_STEPS - trajectory.steps if trajectory.diverged else 0
    return _LOG_PROGRESS * math.log(max(before, floor) / max(after, floor)) - 1 - forfeited
