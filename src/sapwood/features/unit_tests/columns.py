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

TEST_COLUMNS = ("tests", "test_list", "test")
_EXPECTED_FORM = 'a list of Python snippets, or of {"input": ..., "output": ...} cases'
_MAX_UNPACKED_BYTES = 1 << 29
_PICKLE_FRAMING = {"PROTO", "FRAME", "MEMOIZE", "PUT", "BINPUT", "STOP"}
_UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


class StdioTest(NamedTuple):
    """A test that runs the solution as a script, and compares what it prints."""

    stdin: str
    stdout: str


class CallTest(NamedTuple):
    """A test that calls a function of the solution. Both fields are JSON, so that a suite can be hashed."""

    arguments: str
    accepted: str  # This is a list of the results that pass.


@dataclass(frozen=True)
class RowTests:
    """The tests of one row, sorted into Python snippets, stdin and stdout cases, and function calls."""

    snippets: dict[int, str]  # The key is the test's number in the row.
    cases: tuple[StdioTest, ...]
    calls: tuple[CallTest, ...]
    function: str  # The calls go to the function of this name.
    assumes_imports: bool  # The data set's grader imports the usual modules for the solution.


def read_tests(row: Mapping[str, Any]) -> RowTests:
    """Returns a row's tests, from whichever known column has them. Raises BadInput if they are malformed."""
    plain_column = next((row[name] for name in TEST_COLUMNS if row.get(name)), None)
    table = _decoded(plain_column or row.get("input_output"))
    tests = _as_list(table) if table else _public_and_private(row)
    if not tests:
        raise BadInput(f"there are no tests; the column `tests` or `test_list` must hold {_EXPECTED_FORM}")

    snippets = {}
    cases = []
    calls = {}
    functions = set()
    for number, test in enumerate(tests, 1):
        decoded = _decoded(test)
        if isinstance(decoded, Mapping):
            if function := _function_name(decoded, table, row):
                functions.add(function)
                calls[number] = decoded
            else:
                cases.append(_stdio_test(decoded, number))
        elif isinstance(test, str):
            snippets[number] = test
        else:
            raise BadInput(f"test {number} is {test!r:.60}; tests must be {_EXPECTED_FORM}")
    if len(functions) > 1:
        raise BadInput(f"the tests call several functions ({', '.join(sorted(functions))}); a row has one")
    return RowTests(
        snippets=snippets,
        cases=tuple(cases),
        calls=_call_tests(calls),
        function=next(iter(functions), ""),
        assumes_imports=bool(calls) or not plain_column,
    )


def _literal(text: str) -> Any:
    """Reads a value written as JSON or as a Python literal."""
    try:
        return json.loads(text)
    except _UNREADABLE:
        return ast.literal_eval(text.strip())


def _decoded(value: Any) -> Any:
    """Decodes a list or dict that was saved as text, even twice over. Anything else is left as it is."""
    if isinstance(value, str) and re.match(r'\s*"?[\[{]', value):
        try:
            return _decoded(_literal(value))
        except _UNREADABLE:
            pass
    return value


def _as_list(tests: Any) -> list[Any]:
    """Returns the tests as a list, pairing up the `inputs` and `outputs` of APPS and TACO."""
    if isinstance(tests, Mapping):
        inputs = _decoded(tests.get("inputs"))
        outputs = _decoded(tests.get("outputs"))
        if isinstance(inputs, list) and isinstance(outputs, list):
            if len(inputs) != len(outputs):
                raise BadInput("`inputs` and `outputs` differ in length")
            return [
                {"input": given, "output": expected} for given, expected in zip(inputs, outputs, strict=True)
            ]
    return list(tests) if isinstance(tests, list | tuple) else [tests]


def _public_and_private(row: Mapping[str, Any]) -> list[Any]:
    """Returns the tests in LiveCodeBench's two columns."""
    tests = []
    for column in ("public_test_cases", "private_test_cases"):
        listed = _decoded(row.get(column))
        if listed and isinstance(listed, str):
            listed = _decoded(_unpacked(listed, column))
        if listed:
            tests += _as_list(listed)
    return tests


def _unpacked(text: str, column: str) -> str:
    """Returns the JSON text that LiveCodeBench stores pickled, compressed and in base64.

    Unpickling could run code, so the string is taken from the pickle's opcodes instead.
    """
    try:
        packed = zlib.decompressobj().decompress(base64.b64decode(text), _MAX_UNPACKED_BYTES)
        (content,) = (
            value for opcode, value, _ in pickletools.genops(packed) if opcode.name not in _PICKLE_FRAMING
        )
    except (ValueError, zlib.error):
        content = None
    if not isinstance(content, str):
        raise BadInput(
            f"`{column}` is neither JSON nor one compressed string of JSON. "
            "Pickled objects are never loaded; save the tests as JSON"
        )
    return content


def _function_name(test: Mapping[str, Any], table: Any, row: Mapping[str, Any]) -> str:
    """Returns the name of the function that a test calls, or "" for a test of stdin and stdout."""
    test_type = test.get("testtype")
    if test_type == "stdin" or (test.get("stdin") is not None and test.get("input") is None):
        return ""
    sources = [
        source for source in (test, table, _decoded(row.get("metadata")), row) if isinstance(source, Mapping)
    ]
    names = [source.get(key) for source in sources for key in ("fn_name", "func_name")]
    if test_type == "functional":
        names.append(row.get("entry_point"))
    name = next(filter(None, names), "")
    if test_type == "functional" and not name:
        raise BadInput("a `functional` test needs its function's name, in `metadata.func_name` or `fn_name`")
    if name and not (isinstance(name, str) and name.isidentifier()):
        raise BadInput(f"`fn_name` or `func_name` must be the name of a function, not {name!r:.60}")
    return name


def _as_text(value: Any) -> str | None:
    """Returns text as it is, joins a list of lines as APPS and TACO sometimes give, or else returns None."""
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        return "\n".join(value)
    return value if isinstance(value, str) else None


def _stdio_test(test: Mapping[str, Any], number: int) -> StdioTest:
    for input_key, output_key in (("input", "output"), ("stdin", "stdout")):
        stdin = _as_text(test.get(input_key))
        stdout = _as_text(test.get(output_key))
        if stdin is not None and stdout is not None:
            return StdioTest(stdin, stdout)
    raise BadInput(
        f"test {number} is {test!r:.60}; tests must be {_EXPECTED_FORM} with text in both. "
        "If they call a function, give its name in `fn_name`"
    )


def _call_tests(tests: Mapping[int, Mapping[str, Any]]) -> tuple[CallTest, ...]:
    # In some rows of APPS and TACO each result x is written as [x]. If all look so, both forms pass.
    may_be_wrapped = all(
        isinstance(test.get("output"), list) and len(test["output"]) == 1 for test in tests.values()
    )
    calls = []
    for number, test in tests.items():
        try:
            arguments, result = _arguments_and_result(test)
            accepted = [result, *result] if may_be_wrapped else [result]
            calls.append(CallTest(json.dumps(arguments), json.dumps(accepted)))
        except (*_UNREADABLE, KeyError):
            raise BadInput(
                f"test {number} is {test!r:.60}; a call needs an `output`, and an `input` that is "
                "a list of arguments or has one JSON value on each line"
            ) from None
    return tuple(calls)


def _arguments_and_result(test: Mapping[str, Any]) -> tuple[list[Any], Any]:
    """Returns a call's arguments and expected result. An `input` that is text has one argument a line."""
    given = test["input"]
    result = test["output"]
    if isinstance(given, list | tuple):
        return list(given), result
    if not isinstance(given, str):
        raise TypeError(given)
    arguments = [_literal(line) for line in given.split("\n") if line.strip()]
    if isinstance(result, str):
        result = _literal(result)
    return arguments, result
