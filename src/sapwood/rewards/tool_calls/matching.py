"""Decides whether a list of tool calls is the expected one, and says what differs."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from sapwood.chat.calls import Call, Schemas, parameters_of, required_parameters, schema_of
from sapwood.data.expected_calls import OPTIONAL, ExpectedCall, is_choices

_IGNORED_BY_BFCL = re.compile(r"[ ,./\-_*^]")


def mismatch(calls: Sequence[Call], expected: Sequence[ExpectedCall], tools: Schemas) -> str | None:
    """Returns why the calls are not the expected ones in any order, or None if they are."""
    if broken := next((call for call in calls if "error" in call), None):
        return f"a call cannot be read: {broken['error']}"
    if len(calls) != len(expected):
        return f"calls made: {len(calls)}; expected: {len(expected)}"
    if not calls:
        return None
    faults = [[_fault(call["function"], wanted, tools) for call in calls] for wanted in expected]
    # One call may fit several expectations, so taking the first that fits could refuse a right reply.
    # Among wrong pairs, those of one name cost less, so that the note is about their arguments.
    costs = np.array(
        [
            [
                bool(fault) + (call["function"]["name"] != wanted.name)
                for call, fault in zip(calls, row, strict=True)
            ]
            for wanted, row in zip(expected, faults, strict=True)
        ]
    )
    pairs = zip(*linear_sum_assignment(costs), strict=True)
    return next((fault for row, column in pairs if (fault := faults[row][column])), None)


def _fault(call: Mapping[str, Any], expected: ExpectedCall, tools: Schemas) -> str | None:
    name, given = call["name"], call["arguments"]
    if name != expected.name:
        return f"`{name:.80}` was called, and not `{expected.name}`"
    schema = schema_of(name, tools)
    if expected.has_choices:
        key = _first_unaccepted(given, expected.arguments)
        key = next((one for one in required_parameters(schema) if one not in given), key)
    else:
        defaults = {
            key: parameter["default"]
            for key, parameter in parameters_of(schema).items()
            if isinstance(parameter, Mapping) and "default" in parameter
        }
        key = _first_unequal(_with_defaults(given, defaults), _with_defaults(expected.arguments, defaults))
    if key is None:
        return None
    if key not in given:
        return f"`{name}` lacks the argument `{key}`"
    if key not in expected.arguments:
        return f"`{name}` should not have the argument `{key:.80}`"
    return (
        f"the argument `{key}` of `{name}` is {given[key]!r:.80}; expected: {expected.arguments[key]!r:.80}"
    )


def _with_defaults(arguments: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    return {**defaults, **{key: value for key, value in arguments.items() if value is not None}}


def _first_unequal(given: Mapping[str, Any], expected: Mapping[str, Any]) -> str | None:
    """Returns a key at which two objects differ. A null is the same as no value, since Arrow pads with it."""
    return next((key for key in {**expected, **given} if not _equal(given.get(key), expected.get(key))), None)


def _equal(given: Any, expected: Any) -> bool:
    """Compares JSON values. 2 is 2.0, but true is not 1."""
    if isinstance(given, Mapping) and isinstance(expected, Mapping):
        return _first_unequal(given, expected) is None
    if isinstance(given, list) and isinstance(expected, list | tuple):
        return len(given) == len(expected) and all(map(_equal, given, expected))
    return isinstance(given, bool) == isinstance(expected, bool) and given == expected


def _first_unaccepted(given: Mapping[str, Any], choices: Mapping[str, list[Any]]) -> str | None:
    """Returns a key that is missing, unexpected, or has none of its accepted values."""
    for key in {**choices, **given}:
        if key not in given:
            if OPTIONAL not in choices[key]:
                return key
        elif not any(_accepts(choice, given[key]) for choice in _real_choices(choices.get(key, []))):
            return key
    return None


def _real_choices(choices: list[Any]) -> list[Any]:
    """As in BFCL, an optional text or list may also be given empty. An optional number may not."""
    real = [choice for choice in choices if choice != OPTIONAL]
    if len(real) == len(choices):
        return real
    kinds = {type(choice) for choice in real if choice is not None} or {str, list}
    return real + [kind() for kind in (str, list) if kind in kinds]


def _accepts(choice: Any, given: Any) -> bool:
    if isinstance(choice, str) and isinstance(given, str):
        return _loosely(choice) == _loosely(given)
    if isinstance(choice, list) and isinstance(given, list):
        return len(choice) == len(given) and all(map(_accepts, choice, given))
    if is_choices(choice) and isinstance(given, Mapping):
        return _first_unaccepted(given, choice) is None
    return _equal(given, choice)


def _loosely(text: str) -> str:
    return _IGNORED_BY_BFCL.sub("", text).lower().replace("'", '"')
