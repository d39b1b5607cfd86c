"""`unit_tests` on rows in the layouts of APPS, TACO and LiveCodeBench, and on numbers in stdout."""

import base64
import json
import os
import pickle
import zlib

import pytest

from sapwood.errors import BadInput
from sapwood.features.unit_tests.inside.caller import same
from sapwood.features.unit_tests.output import same_output
from sapwood.features.unit_tests.suite import read_suite
from support.scoring import rewards_of
from support.solutions import CHEATS, EQUAL, make, score, task, values

PLAIN = "def repeat(items, times):\n    return items * times"
METHOD = "class Solution:\n    def repeat(self, items: List[str], times: int) -> List[str]:\n"
WRONG = PLAIN.replace("* times", "* (times + 1)")
APPS = {"fn_name": "repeat", "inputs": [[["a"], 2], [["b", "c"], 1]], "outputs": [["a", "a"], ["b", "c"]]}
LIVE = [
    {"input": '["a"]\n2', "output": '["a", "a"]', "testtype": "functional"},
    {"input": '["b", "c"]\n1', "output": '["b", "c"]', "testtype": "functional"},
]


def packed(value):
    return base64.b64encode(zlib.compress(pickle.dumps(value))).decode()


def calls(name, *pairs):
    return {
        "input_output": {"fn_name": name, "inputs": [a for a, _ in pairs], "outputs": [b for _, b in pairs]}
    }


ROWS = {
    "APPS": {"input_output": json.dumps(APPS)},
    "APPS, parsed": {"input_output": APPS},
    "encoded twice": {"tests": json.dumps(json.dumps(APPS))},
    "LiveCodeBench": {
        "public_test_cases": json.dumps(LIVE[:1]),
        "private_test_cases": packed(json.dumps(LIVE[1:])),
        "metadata": '{"func_name": "repeat"}',
    },
    "LiveCodeBench, parsed": {"public_test_cases": LIVE, "metadata": {"func_name": "repeat"}},
    "arguments as lines": {
        "tests": APPS | {"inputs": [t["input"] for t in LIVE], "outputs": [t["output"] for t in LIVE]}
    },
    "the name in a column": {"tests": [json.dumps(test) for test in LIVE], "fn_name": "repeat"},
}


@pytest.mark.parametrize("layout", ROWS)
def test_every_layout_gives_the_same_calls(layout):
    suite = read_suite(task(ROWS[layout]))
    assert suite.function == "repeat" and not suite.cases
    assert [(json.loads(call.arguments), json.loads(call.accepted)) for call in suite.calls] == [
        ([["a"], 2], [["a", "a"]]),
        ([["b", "c"], 1], [["b", "c"]]),
    ]


@pytest.mark.parametrize("backend", ["bubblewrap", "landlock"])
def test_a_method_a_function_or_the_body_of_the_starter_code(backend):
    row, body = ROWS["LiveCodeBench"] | {"starter_code": METHOD + "        "}, "        return items * times"
    with_example = f"```python\n{METHOD}{body}\n```\nTry:\n```python\nprint(Solution().repeat([], 1))\n```"
    partly = "def repeat(items, times): return items"
    replies = [with_example, PLAIN, body, WRONG, partly]
    assert values(row, *replies, reward=make(backend=backend)) == [1, 1, 1, 0, 0.5]


def test_a_row_with_contest_tests_is_graded_beside_math():
    make()  # skips where there is no sandbox
    assert rewards_of({"math": 1, "unit_tests": 1}, PLAIN, WRONG, task=task(ROWS["APPS"])) == [1, 0]


def test_results_are_unwrapped_only_if_all_of_them_are_lists_of_one():
    wrapped = calls("f", ([1], [[1, 2]]), ([2], [[2, 3]]))
    assert values(wrapped, "f = lambda n: (n, n + 1)", "f = lambda n: n") == [1, 0]
    lists = calls("f", ([1], [0]), ([2], [0, 1]))
    assert values(lists, "f = lambda n: list(range(n))", "f = lambda n: 0") == [1, 0]
    assert values({"tests": [{"input": "1", "output": "[1]"}], "fn_name": "f"}, "f = lambda n: n") == [0]


def test_keys_that_json_turned_into_strings():
    row = calls("f", ([{"1": 5, "2": 7}, {"01": 1}], [{"2": 5, "3": 7}]))
    assert values(row, "def f(a, b): return {key + b['01']: value for key, value in a.items()}") == [1]


def test_the_usual_imports_are_there_and_solve_nothing():
    code = """
@cache
def depth(n: Optional[int]): return n and depth(n - 1) + 1
def f(n):
    heap = [*Counter("aab").values()]
    heapify(heap)
    return [heap[0], bisect.bisect_left([1], 2), pow(2, 5, 7), math.floor(sqrt(n)), min(inf, depth(n))]
"""
    assert values(calls("f", ([1600], [1, 1, 4, 40, 1600])), code) == [1]
    assert values(calls("gcd", ([4, 6], 2)), "x = lambda: gcd(1, 1)") == [0]
    assert values(calls("max", ([4, 6], 6)), "x = 1") == [0]
    lines = {"inputs": [["2", "8"]], "outputs": [["2", "4"]]}
    script = "print(gcd(int(input()), n := int(input())), n // 2, sep='\\n')"
    assert values({"input_output": lines}, script) == [1]
    assert values({"tests": lines}, script) == [0]


def test_cheats_score_zero():
    row = calls("add", ([1, 2], [3]), ([2, 2], [4]))
    listed = EQUAL.format("") + "def add(a, b): return [Equal()]"
    assert values(row, listed, *CHEATS.values()) == [0] * (len(CHEATS) + 1)
    assert values(calls("f", ([], None)), "def f(): raise ValueError", "x = 1", "def f(): pass") == [0, 0, 1]


def test_the_expected_results_never_reach_the_solution():
    code = """
import gc
def f():
    for holder in gc.get_objects():
        for one in gc.get_referents(holder):
            if isinstance(one, str) and (found := re.search("needle[0-9]{4}", one)):
                return found[0]
"""
    row = calls("f", ([], "needle4711"))
    assert values(row, code, code + "known = ['needle4711']") == [0, 1]


def test_each_call_has_its_own_time_and_a_crash_fails_one():
    row = calls("f", *(([n], n) for n in range(4)))
    slow = "def f(n):\n    time.sleep(0.6)\n    return n"
    crash = "import os\ndef f(n): return n if n != 1 else os.abort()"
    loop = "def f(n):\n    while n == 1: pass\n    return n"
    verdicts = score(row, slow, crash, loop, reward=make(seconds=2))
    assert [verdict.value for verdict in verdicts] == [1, 0.75, 0.25]


@pytest.mark.parametrize(
    ("result", "expected", "passes"),
    [
        ([(1, (2, 3))], [[1, [2, 3]]], True),
        ({1: (2,), None: 0}, {"1": [2], "null": 0}, True),
        ([8 / 3], [2.66667], True),
        (2, 2.0, True),
        (2.0, 2, True),
        (0.1 * 30, 3.0, True),
        (2.6667, 2.66667, False),
        (10**18 + 1, 10**18, False),
        (1e18, 10**18 + 1, False),
        (10**9 + 1, 1e9, False),
        (float("nan"), 1.5, False),
        (1.5, float("inf"), False),
        ("1.5", 1.5, False),
        ("ab", ["a", "b"], False),
        ([1], [1, 2], False),
        ([2, 1], [1, 2], False),
        ({1: 0, "1": 0}, {"1": 0}, False),
    ],
)
def test_results(result, expected, passes):
    assert same(result, expected) is passes


@pytest.mark.parametrize(
    ("printed", "expected", "passes"),
    [
        ("0.3333333333333333", "0.333333", True),
        ("3.0 x\n1e-07\n", "3 x\n0.000000100", True),
        ("7", "7.000", True),
        ("-0.0", "0.000000", True),
        ("Case #1: (0.5, 2.25)", "Case #1: (0.500, 2.250)", True),
        ("123456789.12", "123456789.123456", True),
        ("0.33334", "0.333333", False),
        ("2.0000001", "2", False),
        ("50000000000000001", "50000000000000000", False),
        ("5e+16", "50000000000000001", False),
        ("1000000001.0", "1000000000.0", False),
        ("101", "0101", False),
        ("1.2.30", "1.2.3", False),
        ("nan", "0.5", False),
        ("0.5", "0.5 0.5", False),
        ("0.5 0.5", "0.5\n0.5", False),
        ("yes 0.5", "no 0.50", False),
        pytest.param("9" * 999_999 + ".5e999", "0.5", False, id="huge"),
    ],
)
def test_numbers_in_stdout(printed, expected, passes):
    assert same_output(printed, expected) is passes


def test_a_program_may_print_a_float_to_any_length():
    row = {"tests": [{"input": "3", "output": "0.3333333333333333333333"}]}
    assert values(row, "print(1 / int(input()))", "print(0.33)") == [1, 0]


def test_nothing_is_unpickled(tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "marker"),)

    with pytest.raises(BadInput, match=r"line 7: .*`private_test_cases` is neither JSON"):
        read_suite(task(ROWS["LiveCodeBench"] | {"private_test_cases": packed(Marker())}))
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (calls("f"), "no tests"),
        ({"input_output": "", "public_test_cases": "[]"}, "no tests"),
        ({"public_test_cases": LIVE, "metadata": "{}"}, "needs its function's name"),
        ({"input_output": APPS | {"fn_name": None}}, "give its name in `fn_name`"),
        (calls("f(); g", ([], 1)), "must be the name of a function"),
        (calls("f", ([1], 1), ("n = 1", "1")), "test 2 is .* one JSON value on each line"),
        (calls("f", ([[0] * 600_000], 1)), "over `sandbox.output_bytes`"),
        ({"public_test_cases": "not JSON"}, "`public_test_cases` is neither JSON"),
    ],
)
def test_bad_rows(row, message):
    with pytest.raises(BadInput, match=f"train.jsonl line 7: .*{message}"):
        make(backend="none").check_task(task(row))
