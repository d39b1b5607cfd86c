"""The built-in `calculator` tool. It walks an expression's syntax tree, and never runs it as code."""

import ast
import math
import operator
import re
import warnings
from collections.abc import Callable
from fractions import Fraction
from typing import Any

_MAX_CHARACTERS = 500
_MAX_BITS = 10_000
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {"sqrt": math.sqrt, "abs": abs, "min": min, "max": max}
_SPELLINGS = str.maketrans({"^": "**", "\u00d7": "*", "\u00f7": "/", "\u2212": "-"})


def calculator(expression: str) -> str:
    """Works out an arithmetic expression.

    Args:
        expression: Numbers with + - * / % ^ and brackets, such as (3 + 4) * 2
    """
    value = evaluate(expression)
    return str(value.numerator) if value.denominator == 1 else f"{float(value):.12g}"


def evaluate(expression: str) -> Fraction:
    """Returns the value of an arithmetic expression. Only `sqrt` and fractional powers are rounded.

    Raises ValueError for text that is not arithmetic, and ArithmeticError for a division by zero or a result
    that is too large.

    Example:
        >>> from sapwood.envs.calculator import evaluate
        >>> evaluate("(3 + 4) * 2^2 / 3")
        Fraction(28, 3)
    """
    if len(expression) > _MAX_CHARACTERS:
        raise ValueError(f"the expression is longer than {_MAX_CHARACTERS} characters")
    # Python's parser refuses leading zeros, as in 007.
    text = re.sub(r"(?<![\w.])0+(?=\d)", "", expression.translate(_SPELLINGS)).strip()
    try:
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
            return _evaluate_node(ast.parse(text, mode="eval").body)
    except (SyntaxError, TypeError, RecursionError, MemoryError):
        raise ValueError("that is not an arithmetic expression") from None


def _evaluate_node(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
            result = Fraction(str(number))
        case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
            result = _OPERATORS[type(op)](_evaluate_node(operand))
        case ast.BinOp(left=left_node, op=op, right=right_node) if type(op) in _OPERATORS:
            left, right = _evaluate_node(left_node), _evaluate_node(right_node)
            # A huge power is refused before it is computed, since computing it could take minutes.
            if isinstance(op, ast.Pow) and _bits(left) * abs(right) > _MAX_BITS:
                raise OverflowError("the result is too large")
            if not right and isinstance(op, ast.Div | ast.FloorDiv | ast.Mod):
                raise ZeroDivisionError("division by zero")
            result = Fraction(_OPERATORS[type(op)](left, right))
        case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]) if name in _FUNCTIONS:
            result = Fraction(_FUNCTIONS[name](*map(_evaluate_node, arguments)))
        case _:
            raise ValueError("that is not an arithmetic expression")
    if _bits(result) > _MAX_BITS:
        raise OverflowError("the result is too large")
    return result


def _bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())
