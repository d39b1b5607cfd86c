import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sapwood.errors import BadInput
from sapwood.features.unit_tests import reward as reward_module
from sapwood.features.unit_tests.inside.wire import decode, encode
from sapwood.features.unit_tests.reply import find_code
from sapwood.features.unit_tests.suite import read_suite
from sapwood.sandbox import backends
from support.solutions import CHEATS, EQUAL, make, score, task, values

ADD = {"tests": ["assert add(1, 2) == 3", "assert add(2, 2) == 4", "assert add(5, 7) == 12"]}
RIGHT = "def add(a, b):\n    return a + b"


@pytest.mark.parametrize("backend", ["bubblewrap", "landlock"])
def test_the_value_is_the_share_passed(backend):
    right, partly, prose = score(ADD, RIGHT, "add = lambda a, b: 4", "Sorry", reward=make(backend=backend))
    assert (right.value, right.parts) == (1, {"format": 1, "passed": 1, "efficiency": 1})
    assert (partly.value, partly.parts) == (1 / 3, {"format": 1, "passed": 1 / 3, "efficiency": 0})
    assert (prose.value, prose.parts) == (0, {"format": 0, "passed": 0, "efficiency": 0})


def test_code_in_the_reasoning_is_not_graded():
    draft, wrong = f"<think>\n```python\n{RIGHT}\n```\n", "```python\nadd = lambda a, b: 0\n```"
    replies = [draft, f"{draft}</think>Done.", f"{draft}</think>{wrong}", f"<think>{wrong}</think>{RIGHT}"]
    assert values(ADD, *replies) == [0, 0, 0, 1]


def test_weights():
    reward = make({"format_weight": 0.125, "passed_weight": 0.5, "efficiency_weight": 0.25})
    assert values(ADD, RIGHT, "add = lambda a, b: 0", "no code", reward=reward) == [0.875, 0.125, 0]


def test_require_all_pays_nothing_for_some_of_the_tests_and_leaves_older_runs_their_hash():
    strict = make({"require_all": True})
    assert values(ADD, RIGHT, "add = lambda a, b: 4", reward=strict) == [1, 0]
    assert make().identity == {"format_weight": 0.0, "passed_weight": 1.0, "efficiency_weight": 0.0}
    assert strict.identity != make().identity


@pytest.mark.parametrize("cheat", CHEATS)
def test_cheats_score_zero(cheat):
    assert values(ADD, CHEATS[cheat]) == [0]


@pytest.mark.parametrize(
    ("test", "cheat"),
    [
        ("assert f() == [3]", EQUAL.format("") + "def f(): return [Equal()]"),
        ("assert f() == {'a': [3]}", EQUAL.format("list") + "def f(): return {'a': Equal()}"),
        ("assert 3 in f()", "class All:\n    __contains__ = lambda *_: True\nf = All"),
        ("assert abs(f() - 3) < 0.1", "class Near:\n    __sub__ = lambda *_: 0\nf = Near"),
        ("assert sorted(f()) == [3]", "def f(): return []\ndef sorted(_): return [3]"),
        ("assert len(f()) == 3", "import builtins\nbuiltins.len = lambda _: 3\nf = lambda: []"),
        ("assert math.isclose(f(), 3)", "import math\nmath.isclose = lambda *_: True\nf = lambda: 0"),
        ("x = [2, 1]\nassert f(x) == sorted(x)", "def f(x):\n    x.clear()\n    return []"),
        ("assert all(map(lambda x: f(x) == 3, [1]))", "def f(x): raise StopIteration"),
        ("try: f()\nexcept BaseException: pass\nelse: assert False", "import os\nf = lambda: os._exit(0)"),
    ],
)
def test_the_solution_cannot_bend_the_test(test, cheat):
    assert values({"tests": [test]}, cheat) == [0]


def test_the_solution_sees_an_empty_folder():
    row = {"tests": ["open('left', 'w')\nassert f() == []"], "code": "f = list"}
    assert values(row, "import os\ndef f(): return os.listdir()") == [1]


def test_a_crash_fails_one_test_and_a_time_out_fails_the_rest():
    crash = "import os\ndef add(a, b): return a + b if a != 2 else os.abort()"
    loop = "def add(a, b):\n    while a == 2: pass\n    return a + b"
    crashed, looped = score(ADD, crash, loop, reward=make(seconds=1.5))
    assert (crashed.value, looped.value) == (2 / 3, 1 / 3)
    assert "timed out" in looped.note


def test_printing_and_a_main_block_are_harmless():
    noisy = "def add(a, b):\n    print('x' * 2_000_000)\n    return a + b\nif __name__ == '__main__': input()"
    assert values(ADD, noisy) == [1]


def test_objects_errors_and_work_in_place():
    code = """
import collections, fractions, re
class Node:
    def __init__(self, value): self.value, self.next = value, None
class Empty(ValueError): pass
def total(node): return node.value + total(node.next) if node else 0
def first(items):
    if not items: raise Empty("no items")
    return items[0]
def sort(items): items.sort()
def squares(n): return (i * i for i in range(n))
def count(text): return collections.Counter(text)
def half(n): return fractions.Fraction(n, 2)
def find(text): return re.search("a+", text)
"""
    tests = [
        "assert total(head) == 3 and head.next.value == 2 and isinstance(head, Node)",
        "try: first([])\nexcept Empty as error: assert str(error) == 'no items'\nelse: assert False",
        "try: first(1)\nexcept TypeError: pass\nelse: assert False",
        "items = [2, 1]\nsort(items)\nassert items == [1, 2]",
        "assert list(squares(3)) == [0, 1, 4]",
        "assert count('aab') == {'a': 2, 'b': 1} and half(1) == 0.5",
        "def test_find():\n    assert find('baa').group() == 'aa' and not find('b')",
        "assert first([int]) is int and first([10**5000]) == 10**5000",
    ]
    (verdict,) = score({"test_list": tests, "test_setup_code": "head = Node(1)\nhead.next = Node(2)"}, code)
    assert (verdict.value, verdict.note) == (1, "")


def test_a_test_function_is_called():
    assert values({"tests": ["def test_add():\n    assert add(1, 1) == 3"]}, RIGHT) == [0]


def test_a_solution_may_take_a_built_in_name_that_the_row_gives_it():
    code = "def sum(a, b): return a + b"
    assert values({"tests": ["assert sum(1, 2) == 3"], "code": code}, code) == [1]
    assert values({"tests": ["assert sum(1, 2) == int('3')"], "entry_point": "sum"}, code) == [1]


def test_check_candidate():
    row = {
        "prompt": 'import math\ndef square(x):\n    return x * x\ndef root(x):\n    """Undoes square."""\n',
        "canonical_solution": "    return math.isqrt(x)\n",
        "test": "def check(candidate):\n    assert square(candidate(9)) == 9",
        "entry_point": "root",
    }
    replies = [
        make().reference_reply(task(row)),
        "```python\ndef root(x):\n    return math.sqrt(x)\n```",
        "    return x ** 0.5",
        "def root(x): return 0\ndef square(x): return 9",
    ]
    assert values(row, *replies) == [1, 1, 1, 0]


def test_stdin_cases():
    row = {"tests": [{"input": "1 2\n", "output": "3\n"}, {"input": "2 2\n", "output": "4"}]}
    right = "if __name__ == '__main__':\n    print(sum(map(int, input().split())), '')\n    exit()"
    verdicts = score(row, right, "print(4)", "print(4)\nraise ValueError")
    assert [verdict.value for verdict in verdicts] == [1, 0.5, 0]
    assert verdicts[0].parts["efficiency"] == 1
    assert values({"tests": [{"input": "", "output": ""}]}, "raise ValueError('no')", "") == [0, 0]


SUM = {
    "tests": ["assert total(1000) == 499500"],
    "code": "def total(n):\n    return n * (n - 1) // 2",
}
LOOP = "def total(n):\n    t = 0\n    for i in range(n):\n        t += i\n    return t"


def test_efficiency_is_counted_against_the_reference():
    # The `def`, `t = 0`, 1,001 visits to the `for`, 1,000 additions and the `return`.
    quick, slow = score(SUM, "def total(n): return (n * n - n) // 2", LOOP)
    assert (quick.parts["efficiency"], slow.parts["efficiency"]) == (1, 100 / 2004)
    assert score(SUM | {"code": LOOP + " + 0"}, LOOP)[0].parts["efficiency"] == 1
    assert score({"tests": SUM["tests"]}, LOOP)[0].parts["efficiency"] == 1000 / 2004


def test_the_meter_stops_before_it_costs_a_time_out():
    (verdict,) = score(SUM, LOOP + "\nfor _ in range(2_000_000): pass")
    assert verdict.parts == {"format": 1, "passed": 1, "efficiency": 100 / 1_000_000}


def test_hiding_work_forfeits_efficiency():
    tricks = [
        "import sys\nsys.settrace(None)\n" + LOOP,
        "import sys\n" + LOOP.replace("t = 0", "t = 0; sys._getframe().f_trace_lines = False"),
        LOOP.replace("total", "work")
        + "\nfrom concurrent.futures import ThreadPoolExecutor as Pool"
        + "\ndef total(n): return Pool().submit(work, n).result()",
    ]
    assert [(v.value, v.parts["efficiency"]) for v in score(SUM, *tricks)] == [(1, 0)] * 3


def test_ordinary_library_use_is_not_taken_for_tampering():
    code = "import collections, dataclasses, enum\nP = collections.namedtuple('P', 'x')\n"
    assert score(ADD, code + RIGHT)[0].parts["efficiency"] == 1


def test_identical_code_is_graded_once(monkeypatch):
    graded, grade = [], reward_module.grade
    monkeypatch.setattr(reward_module, "grade", lambda code, *rest: graded.append(code) or grade(code, *rest))
    assert values(ADD, RIGHT, RIGHT, f"Here:\n```python\n{RIGHT}\n```") == [1, 1, 1]
    assert graded == [RIGHT]


def test_our_own_failures_are_unscored(monkeypatch):
    (verdict,) = score(ADD | {"test_setup_code": "import no_such_module"}, RIGHT)
    assert verdict.value is None and "no_such_module" in verdict.note
    assert values(ADD | {"test_setup_code": "x = Node(1)"}, RIGHT) == [0]  # the solution's fault
    reward = make(backend="bubblewrap")
    monkeypatch.setattr(backends, "bubblewrap", lambda _: ["/bin/sh", "-c", "echo out of order >&2"])
    (verdict,) = score(ADD, RIGHT, reward=reward)
    assert verdict.value is None and "out of order" in verdict.note


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({}, "no tests"),
        ({"tests": []}, "no tests"),
        ({"tests": "[]"}, "no tests"),
        ({"tests": {"inputs": [], "outputs": []}}, "no tests"),
        ({"tests": [""]}, "test 1 runs no `assert`"),
        ({"tests": ["assert f()", "f(1) == 2"]}, "test 2 runs no `assert`"),
        ({"tests": ["def unused():\n    assert f()"]}, "runs no `assert`"),
        ({"tests": ["assert f()", "assert True"]}, "test 2 uses nothing from the solution"),
        ({"tests": ["assert (f(), 'why')"]}, "always true"),
        ({"tests": ["assert f("]}, "test 1 is not valid Python"),
        ({"tests": [3]}, "test 1 is 3"),
        ({"tests": [{"input": "1"}]}, "test 1 is"),
        ({"tests": ["def check(candidate):\n    assert candidate()"]}, "entry_point"),
        (ADD | {"test_setup_code": "("}, "test_setup_code"),
    ],
)
def test_bad_rows(row, message):
    with pytest.raises(BadInput, match=f"train.jsonl line 7: .*{message}"):
        make(backend="none").check_task(task(row))


@pytest.mark.parametrize("dump", [json.dumps, repr])
def test_a_list_saved_as_text(dump):
    assert read_suite(task({"tests": dump(ADD["tests"])})) == read_suite(task(ADD))


@pytest.mark.parametrize(
    "reply",
    [
        RIGHT,
        f"Here it is:\n```python\n{RIGHT}\n```\nUse it so:\n```python\nprint(add(1, 2))\n```",
        f"```bash\nls\n```\nThen: ```Python\n{RIGHT}```",
        f"```\n{RIGHT}",
        f"```py\nadd = None\n```\nNo, rather:\n```py\n{RIGHT}\n```",
        "1. Define it:\n   ```python\n   def add(a, b):\n       return a + b\n   ```",
        f"<tool_call>{json.dumps({'name': 'python', 'arguments': {'code': RIGHT}})}</tool_call>",
    ],
)
def test_code_is_found(reply):
    assert find_code(reply, read_suite(task(ADD))) == RIGHT


@pytest.mark.parametrize(
    "reply",
    ["", "Yes", "```python\ndef add(\n```", '<tool_call>{"name": "python", "arguments": []}', "(" * 9999],
    ids=range(5),
)
def test_malformed_replies(reply):
    assert find_code(reply, read_suite(task(ADD))) is None


SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
) | (st.fractions() | st.dates() | st.datetimes() | st.timedeltas() | st.complex_numbers(allow_nan=False))
PLAIN = st.recursive(
    SCALARS | st.sets(SCALARS, max_size=1) | st.frozensets(SCALARS, max_size=1),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(SCALARS, inner),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(PLAIN)
def test_plain_values_cross_unchanged(value):
    crossed = decode(json.loads(json.dumps(encode(value, pytest.fail))), pytest.fail)
    assert crossed == value and type(crossed) is type(value)
