"""Generated projects of two small modules, in which one function has a fault."""

import json
import random
import re
from collections.abc import Iterator
from typing import Any

# Each function is a signature and the expression that it returns. `xs` is a list, and `text` is words.
FUNCTIONS = {
    "add(a, b)": "a + b",
    "difference(a, b)": "a - b",
    "area(width, height)": "width * height",
    "perimeter(width, height)": "2 * (width + height)",
    "larger(a, b)": "max(a, b)",
    "is_even(n)": "n % 2 == 0",
    "double(n)": "n * 2",
    "successor(n)": "n + 1",
    "is_adult(age)": "age >= 18",
    "change(paid, price)": "paid - price",
    "first(xs)": "xs[0]",
    "smallest(xs)": "min(xs)",
    "spread(xs)": "max(xs) - min(xs)",
    "positives(xs)": "[x for x in xs if x > 0]",
    "all_positive(xs)": "all(x > 0 for x in xs)",
    "shout(text)": "text.upper()",
    "first_word(text)": "text.split()[0]",
    "hours_to_minutes(hours)": "hours * 60",
    "is_between(n, low, high)": "low <= n and n <= high",
    "total_price(price, count)": "price * count",
    "square(n)": "n ** 2",
    "is_multiple(n, k)": "n % k == 0",
    "without_first(xs)": "xs[1:]",
    "longest_word(text)": "max(text.split(), key=len)",
    "with_tip(bill, tip)": "bill + tip",
    "is_shorter(a, b)": "a < b",
    "doubled(xs)": "[x * 2 for x in xs]",
    "mean(xs)": "sum(xs) / len(xs)",
    "are_equal(a, b)": "a == b",
    "weeks_to_days(weeks)": "weeks * 7",
    # Validation.
    "smaller(a, b)": "min(a, b)",
    "is_odd(n)": "n % 2 == 1",
    "volume(a, b, c)": "a * b * c",
    "predecessor(n)": "n - 1",
    "last_word(text)": "text.split()[-1]",
    "any_negative(xs)": "any(x < 0 for x in xs)",
    "total_weight(box, goods)": "box + goods",
    "is_older(a, b)": "a > b",
    # Held out.
    "profit(income, cost)": "income - cost",
    "triple(n)": "n * 3",
    "largest(xs)": "max(xs)",
    "last(xs)": "xs[-1]",
    "whisper(text)": "text.lower()",
    "negatives(xs)": "[x for x in xs if x < 0]",
    "distance(speed, time)": "speed * time",
    "are_different(a, b)": "a != b",
    "days_to_hours(days)": "days * 24",
    "all_even(xs)": "all(x % 2 == 0 for x in xs)",
    "shortest_word(text)": "min(text.split(), key=len)",
    "final_score(points, bonus)": "points + bonus",
}
SWAPS = {
    " + ": [" - ", " * "],
    " - ": [" + "],
    " * ": [" + ", " / "],
    " / ": [" * "],
    " ** ": [" * "],
    " == ": [" != "],
    " != ": [" == "],
    " < ": [" > "],
    " > ": [" < "],
    " <= ": [" > "],
    " >= ": [" < "],
    " and ": [" or "],
    "max(": ["min("],
    "min(": ["max("],
    "all(": ["any("],
    "any(": ["all("],
    ".upper(": [".lower("],
    ".lower(": [".upper("],
    "[0]": ["[1]", "[-1]"],
    "[-1]": ["[0]"],
}
MODULES = ["basics", "core", "helpers", "logic", "rules", "toolbox", "utils"]
WORDS = ["Oak", "birch", "Willow", "an", "Chestnut", "juniper"]
_TESTS = 6


def spoilt_versions(code: str) -> Iterator[str]:
    """Yields the code with one operator swapped, or one number raised by 1, in every possible way."""
    for right, wrong_ones in SWAPS.items():
        for found in re.finditer(re.escape(right), code):
            yield from (code[: found.start()] + wrong + code[found.end() :] for wrong in wrong_ones)
    for found in re.finditer(r"(?<![\w.])\d+(?![\w.])", code):
        yield code[: found.start()] + str(int(found[0]) + 1) + code[found.end() :]


def demonstration(path: str, wrong: str, right: str) -> list[str]:
    """Returns the replies of an agent that reads the file, mends its one wrong line, and stops."""
    lines = zip(wrong.splitlines(), right.splitlines(), strict=True)
    old, new = next((old.strip(), new.strip()) for old, new in lines if old != new)
    if wrong.count(old) > 1:
        old, new = "", right
    calls = [
        {"name": "read_file", "arguments": {"path": path}},
        {"name": "edit_file", "arguments": {"path": path, "old": old, "new": new}},
    ]
    return [*(f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls), "Done."]


def _argument(name: str, draw: random.Random) -> Any:
    if name == "xs":
        return [draw.randint(-4, 12) for _ in range(3)]
    return " ".join(draw.sample(WORDS, 3)) if name == "text" else draw.randint(2, 24 if name == "age" else 9)


def _project(signatures: list[str], draw: random.Random) -> dict[str, Any] | None:
    """Returns a row, or None if its tests would hardly show the fault, or a constant would pass them."""
    faulty, other = draw.sample(signatures, 2)
    name, *parameters = re.findall(r"\w+", faulty)
    right = FUNCTIONS[faulty]
    wrong = draw.choice(list(spoilt_versions(right)))
    cases = []
    for _ in range(_TESTS):
        values = {parameter: _argument(parameter, draw) for parameter in parameters}
        call = f"{name}({', '.join(map(repr, values.values()))})"
        # Both expressions come from this file, and never from a model.
        cases.append((call, eval(right, dict(values)), eval(wrong, dict(values))))
    failures = [case for case in cases if case[1] != case[2]]
    if len({call for call, _, _ in failures}) < 2 or len({repr(case[1]) for case in cases}) < 2:
        return None
    call, expected, got = failures[0]
    module, other_module = draw.sample(MODULES, 2)
    wrong_code, right_code = (f"def {faulty}:\n    return {expression}\n" for expression in (wrong, right))
    files = {
        f"{module}.py": wrong_code,
        f"{other_module}.py": f"def {other}:\n    return {FUNCTIONS[other]}\n",
    }
    return {
        "prompt": f"{module}.{call} should be {expected!r}, but it is {got!r}. Fix the bug.",
        "files": dict(sorted(files.items())),
        "test_setup_code": f"from {module} import {name}",
        "tests": [f"assert {call} == {expected!r}" for call, expected, _ in cases],
        "demonstration": demonstration(f"{module}.py", wrong_code, right_code),
    }


def generate(count: int, functions: slice, seed: int) -> list[dict[str, Any]]:
    draw = random.Random(seed)
    rows: dict[str, dict[str, Any]] = {}
    while len(rows) < count:
        if row := _project(list(FUNCTIONS)[functions], draw):
            rows[row["prompt"]] = row
    return list(rows.values())


def projects() -> list[dict[str, Any]]:
    return generate(1000, slice(0, 30), seed=0)


def validation() -> list[dict[str, Any]]:
    return generate(48, slice(30, 38), seed=1)


def held_out() -> list[dict[str, Any]]:
    return generate(100, slice(38, None), seed=2)
