"""Finds the solution's code in a completion: the whole text, a `python` tool call, or a fenced block."""

import ast
import json
import re
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

from sapwood.features.unit_tests.suite import Suite
from sapwood.features.unit_tests.syntax import DEFINITIONS, bound, try_parse

_PYTHON_LABELS = {"", "python", "python3", "py"}
_OPENING_FENCE = re.compile(r"(?<!`)(`{3,})[ \t]*([\w+#-]*)$")
_IMPORTS = (ast.Import, ast.ImportFrom)
_SIGNS_OF_CODE = (*DEFINITIONS, *_IMPORTS, ast.Assign, ast.AnnAssign, ast.Call)


class _Snippet(NamedTuple):
    """Code that compiles. `tree` leaves out the prompt's stub, unless the code continues that."""

    code: str
    tree: ast.Module


def find_code(answer: str, suite: Suite) -> str | None:
    """Returns the solution in a completion whose reasoning has been removed, or None if no code compiles.

    Among several blocks, it prefers the last that defines what the tests need. Earlier blocks that hold only
    imports and definitions are put before it.
    """
    if whole := _as_snippet(answer, suite):
        return whole.code
    pieces = list(_code_in_tool_calls(answer)) or list(_code_in_fences(answer))
    snippets = [snippet for piece in pieces if (snippet := _as_snippet(piece, suite))]
    if not snippets:
        return None

    def rank(index: int) -> tuple[bool, bool, int]:
        # A solution is often followed by an example of its use, or by a better solution.
        tree = snippets[index].tree
        defines_tested_name = bool(suite.wanted & bound(tree))
        reads_test_input = bool(suite.cases) and _reads_input(tree)
        return defines_tested_name, reads_test_input, index

    chosen = max(range(len(snippets)), key=rank)
    helpers = [snippet.code for snippet in snippets[:chosen] if _only_defines(snippet.tree)]
    joined = "\n".join([*helpers, snippets[chosen].code])
    return joined if try_parse(joined) else snippets[chosen].code


def _as_snippet(piece: str, suite: Suite) -> _Snippet | None:
    """Returns a piece of text as code, after the prompt's stub if there is one, or None if it is not code."""
    code = piece
    tree = try_parse(code)
    if not tree:
        code = textwrap.dedent(piece)
        tree = try_parse(code)
    if tree and not any(isinstance(node, _SIGNS_OF_CODE) for node in ast.walk(tree)):
        return None  # A lone word or number is valid Python too.
    if suite.stub and piece.strip():
        is_indented = piece.lstrip("\r\n")[0] in " \t"
        defines_tested_name = tree and suite.wanted & bound(tree)
        if is_indented and not defines_tested_name:  # A bare body continues the stub's function.
            if completed_tree := try_parse(suite.stub + piece):
                return _Snippet(suite.stub + piece, completed_tree)
        elif tree and try_parse(suite.stub + code):  # The stub's imports and helpers stay in force.
            return _Snippet(suite.stub + code, tree)
    return _Snippet(code, tree) if tree else None


def _only_defines(tree: ast.Module) -> bool:
    return all(isinstance(node, (*DEFINITIONS, *_IMPORTS)) for node in tree.body)


def _reads_input(tree: ast.Module) -> bool:
    names = (getattr(node, "id", None) or getattr(node, "attr", None) for node in ast.walk(tree))
    return not {"input", "stdin", "open"}.isdisjoint(names)


def _code_in_tool_calls(text: str) -> Iterator[str]:
    """Yields the `code` argument of each well-formed call of the `python` tool."""
    for rest in text.split("<tool_call>")[1:]:
        try:
            call = json.JSONDecoder(strict=False).raw_decode(rest.lstrip())[0]
            arguments = call["arguments"]
            code = (json.loads(arguments) if isinstance(arguments, str) else arguments)["code"]
            if call["name"] == "python" and isinstance(code, str):
                yield code
        except (ValueError, LookupError, TypeError, RecursionError):
            continue


def _code_in_fences(text: str) -> Iterator[str]:
    """Yields the content of each Markdown code block that is labelled as Python, or not labelled."""
    lines = iter(text.split("\n"))
    for line in lines:
        if opening := _OPENING_FENCE.search(line.rstrip()[-80:]):
            fence = opening[1]
            block = []
            for inner in lines:  # A block that is never closed runs to the end of the text.
                if inner.lstrip().startswith(fence):
                    break
                if inner.rstrip().endswith(fence):
                    block.append(inner.rstrip().removesuffix(fence))
                    break
                block.append(inner)
            if opening[2].lower() in _PYTHON_LABELS:
                yield "\n".join(block)
