"""An environment in which the agent sets the hyperparameters of each training step of a small model.

The steps of concurrent episodes are computed together as one batch.
"""

import asyncio
import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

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

_ACTION_FIELDS = tuple(schemas.Action.model_fields)
_BOTH = "both"
# With both families, there are more sinusoid tasks because they cost far less. With 15 times as many, what
# the controller learned on them undid what it had learned on the language tasks.
_SINUSOID_COPIES = 5
_LANGUAGE_HELD_OUT = HELD_OUT[:10]
_PROGRESS_WEIGHT = 0.2  # The plain reward pays this for each unit by which the loss falls.
_LOG_PROGRESS_WEIGHT = 20.0  # The shaped reward pays this for each unit by which the log of the loss falls.


class _PendingStep(NamedTuple):
    """One episode's step, which waits to be computed in the next batch."""

    trajectory: Trajectory
    action: Sequence[float]
    future: asyncio.Future[None]


_pending_steps: dict[asyncio.AbstractEventLoop, list[_PendingStep]] = {}
_language_thread = DedicatedThread()


def _join_batch(trajectory: Trajectory, action: Sequence[float]) -> "asyncio.Future[None]":
    """Adds a step to the next batch, and returns a future that is done once the batch has run."""
    loop = asyncio.get_running_loop()
    if loop not in _pending_steps:
        _pending_steps[loop] = []
        loop.call_soon(_run_batch, loop)  # By then, every other episode that is ready has joined.
    future = loop.create_future()
    _pending_steps[loop].append(_PendingStep(trajectory, action, future))
    return future


def _run_batch(loop: asyncio.AbstractEventLoop) -> None:
    """Computes all the pending steps at once, and wakes the episodes that wait for them."""
    trajectories, actions, futures = zip(*_pending_steps.pop(loop), strict=True)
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
    """Runs `work` at once for a sinusoid task, and in a thread for a language task.

    A language task trains a transformer, which would block the event loop.
    """
    if isinstance(spec, SinusoidSpec):
        return work()
    return await _language_thread.call(work)


class OptimizerEnv(BuiltInEnv, ReportingEnv):
    """Steer the training of a small model, to bring its loss below the threshold in few steps."""

    Action = schemas.Action
    Observation = schemas.Observation
    source_options = ("text",)

    def __init__(
        self, type: str = "sinusoid", text: str | None = None, shaped: bool = False, irreducible: float = 0.0
    ) -> None:
        """Takes the recipe's `env_options`.

        `type` is the family of any task that names none. With "both" that is "sinusoid", and the built-in
        tasks include language tasks. `text` is the file that those train on. `shaped` selects the reward that
        pays for progress in the log of the loss. On a language task, that reward first takes the share
        `irreducible` of the threshold off the loss.
        """
        try:
            self._family = "sinusoid" if type == _BOTH else check_family(type)
        except ValueError as error:
            raise BadInput(f'env_options.{error}, or "both"') from None
        if not isinstance(shaped, bool):
            raise BadInput(f"env_options.shaped: must be true or false (got {shaped!r:.40})")
        if not isinstance(irreducible, int | float) or not 0 <= irreducible < 1:
            raise BadInput(f"env_options.irreducible: must be from 0 to below 1 (got {irreducible!r:.40})")
        if text is not None:
            read_text(text)
        self._text = text
        self._shaped = shaped
        self._irreducible = irreducible
        self._trajectory: Trajectory | None = None
        self._actions: list[tuple[float, ...]] = []
        self._baselines: dict[str, Any] = {}  # It has their curves under one key, if the task asks for them.

    @staticmethod
    def tasks(prompt: list[Message], options: Mapping[str, Any]) -> tuple[list[Task], dict[str, list[Task]]]:
        """Returns the built-in training tasks and held-out sets. The latter also run the baselines."""

        def numbered(numbers: Sequence[int], name: str = "task", **columns: Any) -> list[Task]:
            return [
                Task(f"{name} {number}", prompt, columns={"task_id": number} | columns) for number in numbers
            ]

        training = numbered(TRAINING)
        held_out = {"held_out": numbered(HELD_OUT, baselines=True)}
        if options.get("type") == _BOTH:
            # Each draw of a task has its own seed, so its copies are new problems.
            training = training * _SINUSOID_COPIES + numbered(TRAINING, "language task", type="slm")
            held_out["language"] = numbered(_LANGUAGE_HELD_OUT, "language task", type="slm", baselines=True)
        return training, held_out

    def episode_factory(self, chat: bool) -> Callable[[], Any]:
        new_env = partial(OptimizerEnv, self._family, self._text, self._shaped, self._irreducible)
        if chat:
            return lambda: OptimizerChat(new_env())
        return new_env

    def identity(self) -> dict[str, Any]:
        if self._text is None:
            return {}
        return {"text": hashlib.sha256(read_text(self._text).tobytes()).hexdigest()}

    def check(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            try:
                self._spec(task)
            except ValueError as error:
                raise BadInput(f"{task.place}: {error}") from None

    def _spec(self, task: Task) -> Spec:
        """Returns the training problem that a task describes, or raises ValueError."""
        columns, seed = task.columns, task.seed
        if type(seed) is not int or not 0 <= seed < 2**64:
            raise ValueError(f"seed: must be a whole number from 0 to 2^64 - 1 (got {seed!r:.40})")
        family = self._family if columns.get("type") is None else columns["type"]
        return find_spec(family, columns.get("task_id"), columns.get("task_spec"), seed)

    async def reset(self, task: Task) -> dict[str, Any]:
        spec, seed = self._spec(task), task.seed
        trajectory = await _compute(spec, lambda: Trajectory(pose(spec, seed, self._text)))
        self._trajectory = trajectory
        self._actions = []
        self._baselines = {}
        if task.columns.get("baselines"):
            curves = partial(baseline_curves, trajectory.problem.spec, seed, self._text)
            self._baselines = {"baselines": await _compute(spec, curves)}
        return _observe(trajectory, 0.0, _describe(trajectory) | self._baselines)

    async def step(self, action: Any) -> Step:
        """Trains the inner model for one step with the action's settings.

        An invalid action raises ValueError and changes nothing, so the episode can go on.
        """
        trajectory = self._trajectory
        if trajectory is None:
            raise ValueError("there is no episode yet: call reset first")
        if trajectory.done:
            raise ValueError("the episode has ended: call reset to start another")
        if len(self._actions) > trajectory.steps:
            raise ValueError("the last step has not been answered yet: wait for it, or call reset")
        validated = schemas.validate(schemas.Action, action, "action")
        settings = tuple(vars(validated).values())
        self._actions.append(settings)
        if trajectory.problem.stacks:
            await _join_batch(trajectory, settings)
        else:
            await _language_thread.call(partial(advance, [trajectory], [settings], descend))
        reward = _shaped_reward(trajectory, self._irreducible) if self._shaped else _plain_reward(trajectory)
        metadata: dict[str, Any] = {}
        if trajectory.done:
            actions = [dict(zip(_ACTION_FIELDS, action, strict=True)) for action in self._actions]
            metadata = _describe(trajectory) | {"measures": trajectory.measures(), "action_log": actions}
        return Step(_observe(trajectory, reward, metadata), reward, trajectory.done)

    async def outcome(self) -> float | dict[str, float]:
        """Charges an episode that a limit cut short as if it had used all its steps without progress."""
        trajectory = self._trajectory
        assert trajectory is not None
        if trajectory.done:
            return {}
        steps_charged = trajectory.steps if self._shaped else 0  # The shaped reward charges at every step.
        return steps_charged - MAX_STEPS

    async def report(self) -> Report:
        trajectory = self._trajectory
        assert trajectory is not None
        values_by_field = zip(*self._actions, strict=True)
        trace = _describe(trajectory) | {
            "loss": rounded(trajectory.losses),
            "actions": dict(zip(_ACTION_FIELDS, map(rounded, values_by_field), strict=False)),
        }
        return Report(trajectory.measures(), trace | self._baselines)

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
    """Pays for the fall in the loss, and at the end of the episode charges 1 for each step that it took."""
    before, after = trajectory.losses[-2:]
    if trajectory.diverged:
        steps_charged = MAX_STEPS
    elif trajectory.done:
        steps_charged = trajectory.steps
    else:
        steps_charged = 0
    return _PROGRESS_WEIGHT * (before - after) - steps_charged


def _shaped_reward(trajectory: Trajectory, irreducible: float) -> float:
    """Pays for the fall in the log of the loss, down to the threshold, and charges 1 for the step.

    An episode that diverges ends at the highest possible loss, and is also charged for the steps that it had
    left. It therefore earns less than one that runs out of steps.
    """
    threshold = trajectory.problem.threshold
    # A language model's loss levels off far above 0, so its own logarithm hardly moves in the later steps.
    offset = irreducible * threshold if trajectory.problem.family == "slm" else 0.0
    before, after = (max(loss, threshold) - offset for loss in trajectory.losses[-2:])
    forfeited = MAX_STEPS - trajectory.steps if trajectory.diverged else 0
    return _LOG_PROGRESS_WEIGHT * math.log(before / after) - 1 - forfeited
