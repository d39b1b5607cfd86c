"""Describes a user's function for a run's fingerprint, so that a resume notices when its code has changed.

A description is plain data that is the same in every process and folder. Changing what these functions return
would stop existing runs from resuming.
"""

import functools
import inspect
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from types import CodeType, FunctionType
from typing import Any

_with_constants = ContextVar("with_constants", default=True)


def describe(value: Any, seen: frozenset[int] = frozenset()) -> Any:
    """Returns a callable's source, with the helpers that it calls in its module and the constants it uses.

    `seen` holds the ids of the callables that are being described already, which ends recursion.
    """
    if _is_constant(value):
        return repr(value)
    if id(value) in seen or not callable(value):
        return None  # Lists, clients and caches change as the reward runs.
    seen |= {id(value)}
    if isinstance(value, functools.partial):
        positional = dict(enumerate((value.func, *value.args)))
        return [_describe_each(positional, seen), _describe_each(value.keywords, seen)]
    if inspect.ismethod(value):
        return [describe(value.__func__, seen), _describe_attributes(value.__self__, seen)]
    if hasattr(value, "__wrapped__"):
        return describe(value.__wrapped__, seen)
    if inspect.isfunction(value):
        used = _helpers_and_constants(value)
        bound = {**inspect.getclosurevars(value).nonlocals, **(value.__kwdefaults__ or {})}
        defaults = dict(enumerate(value.__defaults__ or ()))
        return [
            _source(value),
            _describe_each(used, seen),
            _describe_each(bound, seen),
            _describe_each(defaults, seen),
        ]
    if inspect.isclass(value) or inspect.isbuiltin(value):
        return _source(value)
    return [_source(type(value)), describe(type(value).__call__, seen), _describe_attributes(value, seen)]


def describe_code(value: Any) -> Any:
    """Describes a callable as `describe` does, but leaves out the constants that it reads."""
    token = _with_constants.set(False)
    try:
        return describe(value)
    finally:
        _with_constants.reset(token)


def describe_data(value: Any) -> Any:
    """Describes a setting as `describe` would, but includes the contents of lists and tables."""
    if isinstance(value, Mapping):
        return {str(key): describe_data(member) for key, member in value.items()}
    if isinstance(value, list):
        return [describe_data(member) for member in value]
    return describe(value)


def _helpers_and_constants(function: FunctionType) -> dict[str, Any]:
    """Returns the globals that a function uses, if its module defines them or they are named in capitals."""
    used = {}
    for name in _names_used(function.__code__):
        if name not in function.__globals__:
            continue
        member = function.__globals__[name]
        if getattr(member, "__module__", None) == function.__module__ or name.isupper():
            used[name] = member
    return used


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return value is None or isinstance(value, str | bytes | int | float) or type(value).__name__ == "Pattern"


def _describe_each(values: Mapping[Any, Any], seen: frozenset[int]) -> dict[str, Any]:
    if not _with_constants.get():
        values = {
            name: value
            for name, value in values.items()
            if inspect.isroutine(value) or inspect.isclass(value)
        }
    return {str(name): describe(value, seen) for name, value in values.items()}


def _describe_attributes(owner: Any, seen: frozenset[int]) -> dict[str, Any]:
    public = {key: value for key, value in getattr(owner, "__dict__", {}).items() if key[0] != "_"}
    return _describe_each(public, seen)


def _names_used(code: CodeType) -> Iterator[str]:
    """Yields the global and attribute names in compiled code, including that of nested functions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_used(constant)


def _describe_bytecode(code: CodeType) -> list[Any]:
    constants: list[Any] = []
    for value in code.co_consts:
        if isinstance(value, CodeType):
            constants.append(_describe_bytecode(value))
        elif isinstance(value, frozenset):  # A set's order differs between processes.
            constants.append(sorted(map(repr, value)))
        else:
            constants.append(repr(value))
    return [code.co_code.hex(), code.co_names, constants]


def _source(value: Any) -> Any:
    """Returns the source of a function or class or, where that is unavailable, its bytecode or name."""
    # The "source" of a lambda is the whole statement around it, which may be the call that starts the run.
    if value.__name__ != "<lambda>":
        try:
            return inspect.getsource(value)
        except (OSError, TypeError):  # It was typed at a prompt, or is not written in Python.
            pass
    return _describe_bytecode(value.__code__) if inspect.isfunction(value) else value.__qualname__
