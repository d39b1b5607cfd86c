"""Generated word problems, and a reward for the calculator call that solves one."""

import random
import re
from collections.abc import Iterator

from sapwood.envs.calculator import evaluate

NAMES = ["Ana", "Ben", "Chen", "Dara", "Eli", "Fatima", "Gus", "Hana", "Ivan", "Jo", "Lena", "Omar"]
THINGS = ["apples", "books", "coins", "cards", "shells", "stamps", "beads", "eggs", "cups", "stones"]

TRAINED, UNSEEN = slice(None, -2), slice(-2, None)  # of the wordings of each operation
WORDINGS = {
    "+": [
        "{name} has {a} {things} and finds {b} more. How many are there now?",
        "One box holds {a} {things} and another holds {b}. How many are there in total?",
        "{name} sold {a} {things} on Monday and {b} on Tuesday. How many were sold in all?",
        "A shop had {a} {things}. Then {b} more arrived. How many does it have?",
        "{name} owns {a} {things}, and a friend owns {b}. How many do they own together?",
        "{name} picked {a} {things} in the morning and {b} later. How many is that?",
        "{name} adds {b} {things} to a pile of {a}. How big is the pile?",
        "There are {a} red {things} and {b} blue ones. How many is that altogether?",
    ],
    "-": [
        "{name} has {a} {things} and gives away {b}. How many are left?",
        "A shop had {a} {things} and sold {b}. How many remain?",
        "{name} collected {a} {things} but lost {b}. How many does {name} still have?",
        "Of {a} {things}, {b} are broken. How many are not broken?",
        "{name} has {a} {things} and a friend has {b}. How many more does {name} have?",
        "{a} {things} lay on a table, and {name} removed {b}. How many are still there?",
        "A jar held {a} {things} until {name} took out {b}. How many stayed in the jar?",
        "{name} needs {a} {things} and already has {b}. How many are missing?",
    ],
    "*": [
        "{name} buys {a} packs with {b} {things} in each. How many {things} is that?",
        "There are {a} rows of {b} {things}. How many are there in all?",
        "{name} finds {b} {things} every day for {a} days. How many is that?",
        "Each of {a} children brings {b} {things}. How many do they bring?",
        "{name} buys {a} {things} at {b} dollars each. What is the cost?",
        "{a} shelves each hold {b} {things}. How many are there altogether?",
        "A crate holds {b} {things}. How many are in {a} crates?",
        "A machine makes {a} {things} an hour. How many does it make in {b} hours?",
    ],
    "/": [
        "{name} shares {a} {things} equally among {b} friends. How many does each get?",
        "{a} {things} are split evenly into {b} boxes. How many go in each box?",
        "{name} packs {a} {things} into bags of {b}. How many bags are filled?",
        "{name} pays {a} dollars for {b} {things}. What does one cost?",
        "A teacher divides {a} {things} between {b} groups. How many are there per group?",
        "{name} sorts {a} {things} into {b} equal piles. How many are in each pile?",
        "{name} lays out {a} {things} in {b} equal rows. How long is each row?",
        "{a} {things} must last for {b} days. How many can be used per day?",
    ],
}


def generate(count: int, wordings: slice, seed: int) -> Iterator[dict[str, str]]:
    draw = random.Random(seed)
    for _ in range(count):
        sign = draw.choice(list(WORDINGS))
        b = draw.randint(3, 19)
        a = b * draw.randint(3, 12) if sign == "/" else draw.randint(20, 99)
        wording = draw.choice(WORDINGS[sign][wordings])
        yield {
            "question": wording.format(a=a, b=b, name=draw.choice(NAMES), things=draw.choice(THINGS)),
            "answer": str(evaluate(f"{a} {sign} {b}")),
            "reference": f"calc({a} {sign} {b})",
        }


def problems() -> Iterator[dict[str, str]]:
    return generate(4000, TRAINED, seed=0)


def unseen_wordings() -> Iterator[dict[str, str]]:
    return generate(100, UNSEEN, seed=1)


def right_call(completion: str, answer: str) -> float:
    """1 if the reply's first calculator call has the right value."""
    call = re.search(r"calc\(((?:[^()]|\([^()]*\))*)\)", completion)
    try:
        return float(call is not None and evaluate(call[1]) == evaluate(str(answer)))
    except (ValueError, ArithmeticError):
        return 0.0
