"""The process in which math-verify reads and compares LaTeX. It can hang, so it may be killed."""

import contextlib
import json
import logging
import os
import re
import resource
import signal
import sys
from typing import Any

import math_verify
import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy
from latex2sympy2_extended.math_normalization import NormalizationConfig, normalize_latex
from math_verify.grader import should_treat_as_complex

_MEMORY_BYTES = 4 << 30
_DIGITS = 60
# math-verify's own `parse` makes R and r one symbol, and takes the ends of 2t and 4ab for units.
_NORMALIZATION = NormalizationConfig(units=False, malformed_operators=True, nits=True, boxed="none")
_CONVERSION = ConversionConfig(lowercase_symbols=False)
_RESPELLINGS = [
    (re.compile(r"(?<![\\A-Za-z])sqrt ?\(([^()]*)\)|\u221a\(([^()]*)\)|\u221a(\w+)"), r"\\sqrt{\1\2\3}"),
    (re.compile(r"(?<![\\A-Za-z])(pi|sin|cos|tan|cot|sec|csc|log|ln|exp)\b"), r"\\\1"),
    (re.compile(r"(?<![\\A-Za-z])(?i:inf|infinity)\b"), r"\\infty"),
    (re.compile(r"\*\*"), "^"),
    (re.compile(r"\^(\d{2,}|-\d+)"), r"^{\1}"),
    (re.compile(r"^(\d+) (\d+)/(\d+)$"), r"\1\\frac{\2}{\3}"),
    (re.compile("\u03c0"), r"\\pi "),
    (re.compile("\u00d7"), r"\\times "),
    (re.compile("\u00b2"), "^2"),
    (re.compile("\u00b3"), "^3"),
    (re.compile(r"\s+"), " "),
]


def read(latex: str, is_real: bool) -> Any:
    """An expression, or None. Only the LaTeX reader is used, since the other one calls `eval`."""
    for pattern, replacement in _RESPELLINGS:
        latex = pattern.sub(replacement, latex)
    latex = normalize_latex(latex, _NORMALIZATION)
    # The left of an equation may be a label that is not maths.
    for text in (latex, re.split(r"(?<![<>!])(?<!\\not)=", latex)[-1]):
        with contextlib.suppress(Exception):  # the parser raises the base class
            return _exact(
                latex2sympy(text, is_real=is_real, normalization_config=None, conversion_config=_CONVERSION)
            )
    return None


def _exact(expression: Any) -> Any:
    """math-verify rounds decimals, but not fractions, and ignores the case of names such as R_1."""
    changes = {x: sympy.Rational(str(x)) for x in expression.atoms(sympy.Float)}
    for symbol in expression.atoms(sympy.Symbol):
        if len(symbol.name) > 1 and symbol.name != symbol.name.lower():
            changes[symbol] = sympy.Symbol(symbol.name.encode().hex(), real=symbol.is_real)
    with sympy.evaluate(False):
        return expression.xreplace(changes)


def _is_number(value: Any) -> bool:
    return isinstance(value, sympy.Expr) and value.is_number and not value.has(sympy.UnevaluatedExpr)


def equal(answer: Any, reference: Any, rounded: bool) -> bool:
    if _is_number(answer) and _is_number(reference):
        # math-verify takes any two very small numbers for equal.
        given, wanted = answer.evalf(_DIGITS), reference.evalf(_DIGITS)
        if abs(given).is_Float and abs(wanted).is_Float:  # not zero, infinite or without a value
            close = bool(abs(given - wanted) <= (1e-14 if rounded else 1e-50) * abs(wanted))
            if rounded or not close:
                return close
    return math_verify.verify(reference, answer, numeric_precision=_DIGITS, timeout_seconds=None)


def grade(reference: str, answer: str | None = None, rounded: bool = False) -> bool | None:
    """None if the reference cannot be read. Without an answer, only that is checked."""
    is_real = not should_treat_as_complex(f"{reference} {answer or ''}")  # or one's x is not the other's
    wanted = read(reference, is_real)
    if wanted is None or answer is None:
        return None if wanted is None else True
    try:
        return (given := read(answer, is_real)) is not None and equal(given, wanted, rounded)
    except (ArithmeticError, TypeError, ValueError, AttributeError, RecursionError, MemoryError):  # nonsense
        return False


def serve(parent: int) -> None:
    logging.disable()
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    # An idle worker ends with its input. A busy one would not notice that its parent was killed.
    signal.signal(signal.SIGALRM, lambda *_: os.getppid() == parent or os._exit(0))
    signal.setitimer(signal.ITIMER_REAL, 0.5, 0.5)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    answers, sys.stdout = sys.stdout, sys.stderr
    print(json.dumps(grade(r"\frac{1}{2}", r"\sqrt{x}")), file=answers, flush=True)  # warm, and ready
    for line in sys.stdin:
        print(json.dumps(grade(**json.loads(line))), file=answers, flush=True)


if __name__ == "__main__":
    serve(int(sys.argv[1]))
