"""Grades MBPP's reference solutions with `unit_tests`, and times it.

python benchmarks/mbpp.py mbpp.jsonl [--backend landlock] [--limit 100]
"""

import argparse
import asyncio
import json
import statistics
import time
from pathlib import Path

from sapwood.episode import Episode, Task, Turn
from sapwood.features.unit_tests.reward import UnitTests, UnitTestsConfig
from sapwood.sandbox import Sandbox, SandboxConfig


async def grade_all(reward: UnitTests, tasks: list[Task]) -> list:
    async def grade(task: Task):
        reward.check_task(task)
        reply = {"role": "assistant", "content": f"```python\n{reward.reference_reply(task)}\n```"}
        return (await reward.score([Episode(task, (Turn(task.messages, reply),))]))[0]

    return await asyncio.gather(*map(grade, tasks))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--limit", type=int)
    options = parser.parse_args()
    rows = [json.loads(line) for line in options.data.read_text().splitlines()][: options.limit]
    tasks = [Task(f"task {row['task_id']}", row["text"], columns=row) for row in rows]

    sandbox, calls = Sandbox(backend=options.backend), []
    for _ in range(20):
        start = time.perf_counter()
        sandbox.run("print(1)")
        calls.append(time.perf_counter() - start)
    print(f"{sandbox.backend}: print(1) takes {1000 * statistics.median(calls):.0f} ms (median of 20)")

    reward = UnitTests(UnitTestsConfig(), SandboxConfig(backend=options.backend))
    start = time.perf_counter()
    verdicts = asyncio.run(grade_all(reward, tasks))
    seconds = time.perf_counter() - start
    for task, verdict in zip(tasks, verdicts, strict=True):
        if verdict.note:
            print(f"{task.place}: {verdict.value}: {verdict.note}")
    passed = sum(verdict.value == 1 for verdict in verdicts)
    print(f"{passed} of {len(tasks)} pass, at {len(tasks) / seconds:.1f} solutions a second")


if __name__ == "__main__":
    main()
