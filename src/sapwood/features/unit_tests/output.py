"""Compares what a program printed with what was expected."""

import re
from decimal import Decimal

_TOLERANCE = Decimal("1e-6")  # absolute or relative, as most contests allow
# With a leading zero it is a string of digits, and with two points a version or an address.
_NUMBER = re.compile(r"(?<![\w.])(-?(?:0|[1-9]\d*+)(?:\.\d++)?(?:[eE][-+]?\d{1,3})?)(?!\w|\.\d)", re.ASCII)


def same_output(printed: str, expected: str) -> bool:
    """White space at the ends of lines and of the text is ignored, and numbers are compared by value."""
    ours, theirs = _trimmed(printed), _trimmed(expected)
    if ours == theirs:
        return True
    our_parts, their_parts = _NUMBER.split(ours), _NUMBER.split(theirs)  # text and numbers by turns
    return our_parts[::2] == their_parts[::2] and all(map(_same_number, our_parts[1::2], their_parts[1::2]))


def _trimmed(text: str) -> str:
    return "\n".join(line.rstrip() for line in text.rstrip().split("\n"))


def _same_number(printed: str, expected: str) -> bool:
    given, wanted = Decimal(printed), Decimal(expected)
    # A relative tolerance would let a large count be off by one.
    is_exact = expected.lstrip("-").isdecimal() or all(x == x.to_integral_value() for x in (given, wanted))
    if is_exact or abs(given.adjusted()) > 1000:
        return given == wanted
    return abs(given - wanted) <= _TOLERANCE * max(Decimal(1), abs(wanted))
