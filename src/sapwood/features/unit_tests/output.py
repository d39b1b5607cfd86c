"""Compares what a program printed with what was expected."""

import re
from decimal import Decimal

_TOLERANCE = Decimal("1e-6")  # It is absolute or relative, as most contests allow.
# Digits with a leading zero are not matched as a number, and nor is a version or an address such as 1.2.3.
_NUMBER = re.compile(r"(?<![\w.])(-?(?:0|[1-9]\d*+)(?:\.\d++)?(?:[eE][-+]?\d{1,3})?)(?!\w|\.\d)", re.ASCII)


def same_output(printed: str, expected: str) -> bool:
    """Returns whether two outputs match, ignoring trailing white space and comparing numbers by value."""
    printed = _trimmed(printed)
    expected = _trimmed(expected)
    if printed == expected:
        return True
    # The even parts are text, and the odd parts are numbers.
    printed_parts = _NUMBER.split(printed)
    expected_parts = _NUMBER.split(expected)
    if printed_parts[::2] != expected_parts[::2]:
        return False
    return all(map(_same_number, printed_parts[1::2], expected_parts[1::2]))


def _trimmed(text: str) -> str:
    return "\n".join(line.rstrip() for line in text.rstrip().split("\n"))


def _same_number(printed: str, expected: str) -> bool:
    actual = Decimal(printed)
    target = Decimal(expected)
    # Whole numbers must be exact, because a relative tolerance would let a large count be off by one.
    expects_integer = expected.lstrip("-").isdecimal()
    both_are_whole = actual == actual.to_integral_value() and target == target.to_integral_value()
    if expects_integer or both_are_whole or abs(actual.adjusted()) > 1000:
        return actual == target
    return abs(actual - target) <= _TOLERANCE * max(Decimal(1), abs(target))
