"""Loads, tries and calls the functions that a user gives as `algorithm.loss` and `algorithm.advantage`.

Each is tried on a few made-up numbers before the model loads, so that most mistakes show at once.
"""

import inspect
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from sapwood.errors import BadInput, RunFailed
from sapwood.settings import PYTHON_OBJECT, nearest
from sapwood.utils.text import redact
from sapwood.utils.usercode import load_object, split_reference

if TYPE_CHECKING:
    from torch import Tensor

LOSS_ARGUMENTS = ("logprobs", "old_logprobs", "advantages", "episode_index", "reference_logprobs")


def names_function(setting: Any) -> bool:
    """Whether a setting is a function, `file.py:function`, or what a run records in place of a function."""
    if isinstance(setting, str):
        return setting.startswith(PYTHON_OBJECT) or split_reference(setting) is not None
    return callable(setting)


def reads_reference(loss: Any) -> bool:
    return "reference_logprobs" in inspect.signature(_load("loss", loss)).parameters


def load_loss(setting: Any) -> Callable[..., "Tensor"]:
    """Returns the loss function, once it has worked on a made-up micro-batch."""
    import torch

    function = _load("loss", setting)
    for name, parameter in inspect.signature(function).parameters.items():
        if name not in LOSS_ARGUMENTS and parameter.default is parameter.empty:
            raise BadInput(f"algorithm.loss: unknown argument `{name}`; {nearest(name, LOSS_ARGUMENTS)}")
    try:
        with torch.enable_grad():
            loss = call_loss(
                function,
                logprobs=torch.tensor([-0.5, -1.0, -2.0, -0.1, -3.0], requires_grad=True),
                old_logprobs=torch.tensor([-0.5, -1.1, -1.9, -0.1, -3.0]),
                advantages=torch.tensor([1.0, 1.0, -1.0, -1.0, 0.0]),
                episode_index=torch.tensor([0, 0, 1, 1, 2]),
                reference_logprobs=torch.tensor([-0.6, -1.0, -2.0, -0.2, -2.5]),
            )
    except RunFailed as error:
        raise BadInput(str(error)) from None
    if not loss.requires_grad:
        raise BadInput("algorithm.loss: its result has no gradient. Compute it from `logprobs`, with torch")
    if not loss.isfinite().all():
        raise BadInput(f"algorithm.loss: it gave {loss.tolist()} for ordinary inputs")
    return function


def call_loss(function: Callable[..., "Tensor"], **offered: "Tensor | None") -> "Tensor":
    """Calls the loss with those of the offered arguments that it names, and checks the result's shape."""
    logprobs = offered["logprobs"]
    assert logprobs is not None
    wanted = inspect.signature(function).parameters
    # Copies, because the function may change its arguments in place.
    arguments = {
        name: value.clone() for name, value in offered.items() if name in wanted and value is not None
    }
    return _call("loss", lambda: function(**arguments), len(logprobs), "token")


def load_advantage(setting: Any) -> Callable[..., "Tensor"]:
    """Returns the advantage function, once it has worked on a group that differs and on one that does not."""
    function = _load("advantage", setting)
    try:
        for rewards in ([0.0, 1.0, 0.5], [0.0, 0.0, 0.0]):
            call_advantage(function, np.array(rewards))
    except RunFailed as error:
        raise BadInput(str(error)) from None
    return function


def call_advantage(function: Callable[..., "Tensor"], rewards: np.ndarray) -> np.ndarray:
    import torch

    advantages = _call("advantage", lambda: function(torch.tensor(rewards)), len(rewards), "reward")
    if not advantages.isfinite().all():
        raise RunFailed(
            f"algorithm.advantage: it gave {advantages.tolist()} for the rewards {rewards.tolist()}"
        )
    return advantages.detach().double().cpu().numpy()


def _load(key: str, setting: Any) -> Callable[..., Any]:
    try:
        function = load_object(setting) if isinstance(setting, str) else setting
    except BadInput as error:
        raise BadInput(f"algorithm.{key}: {error}") from None
    if not callable(function) or inspect.isclass(function):
        raise BadInput(f"algorithm.{key}: give a function (got {function!r:.60})")
    return function


def _call(key: str, call: Callable[[], Any], length: int, unit: str) -> "Tensor":
    import torch

    try:
        result = call()
    except Exception as error:
        trace = redact("".join(traceback.format_exception(error, limit=-3)))
        raise RunFailed(f"algorithm.{key}: it failed:\n{trace}") from error
    if not isinstance(result, torch.Tensor) or result.shape != (length,):
        got = f"shape {tuple(result.shape)}" if isinstance(result, torch.Tensor) else f"{result!r:.60}"
        raise RunFailed(
            f"algorithm.{key}: it must return a tensor with one value for each {unit}, "
            f"here of shape ({length},) (got {got})"
        )
    return result
