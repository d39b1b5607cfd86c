"""Runs call-based tests in the tester's process. The solution gets the arguments, and never the result."""

from __future__ import annotations

import json
import math

from sapwood.features.unit_tests.inside.tester import ask, connect, report

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_ABSOLUTE, _RELATIVE = 1e-5, 1e-6  # LeetCode's results are rounded to five places


def _with_int_keys(table: dict[str, Any]) -> dict[Any, Any]:
    """JSON made strings of the keys. As in APPS, they are taken to have been integers if all can be."""
    try:
        restored = {int(key): value for key, value in table.items()}
    except ValueError:
        return table
    return restored if [*map(str, restored)] == [*table] else table


def _same_float(result: Any, expected: float) -> bool:
    if not isinstance(result, int | float) and type(result).__module__ not in ("fractions", "decimal"):
        return False
    if result == expected or (result != result and expected != expected):
        return True
    if not math.isfinite(expected) or (expected.is_integer() and result % 1 == 0):
        return False  # infinities and whole numbers are exact
    return abs(float(result) - expected) <= max(_ABSOLUTE, _RELATIVE * abs(expected))


def same(result: Any, expected: Any) -> bool:
    """`expected` came from JSON, which has no tuples and whose keys are strings."""
    if isinstance(expected, list):
        is_alike = isinstance(result, list | tuple) and len(result) == len(expected)
        return is_alike and all(map(same, result, expected))
    if isinstance(expected, dict):
        if not isinstance(result, dict) or len(result) != len(expected):
            return False
        spelt = {key if isinstance(key, str) else json.dumps(key): result[key] for key in result}
        return spelt.keys() == expected.keys() and all(same(spelt[key], expected[key]) for key in expected)
    return _same_float(result, expected) if isinstance(expected, float) else result == expected


def _check(function: str, arguments: str, accepted: str) -> None:
    result = ask("entry_point", function)(*json.loads(arguments, object_hook=_with_int_keys))
    if not any(same(result, expected) for expected in json.loads(accepted)):
        raise AssertionError("wrong result")


def run(function: str, calls: list[tuple[str, str]]) -> None:
    connect()
    report(lambda call: _check(function, *call) if call else None, [None, *calls])  # there is no set-up
