"""The subprocess in which math-verify parses and compares LaTeX, which can hang. It imports no Sapwood."""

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
# These replace math-verify's `parse`, which makes R and r one symbol and reads the t of 2t as a unit.
_NORMALIZATION = NormalizationConfig(units=False, malformed_operators=True, nits=True, boxed="none")
_CONVERSION = ConversionConfig(lowercase_symbols=False)
# These turn plain-text maths, such as sqrt(2) and x**2, into LaTeX.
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
    """Parses LaTeX into a SymPy expression, or returns None.

    math-verify's parser for plain expressions is never used, because it calls `eval`.
    """
    for pattern, replacement in _RESPELLINGS:
        latex = pattern.sub(replacement, latex)
    latex = normalize_latex(latex, _NORMALIZATION)
    # The left of an equation may be a label that is not maths.
    for text in (latex, re.split(r"(?<![<>!])(?<!\\not)=", latex)[-1]):
        with contextlib.suppress(Exception):  # The parser raises plain Exception.
            return _exact(
                latex2sympy(text, is_real=is_real, normalization_config=None, conversion_config=_CONVERSION)
            )
    return None


def _exact(expression: Any) -> Any:
    """Turns decimals into fractions, and renames symbols with capitals, so that comparison is exact.

    Otherwise math-verify would round decimals, and would take R_1 and r_1 for the same name.
    """
    changes = {decimal: sympy.Rational(str(decimal)) for decimal in expression.atoms(sympy.Float)}
    for symbol in expression.atoms(sympy.Symbol):
        if len(symbol.name) > 1 and symbol.name != symbol.name.lower():
            changes[symbol] = sympy.Symbol(symbol.name.encode().hex(), real=symbol.is_real)
    with sympy.evaluate(False):
        return expression.xreplace(changes)


def _is_number(value: Any) -> bool:
    return isinstance(value, sympy.Expr) and value.is_number and not value.has(sympy.UnevaluatedExpr)


def equal(answer: Any, reference: Any, rounded: bool) -> bool:
    """Returns whether two expressions are equal. `rounded` allows for a reference printed from a float."""
    if _is_number(answer) and _is_number(reference):
        # math-verify takes any two very small numbers for equal.
        answer_value = answer.evalf(_DIGITS)
        reference_value = reference.evalf(_DIGITS)
        # Zero, infinity and NaN are not Floats.
        if abs(answer_value).is_Float and abs(reference_value).is_Float:
            tolerance = 1e-14 if rounded else 1e-50
            close = bool(abs(answer_value - reference_value) <= tolerance * abs(reference_value))
            if rounded or not close:
                return close
    return math_verify.verify(reference, answer, numeric_precision=_DIGITS, timeout_seconds=None)


def grade(reference: str, answer: str | None = None, rounded: bool = False) -> bool | None:
    """Returns whether the answer equals the reference, or None if the reference cannot be parsed.

    Without an answer, it only checks the reference.
    """
    # This is decided for both at once, because a real x and a complex x are different symbols.
    is_real = not should_treat_as_complex(f"{reference} {answer or ''}")
    parsed_reference = read(reference, is_real)
    if parsed_reference is None:
        return None
    if answer is None:
        return True
    try:
        parsed_answer = read(answer, is_real)
        return parsed_answer is not None and equal(parsed_answer, parsed_reference, rounded)
    except (ArithmeticError, TypeError, ValueError, AttributeError, RecursionError, MemoryError):
        return False  # SymPy raises these on answers that are nonsense.


def serve(parent: int) -> None:
    """Answers each line of stdin, which holds the arguments of `grade` as JSON, with a line on stdout."""

    def exit_if_orphaned(*_: Any) -> None:
        if os.getppid() != parent:
            os._exit(0)

    logging.disable()
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    # An idle worker ends with its input. A busy one would not notice that its parent was killed.
    signal.signal(signal.SIGALRM, exit_if_orphaned)
    signal.setitimer(signal.ITIMER_REAL, 0.5, 0.5)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    answers = sys.stdout
    sys.stdout = sys.stderr  # What a library prints must not be taken for an answer.
    # The first comparison warms the parser up, and its line tells the pool that this worker is ready.
    print(json.dumps(grade(r"\frac{1}{2}", r"\sqrt{x}")), file=answers, flush=True)
    for line in sys.stdin:
        print(json.dumps(grade(**json.loads(line))), file=answers, flush=True)


if __name__ == "__main__":
    serve(int(sys.argv[1]))
