"""Parses Python source and lists the names in it, without running it."""

import ast
import warnings

MOST_CHARACTERS = 1_000_000
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def parse(code: str) -> ast.Module:
    """Returns the syntax tree of a program, and raises SyntaxError for anything that would not compile."""
    if len(code) > MOST_CHARACTERS:
        raise SyntaxError(f"longer than {MOST_CHARACTERS:,} characters")
    try:
        with warnings.catch_warnings(action="ignore"):
            # Compiling finds errors that parsing does not, such as a stray `return`.
            compile(code, "code", "exec", dont_inherit=True)
            return ast.parse(code)
    except (ValueError, RecursionError, MemoryError) as error:
        raise SyntaxError(str(error) or "nested too deeply") from None


def try_parse(code: str) -> ast.Module | None:
    try:
        return parse(code)
    except SyntaxError:
        return None


def defined(tree: ast.Module) -> set[str]:
    """Returns the names of the functions and classes at the top level."""
    return {node.name for node in tree.body if isinstance(node, DEFINITIONS)}


def loaded(tree: ast.AST) -> set[str]:
    """Returns every name that is read, in any scope."""
    return {
        node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)
    }


def bound(tree: ast.AST) -> set[str]:
    """Returns every name that is assigned, defined, imported or a parameter, in any scope."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, (*DEFINITIONS, ast.ExceptHandler)) and node.name:
            names.add(node.name)
        elif isinstance(node, ast.arg):
            names.add(node.arg)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
    return names
