"""Plain values as JSON. Decoding builds only the types listed here, so a value carries no behaviour."""

from __future__ import annotations

import json
import os
import sys

TYPE_CHECKING = False  # importing `typing` would slow every start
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
_TYPES: dict[str, Any] = {kind.__name__: kind for kind in (*_BUILT_IN, *_COLLECTIONS.values())}
# For each further type, the arguments that rebuild a value of it.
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


def encode(value: Any, other: Callable[[Any], list[Any]]) -> Any:
    """`other` encodes whatever is not plain."""
    kind: Any = type(value)
    if value is None or kind in (bool, float, str) or (kind is int and value.bit_length() < 64):
        return value
    name = f"{kind.__module__}.{kind.__name__}"
    if name in _REBUILT:
        return [name, *(encode(part, other) for part in _REBUILT[name](value))]
    if kind.__module__ == "numpy" and hasattr(value, "tolist"):
        return encode(value.tolist(), other)
    if kind is type and value in _TYPES.values():
        return ["type", value.__name__]
    if hasattr(kind.__eq__, "__code__") and kind.__module__ != "collections":
        return other(value)  # it has its own idea of equality, so it is not the value that it inherits
    if isinstance(value, int):
        return ["int", hex(value)]  # in base ten, Python limits the digits
    if isinstance(value, float | str):
        return value
    if isinstance(value, bytes):
        return ["bytes", value.hex()]
    if isinstance(value, dict):
        return ["dict", *(encode(part, other) for item in value.items() for part in item)]
    for tag, base in _COLLECTIONS.items():
        if isinstance(value, base):
            return [tag, *(encode(item, other) for item in value)]
    return other(value)


def decode(data: Any, other: Callable[[list[Any]], Any]) -> Any:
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
        return other(data)
    parts = [decode(part, other) for part in rest]
    if tag == "dict":
        return dict(zip(parts[::2], parts[1::2], strict=True))
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](parts)
    module, name = tag.split(".")
    return getattr(__import__(module), name)(*parts)


class Channel:
    """Takes over stdin and stdout, so that nothing printed or read is mistaken for a message."""

    def __init__(self) -> None:
        self._in, self._out = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        nothing = os.open(os.devnull, os.O_RDWR)
        os.dup2(nothing, sys.stdin.fileno())
        os.dup2(nothing, sys.stdout.fileno())

    def send(self, message: Any, prefix: bytes = b"") -> None:
        self._out.write(prefix + json.dumps(message, separators=(",", ":")).encode() + b"\n")
        self._out.flush()

    def receive(self) -> Any:
        return json.loads(self._in.readline())
