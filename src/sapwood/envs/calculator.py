"""Arithmetic on model-written text. It is parsed and walked, never run."""

import ast
import math
import operator
import re
import warnings
from collections.abc import Callable
from fractions import Fraction
from typing import Any

_LONGEST = 500
_MOST_BITS = 10_000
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
    """Exact wherever the result is rational. Raises ValueError or ArithmeticError."""
    if len(expression) > _LONGEST:
        raise ValueError(f"the expression is longer than {_LONGEST} characters")
    text = re.sub(r"(?<![\w.])0+(?=\d)", "", expression.translate(_SPELLINGS)).strip()
    try:
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
            return _value(ast.parse(text, mode="eval").body)
    except (SyntaxError, TypeError, RecursionError, MemoryError):
        raise ValueError("that is not an arithmetic expression") from None


def _value(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
            result = Fraction(str(number))
        case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
            result = _OPERATORS[type(op)](_value(operand))
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            a, b = _value(left), _value(right)
            if isinstance(op, ast.Pow) and _bits(a) * abs(b) > _MOST_BITS:
                raise OverflowError("the result is too large")
            if not b and isinstance(op, ast.Div | ast.FloorDiv | ast.Mod):
                raise ZeroDivisionError("division by zero")
            result = Fraction(_OPERATORS[type(op)](a, b))
        case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]) if name in _FUNCTIONS:
            result = Fraction(_FUNCTIONS[name](*map(_value, arguments)))
        case _:
            raise ValueError("that is not an arithmetic expression")
    if _bits(result) > _MOST_BITS:
        raise OverflowError("the result is too large")
    return result


def _bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())
