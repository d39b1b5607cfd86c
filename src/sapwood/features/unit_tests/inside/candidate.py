"""Loads the solution and answers the tester's requests. Nothing that this process says is trusted."""

from __future__ import annotations

import builtins
import operator

from sapwood.features.unit_tests.inside.meter import FILE, new_module, start
from sapwood.features.unit_tests.inside.wire import Channel, decode, encode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def _import(name: str, members: Any) -> Any:
    module = __import__(name, fromlist=members)
    if members == ("*",):  # The tester's proxy cannot list the module's names in any other way.
        vars(module).setdefault("__all__", [key for key in vars(module) if not key.startswith("_")])
    return module


def serve(code: str, imports: str) -> None:
    """Runs `imports` and the solution, and then answers requests until the process is ended.

    A request is an action's name and its operands. Each answer starts with the count of executed lines.
    """
    channel = Channel()
    names = new_module("solution")
    kept: dict[int, Any] = {}  # Objects that cannot be sent stay here, and the tester gets their numbers.
    numbers: dict[int, int] = {}  # This maps the id of a kept object to its number.

    def keep(value: Any) -> list[Any]:
        """Keeps an object in this process, and returns the reference to send in its place."""
        number = numbers.setdefault(id(value), len(numbers))
        kept[number] = value
        if isinstance(value, type) and issubclass(value, Exception):
            base = next(cls for cls in value.__mro__ if getattr(builtins, cls.__name__, None) is cls)
            return ["exception", number, value.__name__, base.__name__]
        return ["object", number]

    def look_up(name: str) -> Any:
        if name not in names:
            raise NameError(f"the solution does not define `{name}`")
        return names[name]

    def entry_point(name: str) -> Any:
        """Returns the method of a new `Solution`, as on LeetCode, or else the plain function."""
        owner: Any = names.get("Solution")
        return getattr(owner(), name) if hasattr(owner, name) else look_up(name)

    actions: dict[str, Any] = {
        "entry_point": entry_point,
        "look_up": look_up,
        "import": _import,
        "call": lambda function, arguments, keywords: function(*arguments, **keywords),
        "getitem": operator.getitem,
        "setitem": operator.setitem,
    }
    for function in (getattr, setattr, isinstance, iter, next, len, bool, int, float, str, repr):
        actions[function.__name__] = function

    channel.send("ready")
    request = channel.receive()
    compiled = compile(code, FILE, "exec")
    exec(imports, names)
    read_meter = start()
    exec(compiled, names)
    while True:
        action, *operands = decode(request, lambda data: kept[data[1]])
        try:
            value = actions[action](*operands)
            # A call that returns None may have worked in place, so its arguments are sent back.
            changed = operands[1] if action == "call" and value is None else ()
            answer = encode(("value", value, changed), keep)
        except Exception as error:
            answer = encode(("error", type(error), str(error)[:500]), keep)
        channel.send(answer, prefix=f"{read_meter()} ".encode())
        request = channel.receive()
