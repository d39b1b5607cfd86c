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

_MEMORY_BYTES = 4 << 30
_DIGITS = 60
_RESPELLINGS = [
    (re.compile(r"(?<![\\A-Za-z])sqrt ?\(([^()]*)\)|\u221a\(([^()]*)\)|\u221a(\w+)"), r"\\sqrt{\1\2\3}"),
    (re.compile(r"(?<![\\A-Za-z])(pi|sin|cos|tan|log|ln|exp)\b"), r"\\\1"),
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


def read(latex: str) -> Any:
    """An expression, or None. Only the LaTeX reader is used, since the other one calls `eval`."""
    for pattern, replacement in _RESPELLINGS:
        latex = pattern.sub(replacement, latex)
    found = math_verify.parse(
        f"\\boxed{{{latex}}}",
        [math_verify.LatexExtractionConfig(boxed_match_priority=0)],
        fallback_mode="no_fallback",
        extraction_mode="first_match",
        parsing_timeout=None,
    )
    return _exact(found[0]) if found else None


def _exact(expression: Any) -> Any:
    """math-verify rounds decimals to six places, but leaves fractions alone."""
    with sympy.evaluate(False):
        return expression.xreplace({x: sympy.Rational(str(x)) for x in expression.atoms(sympy.Float)})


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
    wanted = read(reference)
    if wanted is None or answer is None:
        return None if wanted is None else True
    try:
        return (given := read(answer)) is not None and equal(given, wanted, rounded)
    except (ArithmeticError, TypeError, ValueError, AttributeError, RecursionError):  # sympy, on nonsense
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
