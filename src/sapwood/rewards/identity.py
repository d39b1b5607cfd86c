"""Describes a user's reward in a way that changes with its code, and not with the process or folder."""

import functools
import inspect
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any


def describe(value: Any, seen: frozenset[int] = frozenset()) -> Any:
    """Source code, with the helpers that it calls in its own module and the constants bound to it."""
    if _is_constant(value):
        return repr(value)
    if id(value) in seen or not callable(value):
        return None  # lists, clients and caches change as the reward runs
    seen |= {id(value)}
    if isinstance(value, functools.partial):
        return [_each(dict(enumerate((value.func, *value.args))), seen), _each(value.keywords, seen)]
    if inspect.ismethod(value):
        return [describe(value.__func__, seen), _attributes(value.__self__, seen)]
    if hasattr(value, "__wrapped__"):
        return describe(value.__wrapped__, seen)
    if inspect.isfunction(value):
        used = {
            name: member
            for name in _names(value.__code__)
            if name in value.__globals__
            and (
                getattr(member := value.__globals__[name], "__module__", None) == value.__module__
                or name.isupper()
            )
        }
        bound = {**inspect.getclosurevars(value).nonlocals, **(value.__kwdefaults__ or {})}
        defaults = dict(enumerate(value.__defaults__ or ()))
        return [_source(value), _each(used, seen), _each(bound, seen), _each(defaults, seen)]
    if inspect.isclass(value) or inspect.isbuiltin(value):
        return _source(value)
    return [_source(type(value)), describe(type(value).__call__, seen), _attributes(value, seen)]


def describe_data(value: Any) -> Any:
    """As `describe`, for settings, whose lists and tables count too."""
    if isinstance(value, Mapping):
        return {str(key): describe_data(member) for key, member in value.items()}
    return [*map(describe_data, value)] if isinstance(value, list) else describe(value)


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return value is None or isinstance(value, str | bytes | int | float) or type(value).__name__ == "Pattern"


def _each(values: Mapping[Any, Any], seen: frozenset[int]) -> dict[str, Any]:
    return {str(name): describe(value, seen) for name, value in values.items()}


def _attributes(owner: Any, seen: frozenset[int]) -> dict[str, Any]:
    return _each({key: value for key, value in getattr(owner, "__dict__", {}).items() if key[0] != "_"}, seen)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _compiled(code: CodeType) -> list[Any]:
    constants = [
        _compiled(value)
        if isinstance(value, CodeType)
        else sorted(map(repr, value))
        if isinstance(value, frozenset)
        else repr(value)
        for value in code.co_consts
    ]
    return [code.co_code.hex(), code.co_names, constants]


def _source(value: Any) -> Any:
    # The "source" of a lambda is the whole statement around it, which may be the call that starts the run.
    if value.__name__ != "<lambda>":
        try:
            return inspect.getsource(value)
        except (OSError, TypeError):  # typed at a prompt, or not written in Python
            pass
    return _compiled(value.__code__) if inspect.isfunction(value) else value.__qualname__
