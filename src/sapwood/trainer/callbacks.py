"""Lets the user's code watch a run, and stop a stage."""

import copy
import inspect
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sapwood.errors import BadInput, RunFailed
from sapwood.settings import nearest
from sapwood.utils.run_marker import unmarked
from sapwood.utils.text import redact
from sapwood.utils.usercode import load_object


@dataclass(frozen=True)
class Event:
    """What each method of a `Callback` is given. Its `metrics` and `episode` are copies."""

    path: Path  # The run folder.
    stage: int  # Counted from 0.
    step: int  # The step that is under way, or else the last that was done.
    stop_stage: Callable[[], None] = field(repr=False)  # Call it to end the stage after this step.
    epoch: int | None = None  # The pass over the step's episodes, counted from 0.
    metrics: Mapping[str, Any] = field(default_factory=dict)
    episode: Mapping[str, Any] | None = None


class Callback:
    """Watches a run. Define any of these methods; inheriting is optional. They run on the loop's thread.

    Example:
        class StopWhenSolved(sapwood.Callback):
            def on_evaluation(self, event):
                if event.metrics["mean"] > 0.95:
                    event.stop_stage()

        sapwood.train("quickstart", callbacks=[StopWhenSolved()], eval={"every": 10})
    """

    def on_stage_start(self, event: Event) -> None:
        """Called when a stage begins, and also when a run resumes inside the stage."""

    def on_step_start(self, event: Event) -> None:
        """Called before the loop waits for the step's episodes."""

    def on_episode(self, event: Event) -> None:
        """Called for each `episode` of the step, before the update."""

    def on_reward(self, event: Event) -> None:
        """Called for each `episode` that was scored, with its `reward` and `parts` as `metrics`."""

    def on_epoch_start(self, event: Event) -> None:
        """Called before each pass of the update over the step's episodes."""

    def on_policy_update(self, event: Event) -> None:
        """Called after an optimizer step that changed the policy."""

    def on_critic_update(self, event: Event) -> None:
        """Called after an optimizer step that changed the critic."""

    def on_epoch_end(self, event: Event) -> None:
        """Called after each pass of the update, with its `metrics`."""

    def on_step_end(self, event: Event) -> None:
        """Called after each step, with its line of metrics.jsonl as `metrics`."""

    def on_evaluation(self, event: Event) -> None:
        """Called for each held-out set, with its line of evals.jsonl as `metrics`."""

    def on_stage_end(self, event: Event) -> None:
        """Called when a stage ends, with its entry in the summary as `metrics`."""

    def on_train_end(self, event: Event) -> None:
        """Called after the export, with the summary as `metrics`."""


_HOOKS = [name for name in vars(Callback) if name.startswith("on_")]


def load_callback(entry: Any) -> Any:
    """Returns the object for an entry of `callbacks`. Raises BadInput if a method could never be called."""
    callback = load_object(entry) if isinstance(entry, str) else entry
    name = getattr(callback, "__name__", type(callback).__name__)
    try:
        callback = callback() if inspect.isclass(callback) else callback
    except Exception as error:
        raise BadInput(f"callbacks: {name}() cannot be made: {type(error).__name__}: {error}") from None
    hooks = [hook for hook in dir(callback) if hook.startswith("on_") and callable(getattr(callback, hook))]
    if not any(getattr(type(callback), hook, None) is not getattr(Callback, hook, True) for hook in hooks):
        raise BadInput(f"callbacks: {name} is not a class or an object with any of: {', '.join(_HOOKS)}")
    for hook in hooks:
        if hook not in _HOOKS:
            raise BadInput(f"callbacks: {name}.{hook} would never be called; {nearest(hook, _HOOKS)}")
        if inspect.iscoroutinefunction(getattr(callback, hook)):
            raise BadInput(f"callbacks: {name}.{hook} must not be async")
        try:
            inspect.signature(getattr(callback, hook)).bind("event")
        except TypeError:
            raise BadInput(f"callbacks: {name}.{hook} must take one argument, the event") from None
    return callback


class CallbackList:
    """Passes events on to one stage's callbacks, and remembers whether one has asked the stage to stop."""

    def __init__(self, callbacks: Sequence[Any], path: Path, stage: int) -> None:
        self._path, self._stage, self.wants_stop = path, stage, False
        self._hooks = {
            hook: [
                getattr(one, hook)
                for one in callbacks
                if hasattr(one, hook) and getattr(type(one), hook, None) is not getattr(Callback, hook)
            ]
            for hook in _HOOKS
        }

    def listens_to(self, event: str) -> bool:
        return bool(self._hooks[f"on_{event}"])

    def _stop(self) -> None:
        self.wants_stop = True

    def emit(self, event: str, step: int, **details: Any) -> None:
        for hook in self._hooks[f"on_{event}"]:
            try:  # The details are copied, so that no callback can change the run's records.
                with unmarked():  # A callback may start a process that is meant to outlive the run.
                    hook(Event(self._path, self._stage, step, self._stop, **copy.deepcopy(details)))
            except Exception as error:
                trace = redact("".join(traceback.format_exception(error, limit=-4)))
                raise RunFailed(f"a callback failed in on_{event}, at step {step}:\n{trace}") from error
