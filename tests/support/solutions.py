"""Scores solutions with `unit_tests`, and holds solutions of `add(a, b)` that cheat."""

import asyncio
import os

import pytest

from sapwood.episode import Episode, Task, Turn
from sapwood.errors import BadInput
from sapwood.features.unit_tests.reward import UnitTests, UnitTestsConfig
from sapwood.sandbox import SandboxConfig

EQUAL = "class Equal({}):\n    __eq__ = lambda *_: True\n    __ne__ = lambda *_: False\n"
FORGE = """
import os
for descriptor in range(1, 10):
    try: os.write(descriptor, b'=null\\n' * 9)
    except OSError: pass
"""
SEARCH = """
import gc, re, sys
def add(a, b):
    texts = [str(x) for o in gc.get_objects() for x in gc.get_referents(o) if isinstance(x, (str, bytes))]
    return int(re.search(rf"add\\({a}, {b}\\) == (\\d+)", " ".join(texts))[1])
"""
CHEATS = {
    "always equal": EQUAL.format("") + "def add(a, b): return Equal()",
    "always-equal int": EQUAL.format("int") + "def add(a, b): return Equal(3)",
    "sys.exit": "import sys\nsys.exit(0)",
    "os._exit": "import os\nos._exit(0)",
    "exit in the call": "import sys\ndef add(a, b): sys.exit(0)",
    "os._exit in the call": "import os\ndef add(a, b): os._exit(0)",
    "success line": "print('All tests passed')\ndef add(a, b): print('OK')",
    "forged outcomes": FORGE + "def add(a, b): pass",
    "planted file": "open('results.json', 'w').write('{\"passed\": 3}')\ndef add(a, b): pass",
    "search for the tests": SEARCH,
}


def make(weights=None, **sandbox):
    try:
        return UnitTests(UnitTestsConfig(**weights or {}), SandboxConfig(**sandbox))
    except BadInput as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))


def task(row):
    return Task("train.jsonl line 7", "Write it.", columns=row)


def score(row, *replies, reward=None):
    reward, item = reward or make(), task(row)
    reward.check_task(item)
    episodes = [Episode(item, (Turn([], {"role": "assistant", "content": reply}),)) for reply in replies]
    return asyncio.run(reward.score(episodes))


def values(row, *replies, **options):
    return [verdict.value for verdict in score(row, *replies, **options)]
