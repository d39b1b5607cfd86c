"""Restores lists and objects from the forms in which writers leave them: text, arrays and padded structs."""

import ast
import re
from collections.abc import Collection
from typing import Any

import numpy as np

from sapwood.data.json_rows import DECODER, explain_json_error

# NumPy prints an array without commas, and Python would read ['a' 'b'] as ['ab'].
_STRING = r"""'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?"""
_ITEM_AND_GAP = re.compile(rf"({_STRING}|[\w.]++|[)\]}}])(\s++(?=[\w'\"\[{{(.-]))?", re.DOTALL)
_NUMPY_WRAPPERS = re.compile(r"array|list|np\.\w+")


def parse(text: str) -> Any:
    """Parses JSON or a Python repr, even if it was encoded several times. Raises ValueError on failure."""
    value = _parse_once(text)
    while _looks_encoded(value):
        value = _parse_once(value)
    return value


def _looks_encoded(value: Any) -> bool:
    return isinstance(value, str) and value.lstrip().startswith(("[", "{", '"'))


def _parse_once(text: str) -> Any:
    try:
        return DECODER.decode(text)
    except (ValueError, RecursionError) as json_error:
        try:
            source = _ITEM_AND_GAP.sub(lambda item: item[1] + ("," if item[2] else ""), text.strip())
            # Unpacking a list of one refuses text that holds several values, such as "[1], [2]".
            (value,) = _literal(ast.parse(f"[{source}]", mode="eval").body)
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            raise ValueError(explain_json_error(json_error)) from None
        return value


def _literal(node: ast.expr | None) -> Any:
    """Evaluates the literals that JSON can hold, and NumPy's `array(...)` around them. No code is run."""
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
            mapping = dict(zip(map(_literal, keys), map(_literal, members), strict=True))
            if len(mapping) == len(keys):  # A repeated key is refused.
                return mapping
        case ast.Call(func=function, args=[inner]) if _NUMPY_WRAPPERS.fullmatch(
            name := ast.unparse(function)
        ):
            return without_nulls(_literal(inner)) if name == "array" else _literal(inner)
    raise ValueError("not a literal")


def decode_nested(value: Any) -> Any:
    """Turns an array, or text that spells a list or an object, into lists and dicts. Other text is kept."""
    if not _looks_encoded(value):
        return without_arrays(value)
    try:
        decoded = parse(value)
    except ValueError:
        return value
    return decoded if isinstance(decoded, list | dict) else value


def without_arrays(value: Any, numbers: bool = True) -> Any:
    """Replaces NumPy arrays with lists at any depth. Numeric arrays are kept if `numbers` is false.

    A value that holds no such array is returned itself, so callers can detect a change with `is`.
    """
    if isinstance(value, np.ndarray | np.generic) and (numbers or value.dtype.kind in "OU"):
        # An array of objects is how pandas hands over Arrow's lists, so it has Arrow's padding.
        return without_nulls(without_arrays(value.tolist(), numbers))
    if isinstance(value, dict):
        members = {key: without_arrays(member, numbers) for key, member in value.items()}
        is_unchanged = all(members[key] is member for key, member in value.items())
        return value if is_unchanged else members
    if isinstance(value, list):
        items = [without_arrays(item, numbers) for item in value]
        is_unchanged = all(new is old for new, old in zip(items, value, strict=True))
        return value if is_unchanged else items
    return value


def without_nulls(value: Any, keep: Collection[str] = ()) -> Any:
    """Removes the null fields of dicts at any depth, except those named in `keep`.

    Arrow pads each object in a column with the other objects' fields, as nulls, which a prompt would show.
    """
    if isinstance(value, dict):
        return {
            key: without_nulls(member, keep)
            for key, member in value.items()
            if member is not None or key in keep
        }
    if isinstance(value, list):
        return [without_nulls(member, keep) for member in value]
    return value
