"""Restores lists and objects from the forms in which writers leave them: text, arrays and padded structs."""

import ast
import re
from collections.abc import Collection
from typing import Any

import numpy as np

from sapwood.data.json_rows import DECODER, explain

# NumPy prints an array without commas, and Python would read ['a' 'b'] as ['ab'].
_STRING = r"""'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?"""
_ITEM_AND_GAP = re.compile(rf"({_STRING}|[\w.]++|[)\]}}])(\s++(?=[\w'\"\[{{(.-]))?", re.DOTALL)
_WRAPPERS = re.compile(r"array|list|np\.\w+")


def parse(text: str) -> Any:
    """Reads JSON or Python's repr, however often it was encoded. Raises ValueError with the cause."""
    value: Any = text
    while isinstance(value, str) and (value is text or value.lstrip().startswith(("[", "{", '"'))):
        try:
            value = DECODER.decode(value)
        except (ValueError, RecursionError) as error:
            try:
                source = _ITEM_AND_GAP.sub(lambda item: item[1] + ("," if item[2] else ""), value.strip())
                (value,) = _literal(ast.parse(f"[{source}]", mode="eval").body)  # refuses "[1], [2]"
            except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
                raise ValueError(explain(error)) from None
    return value


def _literal(node: ast.expr | None) -> Any:
    """Like `ast.literal_eval`, for what JSON can hold, and with NumPy's wrappers. Nothing is run."""
    match node:
        case ast.Constant(value=str() | int() | float() | None as value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_literal(operand)
        case ast.Name(id="nan"):
            return None
        case ast.List(elts=members) | ast.Tuple(elts=members):
            return [_literal(member) for member in members]
        case ast.Dict(keys=keys, values=members):
            if len(found := dict(zip(map(_literal, keys), map(_literal, members), strict=True))) == len(keys):
                return found
        case ast.Call(func=function, args=[inner]) if _WRAPPERS.fullmatch(name := ast.unparse(function)):
            return without_nulls(_literal(inner)) if name == "array" else _literal(inner)
    raise ValueError("not a literal")


def restored(value: Any) -> Any:
    """Text that holds a list or an object becomes that. Any other text is returned as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{", '"')):
        try:
            found = parse(value)
        except ValueError:
            return value
        return found if isinstance(found, list | dict) else value
    return without_arrays(value)


def without_arrays(value: Any, numbers: bool = True) -> Any:
    """Lists in place of arrays; without `numbers`, numeric arrays stay. Nothing is copied needlessly."""
    if isinstance(value, np.ndarray | np.generic) and (numbers or value.dtype.kind in "OU"):
        # An array of objects is how pandas hands over Arrow's lists, so it has Arrow's padding.
        return without_nulls(without_arrays(value.tolist(), numbers))
    if isinstance(value, dict):
        members = {key: without_arrays(member, numbers) for key, member in value.items()}
        return value if all(members[key] is member for key, member in value.items()) else members
    if isinstance(value, list):
        listed = [without_arrays(member, numbers) for member in value]
        return value if all(new is old for new, old in zip(listed, value, strict=True)) else listed
    return value


def without_nulls(value: Any, keep: Collection[str] = ()) -> Any:
    """Arrow pads each object in a column with the others' fields, as nulls. A prompt would show them."""
    if isinstance(value, dict):
        return {key: without_nulls(one, keep) for key, one in value.items() if one is not None or key in keep}
    return [without_nulls(member, keep) for member in value] if isinstance(value, list) else value
