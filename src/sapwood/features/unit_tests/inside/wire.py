"""Encodes the values that pass between the tests and the solution, as JSON.

Decoding builds only the plain types listed here, so a value cannot carry the solution's code with it.
"""

from __future__ import annotations

import json
import os
import sys

TYPE_CHECKING = False  # Importing `typing` would slow every start.
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_BUILT_IN: list[Any] = [
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    bytearray,
    dict,
    range,
    slice,
    type(None),
    object,
]
_TYPES: dict[str, Any] = {cls.__name__: cls for cls in (*_BUILT_IN, *_COLLECTIONS.values())}
# Each of these types is sent as the arguments from which its constructor rebuilds the value.
_REBUILT: dict[str, Callable[[Any], Any]] = {
    "builtins.complex": lambda value: (value.real, value.imag),
    "builtins.range": lambda value: (value.start, value.stop, value.step),
    "builtins.slice": lambda value: (value.start, value.stop, value.step),
    "builtins.bytearray": lambda value: (bytes(value),),
    "collections.deque": lambda value: (list(value), value.maxlen),
    "decimal.Decimal": lambda value: (str(value),),
    "fractions.Fraction": lambda value: (value.numerator, value.denominator),
    "datetime.date": lambda value: (value.year, value.month, value.day),
    "datetime.datetime": lambda value: (*value.timetuple()[:6], value.microsecond, value.tzinfo),
    "datetime.time": lambda value: (value.hour, value.minute, value.second, value.microsecond, value.tzinfo),
    "datetime.timedelta": lambda value: (value.days, value.seconds, value.microseconds),
    "datetime.timezone": lambda value: (value.utcoffset(None),),
}


def encode(value: Any, encode_other: Callable[[Any], list[Any]]) -> Any:
    """Returns a value as JSON data: a scalar, or a list that starts with a tag.

    `encode_other` is called for any object that is not of a plain type.
    """
    cls: Any = type(value)
    if value is None or cls in (bool, float, str) or (cls is int and value.bit_length() < 64):
        return value
    name = f"{cls.__module__}.{cls.__name__}"
    if name in _REBUILT:
        return [name, *(encode(part, encode_other) for part in _REBUILT[name](value))]
    if cls.__module__ == "numpy" and hasattr(value, "tolist"):
        return encode(value.tolist(), encode_other)
    if cls is type and value in _TYPES.values():
        return ["type", value.__name__]
    if hasattr(cls.__eq__, "__code__") and cls.__module__ != "collections":
        return encode_other(value)  # It overrides equality, so it cannot be sent as its base type.
    if isinstance(value, int):
        return ["int", hex(value)]  # Python limits the number of digits in base ten.
    if isinstance(value, float | str):
        return value
    if isinstance(value, bytes):
        return ["bytes", value.hex()]
    if isinstance(value, dict):
        return ["dict", *(encode(part, encode_other) for item in value.items() for part in item)]
    for tag, base in _COLLECTIONS.items():
        if isinstance(value, base):
            return [tag, *(encode(item, encode_other) for item in value)]
    return encode_other(value)


def decode(data: Any, decode_other: Callable[[list[Any]], Any]) -> Any:
    """Rebuilds a value from `encode`. `decode_other` is called for any list with an unknown tag."""
    if isinstance(data, dict):
        raise ValueError("not an encoded value")
    if not isinstance(data, list):
        return data
    tag, *rest = data
    if tag == "int":
        return int(rest[0], 16)
    if tag == "bytes":
        return bytes.fromhex(rest[0])
    if tag == "type":
        return _TYPES[rest[0]]
    if tag != "dict" and tag not in _COLLECTIONS and tag not in _REBUILT:
        return decode_other(data)
    parts = [decode(part, decode_other) for part in rest]
    if tag == "dict":
        return dict(zip(parts[::2], parts[1::2], strict=True))
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](parts)
    module, name = tag.split(".")
    return getattr(__import__(module), name)(*parts)


class Channel:
    """Sends and receives lines of JSON over the process's original stdin and stdout.

    It points both at the null device for all other code, so that a `print` is not mistaken for a message.
    """

    def __init__(self) -> None:
        self._in = os.fdopen(os.dup(0), "rb")
        self._out = os.fdopen(os.dup(1), "wb")
        null_device = os.open(os.devnull, os.O_RDWR)
        os.dup2(null_device, sys.stdin.fileno())
        os.dup2(null_device, sys.stdout.fileno())

    def send(self, message: Any, prefix: bytes = b"") -> None:
        self._out.write(prefix + json.dumps(message, separators=(",", ":")).encode() + b"\n")
        self._out.flush()

    def receive(self) -> Any:
        return json.loads(self._in.readline())
