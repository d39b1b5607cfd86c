"""Finds a row's tests in the columns and layouts of MBPP, HumanEval, APPS, TACO and LiveCodeBench."""

import ast
import base64
import json
import pickletools
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from sapwood.errors import BadInput

_OWN_COLUMNS = ("tests", "test_list", "test")
_SHAPE = 'a list of Python snippets, or of {"input": ..., "output": ...} cases'
_MOST_UNPACKED_BYTES = 1 << 29
_PICKLE_FRAMING = {"PROTO", "FRAME", "MEMOIZE", "PUT", "BINPUT", "STOP"}
_UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


class CallTest(NamedTuple):
    """A call-based test. Both parts are JSON text, so that a suite can be hashed."""

    arguments: str
    accepted: str  # a list of the results that pass


@dataclass(frozen=True)
class Tests:
    snippets: dict[int, str]  # by their number in the row
    cases: tuple[tuple[str, str], ...]  # stdin, and the expected stdout
    calls: tuple[CallTest, ...]
    function: str  # the name that the calls go to
    assumes_imports: bool  # the data set's own grader imports the usual modules for the solution


def read_tests(row: Mapping[str, Any]) -> Tests:
    own = next((row[name] for name in _OWN_COLUMNS if row.get(name)), None)
    table = _parsed(own or row.get("input_output"))
    tests = _listed(table) if table else _public_and_private(row)
    if not tests:
        raise BadInput(f"there are no tests; the column `tests` or `test_list` must hold {_SHAPE}")

    snippets, cases, calls, functions = {}, [], {}, set()
    for number, test in enumerate(tests, 1):
        if isinstance(parsed := _parsed(test), Mapping):
            if function := _function(parsed, table, row):
                functions.add(function)
                calls[number] = parsed
            else:
                cases.append(_case(parsed, number))
        elif isinstance(test, str):
            snippets[number] = test
        else:
            raise BadInput(f"test {number} is {test!r:.60}; tests must be {_SHAPE}")
    if len(functions) > 1:
        raise BadInput(f"the tests call several functions ({', '.join(sorted(functions))}); a row has one")
    return Tests(snippets, tuple(cases), _calls(calls), "".join(functions), bool(calls) or not own)


def _literal(text: str) -> Any:
    try:
        return json.loads(text)
    except _UNREADABLE:
        return ast.literal_eval(text.strip())


def _parsed(value: Any) -> Any:
    """A nested value may have been saved as text, even twice. Other text is left as it is."""
    if isinstance(value, str) and re.match(r'\s*"?[\[{]', value):
        try:
            return _parsed(_literal(value))
        except _UNREADABLE:
            pass
    return value


def _listed(tests: Any) -> list[Any]:
    if isinstance(tests, Mapping):
        inputs, outputs = _parsed(tests.get("inputs")), _parsed(tests.get("outputs"))
        if isinstance(inputs, list) and isinstance(outputs, list):
            if len(inputs) != len(outputs):
                raise BadInput("`inputs` and `outputs` differ in length")
            return [{"input": i, "output": o} for i, o in zip(inputs, outputs, strict=True)]
    return list(tests) if isinstance(tests, list | tuple) else [tests]


def _public_and_private(row: Mapping[str, Any]) -> list[Any]:
    tests = []
    for column in ("public_test_cases", "private_test_cases"):
        listed = _parsed(row.get(column))
        if listed and isinstance(listed, str):
            listed = _parsed(_unpacked(listed, column))
        tests += _listed(listed) if listed else []
    return tests


def _unpacked(text: str, column: str) -> str:
    """LiveCodeBench pickles one string of JSON and compresses it. It is read here, and never unpickled."""
    try:
        packed = zlib.decompressobj().decompress(base64.b64decode(text), _MOST_UNPACKED_BYTES)
        (content,) = (
            value for code, value, _ in pickletools.genops(packed) if code.name not in _PICKLE_FRAMING
        )
    except (ValueError, zlib.error):
        content = None
    if not isinstance(content, str):
        raise BadInput(
            f"`{column}` is neither JSON nor one compressed string of JSON. "
            "Pickled objects are never loaded; save the tests as JSON"
        )
    return content


def _function(test: Mapping[str, Any], table: Any, row: Mapping[str, Any]) -> str:
    """The name of the function that a test calls, or nothing if the test is of stdin and stdout."""
    kind = test.get("testtype")
    if kind == "stdin" or (test.get("stdin") is not None and test.get("input") is None):
        return ""
    holders = [one for one in (test, table, _parsed(row.get("metadata")), row) if isinstance(one, Mapping)]
    names = [holder.get(key) for holder in holders for key in ("fn_name", "func_name")]
    if kind == "functional":
        names.append(row.get("entry_point"))
    name = next(filter(None, names), "")
    if kind == "functional" and not name:
        raise BadInput("a `functional` test needs its function's name, in `metadata.func_name` or `fn_name`")
    if name and not (isinstance(name, str) and name.isidentifier()):
        raise BadInput(f"`fn_name` or `func_name` must be the name of a function, not {name!r:.60}")
    return name


def _as_text(value: Any) -> str | None:
    """APPS and TACO sometimes list the lines."""
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        return "\n".join(value)
    return value if isinstance(value, str) else None


def _case(test: Mapping[str, Any], number: int) -> tuple[str, str]:
    for keys in (("input", "output"), ("stdin", "stdout")):
        given, expected = (_as_text(test.get(key)) for key in keys)
        if given is not None and expected is not None:
            return given, expected
    raise BadInput(
        f"test {number} is {test!r:.60}; tests must be {_SHAPE} with text in both. "
        "If they call a function, give its name in `fn_name`"
    )


def _calls(tests: Mapping[int, Mapping[str, Any]]) -> tuple[CallTest, ...]:
    # APPS and TACO put every result of some rows in a list of one, and do not say which rows.
    may_be_wrapped = all(
        isinstance(test.get("output"), list) and len(test["output"]) == 1 for test in tests.values()
    )
    calls = []
    for number, test in tests.items():
        try:
            arguments, result = _arguments_and_result(test)
            calls.append(
                CallTest(json.dumps(arguments), json.dumps([result, *(result if may_be_wrapped else ())]))
            )
        except (*_UNREADABLE, KeyError):
            raise BadInput(
                f"test {number} is {test!r:.60}; a call needs an `output`, and an `input` that is "
                "a list of arguments or has one JSON value on each line"
            ) from None
    return tuple(calls)


def _arguments_and_result(test: Mapping[str, Any]) -> tuple[list[Any], Any]:
    given, result = test["input"], test["output"]
    if isinstance(given, list | tuple):
        return list(given), result
    if not isinstance(given, str):
        raise TypeError(given)
    arguments = [_literal(line) for line in given.split("\n") if line.strip()]
    return arguments, _literal(result) if isinstance(result, str) else result
