"""Runs the tests in a process that holds none of the solution's code, and reaches it only by requests."""

from __future__ import annotations

import builtins
import os

from sapwood.features.unit_tests.inside.wire import Channel, decode, encode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# Each line that the tester writes starts with one of these.
REQUEST = b"?"
OUTCOME = b"="

_channel: Channel
_proxies: dict[int, Any] = {}  # This maps the candidate's number for an object to its proxy here.
_numbers: dict[int, int] = {}  # This maps the id of a proxy back to that number.


def _forward(action: str) -> Callable[..., Any]:
    return lambda *operands: ask(action, *operands)


class SolutionObject:
    """A proxy for an object that stays in the solution's process.

    It equals only itself, and has no order or arithmetic. Comparisons and `in` are never forwarded, because
    they would show the solution what is expected.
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


def _proxy_for(data: list[Any]) -> Any:
    """Returns the proxy for one of the candidate's objects, or a local class for its exception class."""
    tag, number, *names = data
    if number not in _proxies:
        if tag == "exception":
            name = names[0]
            base = getattr(builtins, names[1])
            if not issubclass(base, Exception):
                raise TypeError(base)
            _proxies[number] = base if name == base.__name__ else type(name, (base,), {})
        else:
            _proxies[number] = SolutionObject()
        _numbers[id(_proxies[number])] = number
    return _proxies[number]


def _encode_proxy(value: Any) -> list[Any]:
    if id(value) not in _numbers:
        raise TypeError(f"a test can give the solution only plain values, not a {type(value).__name__}")
    return ["object", _numbers[id(value)]]


def ask(action: str, *operands: Any) -> Any:
    """Has the solution's process carry out an action, and returns its result or raises its exception."""
    _channel.send(encode((action, *operands), _encode_proxy), REQUEST)
    try:
        status, value, detail = decode(_channel.receive(), _proxy_for)
        if status != "value" and not issubclass(value, Exception):
            raise TypeError(value)
    except Exception:
        os._exit(1)  # A malformed answer must fail the test, even one that expects an exception.
    if status != "value":
        if issubclass(value, StopIteration) and action != "next":
            value = RuntimeError  # StopIteration would quietly end a `map` over the cases.
        error = value.__new__(value)  # Some built-in exceptions need more than a message in `__init__`.
        error.args = (detail,)
        raise error
    # Only a call that returns None may change its arguments. Otherwise `f` could pass `f(x) == sorted(x)`
    # by emptying `x`.
    if action == "call" and value is None:
        for original, changed in zip(operands[1], detail, strict=False):
            _update_in_place(original, changed)
    return value


def _update_in_place(original: Any, changed: Any) -> None:
    if isinstance(original, list | bytearray) and type(changed) in (list, bytearray):
        original[:] = changed
    elif isinstance(original, dict | set) and type(changed) in (dict, set):
        original.clear()
        original.update(changed)


class _BuiltInsThenSolution(dict):
    """The `__builtins__` of the tests. A name that is found nowhere else is looked up in the solution."""

    def __missing__(self, name: str) -> Any:
        return ask("look_up", name)


def _importer(project: list[str]) -> Callable[..., Any]:
    """Returns an `__import__` that gets the project's modules, and any that it has gained, as proxies."""
    from importlib.util import find_spec

    def import_module(
        name: str, names: Any = None, local_names: Any = None, members: Any = (), level: int = 0
    ) -> Any:
        top = name.partition(".")[0]
        if top in project or not find_spec(top):
            return ask("import", name, members)
        return __import__(name, names, local_names, members, level)

    return import_module


def connect() -> None:
    """Opens this process's channel, over which `ask` and `report` write."""
    global _channel
    _channel = Channel()


def report(run_step: Callable[[Any], object], steps: list[Any]) -> None:
    """Runs each step, and sends None for a pass or else why it failed. The first step is the set-up."""
    _channel.send("ready")
    for step in steps:
        failure = None
        try:
            run_step(step)
        except BaseException as error:
            failure = f"{type(error).__name__}: {error}"[:500].removesuffix(": ")
        _channel.send(failure, OUTCOME)


def run(
    setup: str, modules: list[str], overridden: list[str], project: list[str] | None, tests: list[str]
) -> None:
    """Runs the set-up code and the snippets. `overridden` names the built-ins that the solution redefines."""
    connect()
    built_ins = _BuiltInsThenSolution(
        {name: value for name, value in vars(builtins).items() if name not in overridden}
    )
    if project is not None:
        built_ins["__import__"] = _importer(project)
    names = {"__name__": "tests", "__builtins__": built_ins} | {name: __import__(name) for name in modules}
    report(lambda code: exec(compile(code, "test", "exec"), names), [setup, *tests])
