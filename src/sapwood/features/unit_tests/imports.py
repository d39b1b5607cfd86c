"""The imports that LeetCode, APPS, TACO and LiveCodeBench make on a solution's behalf."""

import builtins
import importlib
from functools import cache

from sapwood.features.unit_tests.syntax import bound, loaded, parse

# Of two modules with the same member, the first supplies it.
_OPENED = (
    "collections typing functools itertools math heapq bisect operator random statistics copy string re "
    "datetime io sys json"
)
_OTHER_MODULES = ("time", "fractions", "decimal")
_PACKAGES = {
    "np": "import numpy as np",
    **{name: f"from sortedcontainers import {name}" for name in ("SortedList", "SortedDict", "SortedSet")},
}
_RECURSION_LIMIT = 50_000  # LiveCodeBench's


@cache
def _statements() -> dict[str, str]:
    statements = {name: f"import {name}" for name in (*_OPENED.split(), *_OTHER_MODULES)}
    for module in map(importlib.import_module, _OPENED.split()):
        for name in getattr(module, "__all__", dir(module)):
            if not name.startswith("_") and not hasattr(builtins, name):  # `pow` stays the built-in
                statements.setdefault(name, f"from {module.__name__} import {name}")
    return statements


def usual_imports(code: str, function: str) -> str:
    """Code to run before a solution. It imports only what the solution names, so it is quick."""
    tree = parse(code)
    used = loaded(tree) - {function}  # or `math` would solve a task that asks for `gcd`
    lines = [f"__import__('sys').setrecursionlimit({_RECURSION_LIMIT})"]
    lines += [_statements()[name] for name in sorted(used & _statements().keys())]
    lines += [_PACKAGES[name] for name in sorted((used - bound(tree)) & _PACKAGES.keys())]
    return "\n".join(lines)
