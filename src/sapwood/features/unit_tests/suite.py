"""Reads a row's tests, and refuses those that could not tell a solution from nothing."""

import ast
import builtins
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sapwood.episode import Task
from sapwood.errors import BadInput
from sapwood.features.unit_tests.columns import CallTest, read_tests
from sapwood.features.unit_tests.syntax import DEFINITIONS, bound, defined, loaded, parse, try_parse

_BUILT_INS = frozenset(vars(builtins))


@dataclass(frozen=True)
class Suite:
    snippets: tuple[str, ...] = ()
    cases: tuple[tuple[str, str], ...] = ()  # stdin, and the expected stdout
    setup: str = ""
    wanted: frozenset[str] = frozenset()  # the names that the solution must supply
    modules: tuple[str, ...] = ()  # used by the tests without an import
    stub: str = ""  # a prompt that is itself the start of the solution
    reference: str | None = None
    calls: tuple[CallTest, ...] = ()
    function: str = ""  # the name that the calls go to
    assumes_imports: bool = False

    def __len__(self) -> int:
        return len(self.snippets) + len(self.calls) + len(self.cases)


def read_suite(task: Task) -> Suite:
    try:
        return _read(task.columns)
    except BadInput as error:
        raise BadInput(f"{task.place}: unit_tests: {error}") from None


def _text(row: Mapping[str, Any], *names: str) -> str:
    for name in names:
        if value := row.get(name):
            if not isinstance(value, str):
                raise BadInput(f"`{name}` must be text, not {type(value).__name__}")
            return value
    return ""


def _parse(code: str, what: str) -> ast.Module:
    try:
        return parse(code)
    except SyntaxError as error:
        raise BadInput(f"{what} is not valid Python: {error}") from None


def _read(row: Mapping[str, Any]) -> Suite:
    tests = read_tests(row)
    entry_point, setup = _text(row, "entry_point"), _text(row, "test_setup_code")
    if entry_point and not entry_point.isidentifier():
        raise BadInput(f"`entry_point` must be the name of a function, not {entry_point!r:.60}")
    reference = _text(row, "code", "solution", "canonical_solution")
    _parse(setup, "`test_setup_code`")

    stub, prompt = "", row.get("prompt")
    if isinstance(prompt, str) and (tree := try_parse(prompt)) and entry_point in defined(tree):
        stub = prompt.rstrip() + "\n"
        setup = f"{stub}del {entry_point}\n{setup}"  # the tests get their own copy of its helpers
        if reference.lstrip("\r\n")[:1] in (" ", "\t"):
            reference = stub + reference
    solved = defined(tree) if (tree := try_parse(reference)) else set()
    if not entry_point and len(solved) == 1:
        (entry_point,) = solved

    snippets, trees = {}, {}
    for number, test in tests.snippets.items():
        snippets[number] = _with_calls(test.strip(), f"test {number}", entry_point)
        trees[number] = _parse(snippets[number], f"test {number}")
    setup_tree = _parse(setup, "`test_setup_code`")
    everything = ast.Module([node for tree in (setup_tree, *trees.values()) for node in tree.body], [])
    free = loaded(everything) - (bound(everything) - ({entry_point} if stub else set()))
    # Tests often use `math` without importing it. The solution must not be the one to supply it.
    dotted = {
        getattr(node.value, "id", "") for node in ast.walk(everything) if isinstance(node, ast.Attribute)
    }
    modules = (free & dotted & sys.stdlib_module_names) - solved - {entry_point}
    wanted = (free - _BUILT_INS - modules) | (free & {_text(row, "entry_point")}) or free & solved
    for number, tree in trees.items():
        if not _asserts(tree, setup_tree):
            raise BadInput(f"test {number} runs no `assert`, so it cannot fail")
        if any(isinstance(node, ast.Assert) and isinstance(node.test, ast.Tuple) for node in ast.walk(tree)):
            raise BadInput(f"test {number} asserts a tuple, which is always true; remove the brackets")
        outside = loaded(tree) - bound(tree) - _BUILT_INS - modules
        if not wanted or not (outside or wanted & loaded(tree)):
            raise BadInput(
                f"test {number} uses nothing from the solution. "
                "If the function has the name of a built-in, give that name in the column `entry_point`"
            )
    if tests.calls:
        wanted = wanted | {tests.function}
        starter = _text(row, "starter_code")
        if starter.strip() and not stub and not try_parse(starter):  # it lacks a body, which a reply may be
            stub = starter.rstrip() + "\n"
    return Suite(
        tuple(snippets.values()),
        tests.cases,
        setup,
        frozenset(wanted),
        tuple(sorted(modules)),
        stub,
        reference or None,
        tests.calls,
        tests.function,
        tests.assumes_imports,
    )


def _with_calls(test: str, what: str, entry_point: str) -> str:
    """Adds the call of a `check(candidate)` or `test_...()` that the snippet only defines."""
    tree = _parse(test, what)
    used = loaded(tree)
    for node in tree.body:
        if not isinstance(node, ast.FunctionDef) or node.name in used:
            continue
        if node.name == "check" and len(node.args.args) == 1:
            if not entry_point:
                raise BadInput(f"{what} defines `check(candidate)`, which needs the column `entry_point`")
            test += f"\ncheck({entry_point})"
        elif node.name.startswith("test") and not node.args.args:
            test += f"\n{node.name}()"
    return test


def _asserts(test: ast.Module, setup: ast.Module) -> bool:
    """Whether an assertion is reached from the test's top level, through the functions that it names."""
    functions = {node.name: node for node in (*setup.body, *test.body) if isinstance(node, DEFINITIONS)}
    pending: list[ast.AST] = [node for node in test.body if not isinstance(node, DEFINITIONS)]
    while pending:
        for node in ast.walk(pending.pop()):
            method = node.attr if isinstance(node, ast.Attribute) else ""
            if isinstance(node, ast.Assert | ast.Raise) or method.startswith(("assert", "raises")):
                return True
            if isinstance(node, ast.Name) and node.id in functions:
                pending.append(functions.pop(node.id))
    return False
