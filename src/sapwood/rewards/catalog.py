"""Turns the entries of a recipe's [rewards] into rewards."""

import importlib
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from sapwood.data.columns import is_blank
from sapwood.episode import Task
from sapwood.errors import BadInput
from sapwood.rewards.base import Reward
from sapwood.rewards.calls import watch_signals
from sapwood.rewards.functions import FunctionConfig, FunctionReward
from sapwood.rewards.identity import describe, describe_data
from sapwood.settings import Config, nearest, parse
from sapwood.utils.usercode import load_object, split_reference


def _has_answer(task: Task) -> bool:
    return not is_blank(task.answer)


def _has_tests(task: Task) -> bool:
    columns = ("tests", "test_list", "input_output", "public_test_cases", "private_test_cases")
    return not all(is_blank(task.columns.get(name)) for name in columns)


class BuiltIn(NamedTuple):
    module: str
    reward: str
    config: str
    takes: tuple[str, ...] = ()  # what the scorer passes to it after its config
    can_grade: Callable[[Task], bool] | None = None  # whether a row holds what it grades against


BUILT_IN = {
    "math": BuiltIn("rewards.math.reward", "Math", "MathConfig", can_grade=_has_answer),
    "exact": BuiltIn("rewards.qa", "Exact", "QAConfig", can_grade=_has_answer),
    "f1": BuiltIn("rewards.qa", "F1", "QAConfig", can_grade=_has_answer),
    "format": BuiltIn("rewards.shape", "Format", "FormatConfig"),
    "length": BuiltIn("rewards.shape", "Length", "LengthConfig"),
    "tool_syntax": BuiltIn("rewards.tool_syntax", "ToolSyntax", "ToolSyntaxConfig"),
    "unit_tests": BuiltIn(
        "features.unit_tests.reward", "UnitTests", "UnitTestsConfig", ("sandbox",), _has_tests
    ),
    "judge": BuiltIn("rewards.judge.reward", "Judge", "JudgeConfig", ("ledger", "weight")),
    "search": BuiltIn("features.search.reward", "Search", "SearchConfig", ("ledger", "turns")),
    "recall": BuiltIn("features.memory.recall_reward", "Recall", "RecallConfig"),
    "grounding": BuiltIn("features.grounding.reward", "Grounding", "GroundingConfig", ("ledger",)),
}
_PACE_OPTIONS = {"timeout", "concurrency", "workers"}


@dataclass(frozen=True)
class Part:
    name: str
    weight: float
    reward: Reward
    identity: Any  # all that decides its scores, as JSON
    can_grade: Callable[[Task], bool] | None = None


def build(key: Any, entry: Any, shared: Mapping[str, Any]) -> Part:
    label = key if isinstance(key, str) else _name_of(key)
    place = f"rewards.{Path(label).name}"
    options = dict(entry) if isinstance(entry, Mapping) else {"weight": entry}
    weight, name = options.pop("weight", 1.0), options.pop("name", None)
    if isinstance(weight, bool) or not isinstance(weight, int | float) or not math.isfinite(weight):
        raise BadInput(f"{place}: the weight must be a finite number (got {weight!r:.60})")
    if name is not None and (not isinstance(name, str) or not name.strip() or "/" in name):
        raise BadInput(f"{place}: `name` must be text without a slash (got {name!r:.60})")

    if isinstance(key, str) and key in BUILT_IN:
        known = BUILT_IN[key]
        module = importlib.import_module(f"sapwood.{known.module}")
        config = _options(getattr(module, known.config), options, place)
        offered = {**shared, "weight": weight}
        reward = getattr(module, known.reward)(config, *(offered[what] for what in known.takes))
        identity = getattr(reward, "identity", None) or config.model_dump(mode="json", exclude=_PACE_OPTIONS)
        return Part(name or key, float(weight), reward, [key, identity], known.can_grade)

    function, source = key, None
    if isinstance(key, str):
        if (reference := split_reference(key)) is None:
            dotted = '. Put your own in quotes, as "file.py:function"' if "." in key or options else ""
            raise BadInput(f"rewards: unknown reward `{key}`; {nearest(key, BUILT_IN)}{dotted}")
        watch_signals()  # before the file can say `from signal import alarm`
        function, label = load_object(key), reference[1]
        if reference[0].endswith(".py"):
            source = [label, Path(reference[0]).read_bytes().replace(b"\r\n", b"\n").hex()]
    if not callable(function) or inspect.isclass(function):
        raise BadInput(f"{place}: a reward is a built-in name or a function (got {function!r:.60})")
    identity = getattr(function, "identity", None) or source or describe(function)
    config = _options(FunctionConfig, options, place)
    if config.reward_kwargs:  # only then, so that functions without them keep their fingerprints
        identity = [identity, describe_data(config.reward_kwargs)]
    reward = FunctionReward(function, name or label, config, shared["progress"], identity)
    return Part(name or label, float(weight), reward, identity)


def _options(kind: type[Config], options: Mapping[str, Any], place: str) -> Any:
    for key in options:
        if key not in kind.model_fields and key not in kind.refused:
            hint = nearest(str(key), [*kind.model_fields, "weight", "name"])
            raise BadInput(f"{place}: unknown key `{key}`; {hint}")
    return parse(kind, options, place)


def _name_of(function: Any) -> str:
    function = getattr(function, "func", function)  # a partial
    name = getattr(function, "__name__", type(function).__name__)
    return "function" if name == "<lambda>" else name
