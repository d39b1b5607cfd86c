"""Generated questions that a small model cannot answer in its head, but can with one line of Python."""

import random
from collections.abc import Iterator

# The expression that answers each kind of question, and its wordings.
KINDS = {
    "{a} + {b}": [
        "Add {a} and {b}.",
        "A town of {a} people gains {b} more. How many live there now?",
        "One field has {a} trees and another has {b}. How many is that in all?",
    ],
    "{a} - {b}": [
        "Subtract {b} from {a}.",
        "How much larger is {a} than {b}?",
        "A tank holds {a} litres, and {b} leak out. How many are left?",
    ],
    "{a} * {b}": [
        "What is the product of {a} and {b}?",
        "A printer makes {a} pages a day for {b} days. How many pages is that?",
        "{b} crates each hold {a} nails. How many nails are there?",
    ],
    "{a} % {b}": ["What is {a} modulo {b}?", "What is the remainder of {a} divided by {b}?"],
    "{b} ** 2": ["What is {b} squared?", "A square has sides of {b} metres. What is its area?"],
    "{a} + {b} + {c}": [
        "Add up {a}, {b} and {c}.",
        "Three bills are for {a}, {b} and {c}. What is the total?",
    ],
}


def generate(count: int, seed: int) -> Iterator[dict[str, str]]:
    draw = random.Random(seed)
    for _ in range(count):
        numbers = {"a": draw.randint(1000, 9999), "b": draw.randint(101, 999), "c": draw.randint(11, 99)}
        kind = draw.choice(list(KINDS))
        yield {
            "question": draw.choice(KINDS[kind]).format(**numbers),
            "answer": str(eval(kind.format(**numbers))),
        }


def questions() -> Iterator[dict[str, str]]:
    return generate(4000, seed=0)
