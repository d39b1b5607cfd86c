"""Supplies the imports that the graders of LeetCode, APPS, TACO and LiveCodeBench make for a solution."""

import builtins
import importlib
from functools import cache

from sapwood.features.unit_tests.syntax import bound, loaded, parse

# The members of these modules can be used unqualified. If two have the same member, the first supplies it.
_STAR_IMPORTED = (
    "collections typing functools itertools math heapq bisect operator random statistics copy string re "
    "datetime io sys json"
)
_OTHER_MODULES = ("time", "fractions", "decimal")
_PACKAGES = {
    "np": "import numpy as np",
    **{name: f"from sortedcontainers import {name}" for name in ("SortedList", "SortedDict", "SortedSet")},
}
_RECURSION_LIMIT = 50_000  # This is LiveCodeBench's limit.


@cache
def _import_statements() -> dict[str, str]:
    """Maps each standard-library name that a solution may take for granted to its import statement."""
    statements = {name: f"import {name}" for name in (*_STAR_IMPORTED.split(), *_OTHER_MODULES)}
    for module in map(importlib.import_module, _STAR_IMPORTED.split()):
        for name in getattr(module, "__all__", dir(module)):
            if not name.startswith("_") and not hasattr(builtins, name):  # `pow` stays the built-in.
                statements.setdefault(name, f"from {module.__name__} import {name}")
    return statements


def usual_imports(code: str, function: str) -> str:
    """Returns the code to run before a solution. It imports only the names that `code` uses, for speed."""
    tree = parse(code)
    used = loaded(tree) - {function}  # Otherwise `math` would solve a task that asks for `gcd`.
    lines = [f"__import__('sys').setrecursionlimit({_RECURSION_LIMIT})"]
    lines += [_import_statements()[name] for name in sorted(used & _import_statements().keys())]
    lines += [_PACKAGES[name] for name in sorted((used - bound(tree)) & _PACKAGES.keys())]
    return "\n".join(lines)
