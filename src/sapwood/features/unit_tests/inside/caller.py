"""Runs call-based tests in the tester's process. The solution never sees the expected result."""

from __future__ import annotations

import json
import math

from sapwood.features.unit_tests.inside.tester import ask, connect, report

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_ABSOLUTE_TOLERANCE = 1e-5  # LeetCode's results are rounded to five places.
_RELATIVE_TOLERANCE = 1e-6


def _with_int_keys(table: dict[str, Any]) -> dict[Any, Any]:
    """Turns a JSON object's keys back into integers if all of them look like integers, as APPS does."""
    try:
        restored = {int(key): value for key, value in table.items()}
    except ValueError:
        return table
    return restored if [*map(str, restored)] == [*table] else table


def _same_float(result: Any, expected: float) -> bool:
    if not isinstance(result, int | float) and type(result).__module__ not in ("fractions", "decimal"):
        return False
    if result == expected or (result != result and expected != expected):  # Only NaN differs from itself.
        return True
    if not math.isfinite(expected) or (expected.is_integer() and result % 1 == 0):
        return False  # Infinities and whole numbers must be exact.
    return abs(float(result) - expected) <= max(_ABSOLUTE_TOLERANCE, _RELATIVE_TOLERANCE * abs(expected))


def same(result: Any, expected: Any) -> bool:
    """Returns whether a result matches an expected value that came from JSON.

    A tuple matches a list, keys are compared as JSON spells them, and floats have a tolerance.
    """
    if isinstance(expected, list):
        is_alike = isinstance(result, list | tuple) and len(result) == len(expected)
        return is_alike and all(map(same, result, expected))
    if isinstance(expected, dict):
        if not isinstance(result, dict) or len(result) != len(expected):
            return False
        by_json_key = {key if isinstance(key, str) else json.dumps(key): result[key] for key in result}
        return by_json_key.keys() == expected.keys() and all(
            same(by_json_key[key], expected[key]) for key in expected
        )
    return _same_float(result, expected) if isinstance(expected, float) else result == expected


def _check(function: str, arguments: str, accepted: str) -> None:
    result = ask("entry_point", function)(*json.loads(arguments, object_hook=_with_int_keys))
    if not any(same(result, expected) for expected in json.loads(accepted)):
        raise AssertionError("wrong result")


def run(function: str, calls: list[tuple[str, str]]) -> None:
    """Reports the outcome of each call, which is a pair of JSON texts: arguments and accepted results."""

    def run_step(call: tuple[str, str] | None) -> None:
        if call:
            _check(function, *call)

    connect()
    report(run_step, [None, *calls])  # None stands for the set-up, which these tests do not have.
