"""Questions about Python source, answered without running it."""

import ast
import warnings

MOST_CHARACTERS = 1_000_000
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def parse(code: str) -> ast.Module:
    """Raises SyntaxError for all that is not a valid program."""
    if len(code) > MOST_CHARACTERS:
        raise SyntaxError(f"longer than {MOST_CHARACTERS:,} characters")
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(code, "code", "exec", dont_inherit=True)  # finds more, such as a stray `return`
            return ast.parse(code)
    except (ValueError, RecursionError, MemoryError) as error:
        raise SyntaxError(str(error) or "nested too deeply") from None


def try_parse(code: str) -> ast.Module | None:
    try:
        return parse(code)
    except SyntaxError:
        return None


def defined(tree: ast.Module) -> set[str]:
    """The functions and classes at the top level."""
    return {node.name for node in tree.body if isinstance(node, DEFINITIONS)}


def loaded(tree: ast.AST) -> set[str]:
    return {
        node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)
    }


def bound(tree: ast.AST) -> set[str]:
    """Every name that is given a value, in any scope."""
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
