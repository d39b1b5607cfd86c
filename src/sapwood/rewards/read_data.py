"""Hashes the data that a user's function reads from outside itself, so that a resume notices a change to it.

That is its globals, closures, defaults and attributes, and those of the user's helpers that it calls.
"""

import dis
import functools
import hashlib
import inspect
import os
import re
import sysconfig
from collections.abc import Iterator, Mapping, Set
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

_MAX_DEPTH = 8  # How far helpers and objects are followed into each other.
_LIBRARY_FOLDERS = (
    *{sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")},
    str(Path(__file__).parents[1]),
)


def read_data(function: Any) -> dict[str, str]:
    """Returns a hash of each variable that the function reads, by its name."""
    found: dict[str, str] = {}
    _visit("", function, found, set(), 0)
    return found


def _visit(name: str, value: Any, found: dict[str, str], seen: set[int], depth: int) -> None:
    if _is_data(value):
        try:
            text = _canonical(value, {})
        except RecursionError:
            text = "too deep to read"
        except RuntimeError:  # Another thread is changing it, so it is state. It must differ from any hash.
            text = os.urandom(8).hex()
        found[name] = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
    elif id(value) not in seen and depth < _MAX_DEPTH:
        seen.add(id(value))
        for member_name, member in _members(value):
            _visit(f"{name}.{member_name}".strip("."), member, found, seen, depth + 1)


def _members(value: Any) -> Iterator[tuple[str, Any]]:
    """Yields what a function, a class, a module or an object refers to, if it is the user's own."""
    if isinstance(value, functools.partial):
        yield "", value.func
        yield from ((f"argument {number}", given) for number, given in enumerate(value.args, 1))
        yield from value.keywords.items()
    elif inspect.ismethod(value):
        yield from (("", value.__func__), ("self", value.__self__))
    elif inspect.isfunction(value):
        if hasattr(value, "__wrapped__"):
            yield "", value.__wrapped__
        elif _is_users(value.__code__.co_filename):
            yield from _variables(value)
    elif isinstance(value, ModuleType):
        file = Path(getattr(value, "__file__", None) or "")
        if file.is_file() and _is_users(str(file)) and value.__name__ != "__main__":
            yield "source", file.read_bytes()
    elif inspect.isclass(value):
        for owner in filter(_is_users_class, value.__mro__):
            yield from ((key, member) for key, member in vars(owner).items() if not key.startswith("__"))
    elif _is_users_class(type(value)):
        yield from (("", type(value)), ("", inspect.getattr_static(value, "__call__", None)))
        yield from list(getattr(value, "__dict__", {}).items())
    elif callable(value) and hasattr(value, "__wrapped__"):  # Such as a function under `lru_cache`.
        yield "", value.__wrapped__


def _variables(function: FunctionType) -> Iterator[tuple[str, Any]]:
    yield "code", _source(function.__code__)
    for name in sorted(set(_globals_read(function.__code__)) & function.__globals__.keys()):
        yield name, function.__globals__[name]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # The variable has not been assigned yet.
            continue
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.default is not parameter.empty:
            yield name, parameter.default


def _globals_read(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_read(constant)


def _source(code: CodeType) -> str:
    """Returns the function's source, so that a helper from another module counts too."""
    try:
        return inspect.getsource(code) if code.co_name != "<lambda>" else ""
    except OSError:  # It was typed at a prompt.
        return ""


def _is_users(file: str | None) -> bool:
    return file is not None and not file.startswith((*_LIBRARY_FOLDERS, "<frozen"))


def _is_users_class(cls: type) -> bool:
    module = inspect.getmodule(cls)
    return module is None or module.__name__ == "__main__" or _is_users(getattr(module, "__file__", None))


def _is_data(value: Any) -> bool:
    plain = str | bytes | int | float | np.generic | np.ndarray | os.PathLike | re.Pattern
    return value is None or isinstance(value, plain | list | tuple | set | frozenset | dict)


def _canonical(value: Any, containers: dict[int, tuple[Any, str]]) -> str:
    """Returns a text that is the same for equal data in every process.

    `containers` has those that were met already, so that each is read once, even in a graph with cycles.
    """
    if not _is_data(value):  # The `repr` of any other object may hold its address.
        return getattr(value, "__name__", type(value).__name__) if callable(value) else type(value).__name__
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return f"{value.shape}{hashlib.sha256(value.tobytes()).hexdigest()}"
    if not isinstance(value, list | tuple | Set | Mapping | np.ndarray):
        return repr((value.pattern, value.flags) if isinstance(value, re.Pattern) else value)
    if id(value) not in containers:
        containers[id(value)] = value, "a cycle"  # Holding the value keeps its id from being reused.
        if isinstance(value, Mapping):
            texts = sorted(
                f"{_canonical(key, containers)}: {_canonical(one, containers)}" for key, one in value.items()
            )
        elif isinstance(value, Set):
            texts = sorted(_canonical(member, containers) for member in value)
        else:
            members = value.ravel() if isinstance(value, np.ndarray) else value
            texts = [_canonical(member, containers) for member in members]
        containers[id(value)] = value, f"[{hashlib.sha256(repr(texts).encode()).hexdigest()}]"
    return containers[id(value)][1]
