"""Builds a row's test suite, and refuses tests that would pass without any solution."""

import ast
import builtins
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sapwood.episode import Task
from sapwood.errors import BadInput
from sapwood.features.unit_tests.columns import CallTest, StdioTest, read_tests
from sapwood.features.unit_tests.syntax import DEFINITIONS, bound, defined, loaded, parse, try_parse

_BUILT_INS = frozenset(vars(builtins))


@dataclass(frozen=True)
class Suite:
    """Everything that is needed to grade a solution to one row. Its length is the number of tests."""

    snippets: tuple[str, ...] = ()  # These tests are Python code with assertions.
    cases: tuple[StdioTest, ...] = ()
    setup: str = ""  # This code runs before the snippets.
    wanted: frozenset[str] = frozenset()  # The solution must define these names.
    modules: tuple[str, ...] = ()  # The snippets use these modules without importing them.
    stub: str = ""  # This is the start of the solution, if the row gives one as HumanEval does.
    reference: str | None = None  # This is the row's reference solution.
    calls: tuple[CallTest, ...] = ()
    function: str = ""  # The calls go to the function of this name.
    assumes_imports: bool = False  # The usual modules are imported for the solution.
    project: tuple[str, ...] | None = None  # For a workspace, the modules that its snippets import from it.

    def __len__(self) -> int:
        return len(self.snippets) + len(self.calls) + len(self.cases)


def read_suite(task: Task) -> Suite:
    """Returns a task's suite, or raises BadInput that names the row and what is wrong with its tests."""
    try:
        return _build_suite(task.columns)
    except BadInput as error:
        raise BadInput(f"{task.place}: unit_tests: {error}") from None


def _text_column(row: Mapping[str, Any], *names: str) -> str:
    """Returns the first of these columns that is filled in, or "" if none is."""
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


@dataclass(frozen=True)
class _ParsedSnippets:
    texts: tuple[str, ...]
    trees: dict[int, ast.Module]  # By the test's number.
    setup: ast.Module

    @property
    def whole(self) -> ast.Module:
        """The setup and all the snippets, as one module."""
        return ast.Module([node for tree in (self.setup, *self.trees.values()) for node in tree.body], [])


def _parse_snippets(snippets: Mapping[int, str], setup: str, entry_point: str = "") -> _ParsedSnippets:
    texts = {
        number: _with_calls(test.strip(), f"test {number}", entry_point) for number, test in snippets.items()
    }
    trees = {number: _parse(text, f"test {number}") for number, text in texts.items()}
    return _ParsedSnippets(tuple(texts.values()), trees, _parse(setup, "`test_setup_code`"))


def _build_suite(row: Mapping[str, Any]) -> Suite:
    tests = read_tests(row)
    named_entry_point = _text_column(row, "entry_point")
    setup = _text_column(row, "test_setup_code")
    if named_entry_point and not named_entry_point.isidentifier():
        raise BadInput(f"`entry_point` must be the name of a function, not {named_entry_point!r:.60}")
    reference = _text_column(row, "code", "solution", "canonical_solution")
    _parse(setup, "`test_setup_code`")

    stub = _stub_in_prompt(row.get("prompt"), named_entry_point)
    if stub:
        setup = f"{stub}del {named_entry_point}\n{setup}"  # The tests get a separate copy of its helpers.
        if reference.lstrip("\r\n")[:1] in (" ", "\t"):
            reference = stub + reference
    reference_tree = try_parse(reference)
    reference_names = defined(reference_tree) if reference_tree else set()
    entry_point = named_entry_point
    if not entry_point and len(reference_names) == 1:
        (entry_point,) = reference_names

    parsed = _parse_snippets(tests.snippets, setup, entry_point)

    # The names that the tests use and never define are built-ins, modules, or the solution's.
    test_code = parsed.whole
    bound_by_tests = bound(test_code)
    if stub:
        bound_by_tests.discard(entry_point)
    free = loaded(test_code) - bound_by_tests
    # Tests often use `math` without importing it. The solution must not be the one to supply it.
    modules = (
        (free & _names_before_dots(test_code) & sys.stdlib_module_names) - reference_names - {entry_point}
    )
    wanted = free - _BUILT_INS - modules
    if named_entry_point in free:  # It may have the name of a built-in.
        wanted.add(named_entry_point)
    if not wanted:
        wanted = free & reference_names
    for number, tree in parsed.trees.items():
        _check_can_fail(number, tree, parsed.setup, wanted, modules)

    if tests.calls:
        wanted.add(tests.function)
        starter = _text_column(row, "starter_code")
        # Starter code that does not parse lacks its body, and a completion may be just that body.
        if starter.strip() and not stub and not try_parse(starter):
            stub = starter.rstrip() + "\n"
    return Suite(
        snippets=parsed.texts,
        cases=tests.cases,
        setup=setup,
        wanted=frozenset(wanted),
        modules=tuple(sorted(modules)),
        stub=stub,
        reference=reference or None,
        calls=tests.calls,
        function=tests.function,
        assumes_imports=tests.assumes_imports,
    )


def build_project_suite(row: Mapping[str, Any], project_modules: set[str]) -> Suite:
    """Returns the suite of a workspace, whose snippets import what they test from the project."""
    tests = read_tests(row)
    if tests.cases or tests.calls:
        raise BadInput("each of `tests` must be a Python snippet that imports from the project")
    setup = _text_column(row, "test_setup_code")
    parsed = _parse_snippets(tests.snippets, setup)
    for number, tree in parsed.trees.items():
        _check_asserts(number, tree, parsed.setup)
    test_code = parsed.whole
    names = bound(test_code)
    free = loaded(test_code) - names - _BUILT_INS
    modules = free & _names_before_dots(test_code) & sys.stdlib_module_names
    if free - modules and "*" not in names:
        raise BadInput(f"the tests use `{min(free - modules)}`, and never import it from the project")
    return Suite(
        snippets=parsed.texts,
        setup=setup,
        modules=tuple(sorted(modules)),
        project=tuple(sorted(project_modules)),
    )


def _stub_in_prompt(prompt: Any, entry_point: str) -> str:
    """Returns the prompt if it is code that defines the entry point, as in HumanEval, or else no text."""
    tree = try_parse(prompt) if isinstance(prompt, str) else None
    if tree and entry_point in defined(tree):
        return prompt.rstrip() + "\n"
    return ""


def _names_before_dots(tree: ast.Module) -> set[str]:
    """Returns the names whose attributes are used, such as `math` in `math.pi`."""
    owners = [node.value for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    return {owner.id for owner in owners if isinstance(owner, ast.Name)}


def _check_asserts(number: int, test: ast.Module, setup: ast.Module) -> None:
    if not _reaches_assertion(test, setup):
        raise BadInput(f"test {number} runs no `assert`, so it cannot fail")
    if any(isinstance(node, ast.Assert) and isinstance(node.test, ast.Tuple) for node in ast.walk(test)):
        raise BadInput(f"test {number} asserts a tuple, which is always true; remove the brackets")


def _check_can_fail(
    number: int, test: ast.Module, setup: ast.Module, wanted: set[str], modules: set[str]
) -> None:
    """Raises BadInput for a snippet whose outcome does not depend on the solution."""
    _check_asserts(number, test, setup)
    outside_names = loaded(test) - bound(test) - _BUILT_INS - modules
    if not wanted or not (outside_names or wanted & loaded(test)):
        raise BadInput(
            f"test {number} uses nothing from the solution. "
            "If the function has the name of a built-in, give that name in the column `entry_point`"
        )


def _with_calls(test: str, what: str, entry_point: str) -> str:
    """Appends a call of each `check(candidate)` or `test_...()` that a snippet defines and never calls."""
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


def _reaches_assertion(test: ast.Module, setup: ast.Module) -> bool:
    """Returns whether the test's top level, or a function that it leads to, holds an assertion."""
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
