"""Runs the tests. It holds none of the solution's code, and reaches it only through requests."""

from __future__ import annotations

import builtins
import os

from sapwood.features.unit_tests.inside.wire import Channel, decode, encode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

REQUEST, OUTCOME = b"?", b"="
_channel: Channel
_remote: dict[int, Any] = {}  # by the candidate's number for it
_numbers: dict[int, int] = {}  # by the id of the stand-in


def _forward(action: str) -> Callable[..., Any]:
    return lambda *operands: ask(action, *operands)


class SolutionObject:
    """Stands for an object that is not plain. It equals only itself, and has no order or arithmetic.

    Comparisons and `in` are never forwarded: they would show the solution what is expected.
    """

    __getattr__, __setattr__ = _forward("getattr"), _forward("setattr")
    __getitem__, __setitem__ = _forward("getitem"), _forward("setitem")
    __iter__, __next__, __len__ = _forward("iter"), _forward("next"), _forward("len")
    __bool__, __int__, __float__ = _forward("bool"), _forward("int"), _forward("float")
    __str__, __repr__ = _forward("str"), _forward("repr")

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return ask("call", self, arguments, keywords)

    def __instancecheck__(self, value: Any) -> bool:
        return ask("isinstance", value, self)


def _stand_in(data: list[Any]) -> Any:
    tag, number, *names = data
    if number not in _remote:
        if tag == "exception":
            name, base = names[0], getattr(builtins, names[1])
            if not issubclass(base, Exception):
                raise TypeError(base)
            _remote[number] = base if name == base.__name__ else type(name, (base,), {})
        else:
            _remote[number] = SolutionObject()
        _numbers[id(_remote[number])] = number
    return _remote[number]


def _send_back(value: Any) -> list[Any]:
    if id(value) not in _numbers:
        raise TypeError(f"a test can give the solution only plain values, not a {type(value).__name__}")
    return ["object", _numbers[id(value)]]


def ask(action: str, *operands: Any) -> Any:
    _channel.send(encode((action, *operands), _send_back), REQUEST)
    try:
        status, value, detail = decode(_channel.receive(), _stand_in)
        if status != "value" and not issubclass(value, Exception):
            raise TypeError(value)
    except Exception:
        os._exit(1)  # fails the test, even one that expects an exception
    if status != "value":
        if issubclass(value, StopIteration) and action != "next":
            value = RuntimeError  # it would quietly end a `map` over the cases
        error = value.__new__(value)  # some built-in exceptions want more than a message
        error.args = (detail,)
        raise error
    # Only a call that returns None works in place. Otherwise `f(x) == sorted(x)` could empty `x`.
    if action == "call" and value is None:
        for ours, theirs in zip(operands[1], detail, strict=False):
            _update(ours, theirs)
    return value


def _update(ours: Any, theirs: Any) -> None:
    if isinstance(ours, list | bytearray) and type(theirs) in (list, bytearray):
        ours[:] = theirs
    elif isinstance(ours, dict | set) and type(theirs) in (dict, set):
        ours.clear()
        ours.update(theirs)


class _Names(dict):
    """The tests' built-ins. The solution supplies only names that are found nowhere else."""

    def __missing__(self, name: str) -> Any:
        return ask("look_up", name)


def connect() -> None:
    global _channel
    _channel = Channel()


def report(attempt: Callable[[Any], object], steps: list[Any]) -> None:
    """Sends an outcome for the set-up, which is the first step, and for each test: None, or why it failed."""
    _channel.send("ready")
    for step in steps:
        failure = None
        try:
            attempt(step)
        except BaseException as error:
            failure = f"{type(error).__name__}: {error}"[:500].removesuffix(": ")
        _channel.send(failure, OUTCOME)


def run(setup: str, modules: list[str], ceded: list[str], tests: list[str]) -> None:
    connect()
    built_ins = _Names({name: value for name, value in vars(builtins).items() if name not in ceded})
    names = {"__name__": "tests", "__builtins__": built_ins} | {name: __import__(name) for name in modules}
    report(lambda code: exec(compile(code, "test", "exec"), names), [setup, *tests])
