"""Makes rows for the recipe `repair`, by putting one fault into each of MBPP's solutions.

python examples/mbpp/split.py mbpp.jsonl
python examples/mbpp/spoil.py mbpp_train.jsonl > spoilt_train.jsonl
python examples/mbpp/spoil.py mbpp_test.jsonl > spoilt_test.jsonl

A problem is left out if its solution is long, fails its tests, or has no fault that two of them show.
"""

import json
import random
import sys
from pathlib import Path

import sapwood
from sapwood.recipes.repair import demonstration, spoilt_versions

MOST_CHARACTERS, MOST_TRIES = 400, 4
RUN_TESTS = """
names = {{}}
exec({code!r}, names)
failing = []
for test in {tests!r}:
    try:
        exec(test, names)
    except Exception:
        failing.append(test)
print()
print(__import__("json").dumps(failing))
"""


def failing_tests(sandbox: sapwood.Sandbox, code: str, tests: list[str]) -> list[str] | None:
    """Returns None if the code does not load, or does not end."""
    result = sandbox.run(RUN_TESTS.format(code=code, tests=tests))
    return None if result.exit_code else json.loads(result.stdout.splitlines()[-1])


def spoil(sandbox: sapwood.Sandbox, row: dict) -> dict | None:
    code, tests = row["code"].replace("\r\n", "\n"), row["test_list"]
    if len(code) > MOST_CHARACTERS or row.get("test_setup_code") or failing_tests(sandbox, code, tests) != []:
        return None
    versions = list(spoilt_versions(code))
    random.Random(row["task_id"]).shuffle(versions)
    for version in versions[:MOST_TRIES]:
        failing = failing_tests(sandbox, version, tests)
        if failing and len(failing) >= 2:  # The prompt shows one, so answering that alone is not enough.
            prompt = f"solution.py was written for this: {row['text']}\nIt fails: {failing[0]}\nFix the bug."
            return {
                "task_id": row["task_id"],
                "prompt": prompt,
                "files": {"solution.py": version},
                "test_setup_code": "from solution import *",
                "tests": tests,
                "demonstration": demonstration("solution.py", version, code),
            }
    return None


if __name__ == "__main__":
    sandbox = sapwood.Sandbox(seconds=2)
    for line in Path(sys.argv[1]).read_bytes().splitlines():
        if spoilt := spoil(sandbox, json.loads(line)):
            print(json.dumps(spoilt))
