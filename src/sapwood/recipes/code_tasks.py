"""Generated programming tasks, with the columns of MBPP: text, code and test_list."""

import random
from collections.abc import Iterator
from typing import Any

# What a task asks for, and the reference expression that also gives the tests' values.
KINDS = [
    ("the sum of a list, plus {k}", "sum(xs) + {k}"),
    ("the largest number in a list, times {k}", "max(xs) * {k}"),
    ("the smallest number in a list, minus {k}", "min(xs) - {k}"),
    ("a list with {k} added to each number", "[x + {k} for x in xs]"),
    ("a list with each number multiplied by {k}", "[x * {k} for x in xs]"),
    ("the numbers in a list above {k}", "[x for x in xs if x > {k}]"),
    ("how many numbers in a list are below {k}", "sum(x < {k} for x in xs)"),
    ("the first {k} numbers of a list", "xs[:{k}]"),
    ("the last {k} numbers of a list", "xs[-{k}:]"),
    ("the {k} smallest numbers of a list, sorted", "sorted(xs)[:{k}]"),
]
NAMES = ["solve", "compute", "process", "apply", "transform", "evaluate", "run", "handle"]


def tasks() -> Iterator[dict[str, Any]]:
    draw = random.Random(0)
    for _ in range(2000):
        wanted, template = draw.choice(KINDS)
        name, k = draw.choice(NAMES), draw.randint(2, 6)
        expression = template.format(k=k)
        # The prompt shows the first test. The others are longer, so that every slice of them differs.
        inputs = [draw.sample(range(1, 13), length) for length in (3, 7, 8, 9)]
        yield {
            "text": f"Write a function that returns {wanted.format(k=k)}.",
            "code": f"def {name}(xs):\n    return {expression}",
            "test_list": [f"assert {name}({xs}) == {eval(expression, {'xs': xs})}" for xs in inputs],
        }
