"""Turns an entry of a recipe's `[rewards]` into a reward."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sapwood import registry
from sapwood.errors import BadInput
from sapwood.rewards.base import Reward, RewardContext
from sapwood.rewards.deadline import watch_signals
from sapwood.rewards.functions import FunctionConfig, FunctionReward, TrainerState
from sapwood.rewards.identity import describe, describe_data
from sapwood.settings import Config, nearest, parse
from sapwood.utils.usercode import load_object, split_reference

# These options change how fast a reward works and not its scores, so they are left out of its identity.
_SPEED_OPTIONS = {"timeout", "concurrency", "workers"}


@dataclass(frozen=True)
class WeightedReward:
    """One term of an episode's total reward."""

    name: str
    weight: float
    reward: Reward
    identity: Any  # Everything that decides its scores, as JSON. A resume compares its hash.
    key: Any = None  # For a user's function, its key in `[rewards]`: its name, or the function itself.


def built_in_reward(key: Any) -> type[Reward] | None:
    """Returns the class that a key of `[rewards]` names, or None if the key is the user's function."""
    return registry.load("reward", key) if key in registry.names("reward") else None


def build_reward(key: Any, entry: Any, context: RewardContext, progress: TrainerState) -> WeightedReward:
    """Makes the reward of one entry, whose value is either a weight or a table of options."""
    label = key if isinstance(key, str) else _function_name(key)
    place = f"rewards.{Path(label).name}"
    options = dict(entry) if isinstance(entry, Mapping) else {"weight": entry}
    weight = options.pop("weight", 1.0)
    name = options.pop("name", None)
    if isinstance(weight, bool) or not isinstance(weight, int | float) or not math.isfinite(weight):
        raise BadInput(f"{place}: the weight must be a finite number (got {weight!r:.60})")
    if name is not None and (not isinstance(name, str) or not name.strip() or "/" in name):
        raise BadInput(f"{place}: `name` must be text without a slash (got {name!r:.60})")

    if reward_class := built_in_reward(key):
        config = _read_options(reward_class.config_class, options, place)
        reward = reward_class.build(config, replace(context, weight=weight))
        identity = reward.identity or config.model_dump(mode="json", exclude=_SPEED_OPTIONS)
        return WeightedReward(name or key, float(weight), reward, [key, identity])

    function, source = key, None
    if isinstance(key, str):
        function, label, source = _load_function(key, has_options=bool(options))
    if not callable(function) or inspect.isclass(function):
        raise BadInput(f"{place}: a reward is a built-in name or a function (got {function!r:.60})")
    identity = getattr(function, "identity", None) or source or describe(function)
    config = _read_options(FunctionConfig, options, place)
    if config.reward_kwargs:  # Only then, so that a function without them keeps its fingerprint.
        identity = [identity, describe_data(config.reward_kwargs)]
    reward = FunctionReward(function, name or label, config, progress, identity)
    return WeightedReward(name or label, float(weight), reward, identity, key)


def _load_function(key: str, has_options: bool) -> tuple[Any, str, list[str] | None]:
    """Returns the function that `key` names, its name, and an identity made of its file, if it has one."""
    reference = split_reference(key)
    if reference is None:
        hint = nearest(key, registry.names("reward"))
        if "." in key or has_options:  # TOML reads an unquoted file.py:function as nested keys.
            hint += '. Put your own in quotes, as "file.py:function"'
        raise BadInput(f"rewards: unknown reward `{key}`; {hint}")
    watch_signals()  # This must come before the file can say `from signal import alarm`.
    function = load_object(key)
    file, name = reference
    if not file.endswith(".py"):
        return function, name, None
    return function, name, [name, Path(file).read_bytes().replace(b"\r\n", b"\n").hex()]


def _read_options(config_class: type[Config], options: Mapping[str, Any], place: str) -> Any:
    for key in options:
        if key not in config_class.model_fields and key not in config_class.refused:
            hint = nearest(str(key), [*config_class.model_fields, "weight", "name"])
            raise BadInput(f"{place}: unknown key `{key}`; {hint}")
    return parse(config_class, options, place)


def _function_name(function: Any) -> str:
    function = getattr(function, "func", function)  # It may be a functools.partial.
    name = getattr(function, "__name__", type(function).__name__)
    return "function" if name == "<lambda>" else name
