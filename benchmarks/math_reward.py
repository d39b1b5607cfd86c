"""How often `math` accepts GSM8K's solutions against their own answers, and rejects them against others.

python benchmarks/math_reward.py gsm8k/train.jsonl gsm8k/test.jsonl
"""

import argparse
import asyncio
import random
import re
import time
from pathlib import Path

from sapwood.data.files import read_rows
from sapwood.episode import Episode, Task, Turn
from sapwood.rewards.math.reward import Math, MathConfig

# The work, then the answer, as a reply might end. The last form is marked by nothing.
FORMS = {
    "as published": "{work}\n#### {answer}",
    "boxed": "{work}\nSo it is $\\boxed{{{answer}}}$, after 2 checks.",
    "in words": "{work}\nThe answer is **{answer}**. That took 3 steps.",
    "unmarked": "{work}",
}


async def measure(path: Path) -> None:
    solutions = [row["answer"] for _, row in read_rows(path)]
    values = [int(solution.split("####")[1].replace(",", "")) for solution in solutions]
    draw = random.Random(0)
    others = [
        next(solutions[at] for at in iter(lambda: draw.randrange(len(values)), -1) if values[at] != value)
        for value in values
    ]
    reward = Math(MathConfig())

    async def share(replies: list[str], references: list[str], wanted: float) -> float:
        hits = 0
        for reply, reference in zip(replies, references, strict=True):
            episode = Episode(Task("", "", reference), (Turn([], {"role": "assistant", "content": reply}),))
            hits += (await reward.score([episode]))[0].value == wanted
        return hits / len(replies)

    for name, form in FORMS.items():
        pairs = [solution.split("\n#### ") for solution in solutions]
        if name != "as published":
            pairs = [[re.sub("<<.*?>>", "", work), answer] for work, answer in pairs]
        replies = [form.format(work=work, answer=answer) for work, answer in pairs]
        start = time.perf_counter()
        accepted, rejected = await share(replies, solutions, 1.0), await share(replies, others, 0.0)
        each = (time.perf_counter() - start) / (2 * len(replies))
        print(
            f"{path.name}, {len(replies)} rows, {name}: accepts {accepted:.2%} of own answers, "
            f"rejects {rejected:.2%} of others, {each * 1000:.2f} ms a reply"
        )
    await reward.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    for file in parser.parse_args().files:
        asyncio.run(measure(file))
