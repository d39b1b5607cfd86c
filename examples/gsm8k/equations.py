"""Has a model answer GSM8K (Cobbe et al. 2021) in bare equations, which a calculator then works out again.

python examples/gsm8k/equations.py train.jsonl > gsm8k_equations.jsonl
"""

import json
import re
import sys
from fractions import Fraction
from pathlib import Path

from sapwood.envs.calculator import evaluate

NUMBER = r"\d*\.?\d+"


def calculate(equations: str) -> Fraction | None:
    """Returns the value of the last equation. A wrong result is corrected where it is used."""
    corrected, value = {}, None
    for line in equations.strip().splitlines():
        expression, _, claimed = line.partition("=")
        try:
            value = evaluate(re.sub(NUMBER, lambda number: corrected.get(number[0], number[0]), expression))
        except (ValueError, ArithmeticError):
            return None
        corrected[claimed.strip()] = f"({value})"
    return value


def calculated(completion: str, answer: str) -> float:
    """1 if the equations lead to the number that ends GSM8K's worked answer."""
    return float(calculate(completion) == Fraction(answer.split("####")[-1].replace(",", "")))


if __name__ == "__main__":
    for row in map(json.loads, Path(sys.argv[1]).read_bytes().splitlines()):
        reference = "\n".join(re.findall("<<(.*?)>>", row["answer"]))
        if calculated(reference, row["answer"]):  # Some answers leave a step unmarked.
            print(json.dumps(row | {"reference": reference}))
