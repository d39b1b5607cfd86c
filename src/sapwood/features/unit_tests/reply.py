"""Finds the solution in a reply."""

import ast
import json
import re
import textwrap
from collections.abc import Iterator

from sapwood.features.unit_tests.suite import Suite
from sapwood.features.unit_tests.syntax import DEFINITIONS, bound, try_parse

_PYTHON = {"", "python", "python3", "py"}
_OPENING = re.compile(r"(?<!`)(`{3,})[ \t]*([\w+#-]*)$")
_IMPORTS = (ast.Import, ast.ImportFrom)
_ACTS = (*DEFINITIONS, *_IMPORTS, ast.Assign, ast.AnnAssign, ast.Call)


def find_code(answer: str, suite: Suite) -> str | None:
    """None unless the answer, which is a reply without its reasoning, holds well-formed code."""
    if whole := _program(answer, suite):
        return whole[0]
    pieces = list(_tool_calls(answer)) or list(_fenced(answer))
    programs = [program for piece in pieces if (program := _program(piece, suite))]
    if not programs:
        return None

    def rank(index: int) -> tuple[bool, bool, int]:
        """A solution is often followed by an example of its use, or by a better solution."""
        tree = programs[index][1]
        return bool(suite.wanted & bound(tree)), bool(suite.cases) and _reads_input(tree), index

    chosen = max(range(len(programs)), key=rank)
    helpers = [code for code, tree in programs[:chosen] if _only_defines(tree)]
    joined = "\n".join([*helpers, programs[chosen][0]])
    return joined if try_parse(joined) else programs[chosen][0]


def _program(piece: str, suite: Suite) -> tuple[str, ast.Module] | None:
    code, tree = piece, try_parse(piece)
    if not tree:
        code = textwrap.dedent(piece)
        tree = try_parse(code)
    if tree and not any(isinstance(node, _ACTS) for node in ast.walk(tree)):
        return None  # a word or a number is valid Python too
    if suite.stub and piece.strip():
        # The prompt's imports and helpers stay in force, and a bare body continues its function.
        continues = piece.lstrip("\r\n")[0] in " \t" and not (tree and suite.wanted & bound(tree))
        completed = suite.stub + (piece if continues else code)
        if (continues or tree) and (completed_tree := try_parse(completed)):
            return completed, completed_tree if continues or not tree else tree
    return (code, tree) if tree else None


def _only_defines(tree: ast.Module) -> bool:
    return all(isinstance(node, (*DEFINITIONS, *_IMPORTS)) for node in tree.body)


def _reads_input(tree: ast.Module) -> bool:
    names = (getattr(node, "id", None) or getattr(node, "attr", None) for node in ast.walk(tree))
    return not {"input", "stdin", "open"}.isdisjoint(names)


def _tool_calls(text: str) -> Iterator[str]:
    for rest in text.split("<tool_call>")[1:]:
        try:
            call = json.JSONDecoder(strict=False).raw_decode(rest.lstrip())[0]
            arguments = call["arguments"]
            code = (json.loads(arguments) if isinstance(arguments, str) else arguments)["code"]
            if call["name"] == "python" and isinstance(code, str):
                yield code
        except (ValueError, LookupError, TypeError, RecursionError):
            continue


def _fenced(text: str) -> Iterator[str]:
    lines = iter(text.split("\n"))
    for line in lines:
        if opening := _OPENING.search(line.rstrip()[-80:]):
            fence, block = opening[1], []
            for inner in lines:  # to the end of the reply, if the fence is never closed
                if inner.lstrip().startswith(fence):
                    break
                if inner.rstrip().endswith(fence):
                    block.append(inner.rstrip().removesuffix(fence))
                    break
                block.append(inner)
            if opening[2].lower() in _PYTHON:
                yield "\n".join(block)
