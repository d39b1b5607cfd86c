"""Applies one rule to the rewards, tools, environment and agent that the user wrote.

A resume compares their code and the data that they read. A variable that changed while the run was training,
such as a counter or a cache, is state and is not compared.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from sapwood.rewards.identity import describe_code
from sapwood.rewards.read_data import read_data
from sapwood.runs.hashes import hash_value
from sapwood.trainer.inputs import StageInputs
from sapwood.trainer.manifest import Manifest, stage_prefix
from sapwood.utils.usercode import load_object, split_reference


@dataclass
class UserFunction:
    """A function or a class of the user's, with the data that it read when the run was started."""

    function: Any
    settings: Any  # Whatever else its hash in the manifest depends on, such as its weight.
    is_named: bool  # The recipe names it, as in `file.py:function`, and does not hold it.
    pin_hash: Callable[[str], None]  # Replaces its hash in the manifest.
    data: dict[str, str] = field(init=False)
    state: set[str] = field(default_factory=set)  # The variables that have been seen to change.

    def __post_init__(self) -> None:
        self.data = read_data(self.function)
        self._code = hash_value([describe_code(self.function), self.settings])

    def record(self) -> dict[str, Any]:
        """Returns its entry for the manifest, after looking which variables have changed by now."""
        self.state |= _differing(self.data, read_data(self.function))
        data = {name: digest for name, digest in self.data.items() if name not in self.state}
        return {"code": self._code, "data": data, "state": sorted(self.state)}

    def compare(self, earlier: Mapping[str, Any]) -> list[str] | None:
        """Returns the variables that differ from an earlier `record`, or None if the code itself does."""
        if earlier["code"] != self._code:
            return None
        self.state |= set(earlier["state"])
        differing = _differing(earlier["data"], self.data)
        # State that began as None may have become an object, whose attributes are then state too.
        prefixes = tuple(f"{name}." for name in self.state)
        return sorted(name for name in differing - self.state if not name.startswith(prefixes))


def _differing(one: Mapping[str, str], other: Mapping[str, str]) -> set[str]:
    return {name for name in one.keys() | other.keys() if one.get(name) != other.get(name)}


class UserData:
    """The user's functions in all stages of a run, each under its kind and its name in the manifest."""

    def __init__(self, stages: Sequence[StageInputs]) -> None:
        self._functions: dict[tuple[str, str], UserFunction] = {}
        for number, inputs in enumerate(stages):
            for entry_name, entry in inputs.entries.items():
                for kind, name, function in _functions_of(entry):
                    self._functions[kind, stage_prefix(number, entry_name) + name] = function

    def record(self) -> dict[str, Any]:
        """Returns the manifest's `user_data`."""
        return {f"{kind}: {name}": function.record() for (kind, name), function in self._functions.items()}

    def compare(self, earlier: Manifest) -> dict[tuple[str, str], list[str]]:
        """Applies the rule to the functions' hashes. Returns the variables that differ, by kind and name.

        A function from Python gets its earlier hash if only its state differs, and a new one if its data
        does. A named function's hash is left alone, since `verify` must be able to compute it again.
        """
        changed = {}
        for (kind, name), function in self._functions.items():
            record = earlier.get("user_data", {}).get(f"{kind}: {name}")
            variables = function.compare(record) if record and name in earlier[kind] else None
            if variables:
                changed[kind, name] = variables
            if variables is not None and not function.is_named:
                earlier_hash = earlier[kind][name]
                function.pin_hash(hash_value([earlier_hash, function.data]) if variables else earlier_hash)
        return changed

    def describe(self, changed: Mapping[tuple[str, str], list[str]], named: bool) -> list[str]:
        """Says what differs for the functions that the recipe names, or else for those that it holds."""
        return [
            f"`{name}` reads {', '.join(f'`{variable}`' for variable in variables[:5])}, which changed"
            for (kind, name), variables in changed.items()
            if self._functions[kind, name].is_named == named
        ]


def _functions_of(inputs: StageInputs) -> Iterator[tuple[str, str, UserFunction]]:
    scorers = {"": inputs.scorer} | (
        {} if inputs.eval_scorer is inputs.scorer else {"eval.": inputs.eval_scorer}
    )
    for prefix, scorer in scorers.items():
        for part in scorer.user_functions():
            reward: Any = part.reward
            if not hasattr(reward.function, "identity"):  # With one, the user says what decides its scores.
                function = partial(reward.function, **reward.config.reward_kwargs)
                pin = partial(scorer.pinned_hashes.__setitem__, part.name)
                yield (
                    "rewards",
                    prefix + part.name,
                    UserFunction(function, part.weight, isinstance(part.key, str), pin),
                )

    recipe = inputs.recipe
    code = {f"tool {number}": entry for number, entry in enumerate(recipe.tools, 1)}
    code |= {"class": recipe.env, "agent": recipe.agent}
    for name, entry in code.items():
        is_named = isinstance(entry, str) and split_reference(entry) is not None
        if is_named or callable(entry):
            pin = partial(inputs.env_hashes.__setitem__, name)
            yield "env", name, UserFunction(load_object(entry) if is_named else entry, None, is_named, pin)
