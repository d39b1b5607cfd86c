"""Says how much of a run's gain on MBPP or GSM8K is only format or length.

python benchmarks/format_share.py BEFORE AFTER

Each is a file of held-out episodes, from a run or from `sapwood eval --out`.

A reply is malformed if it was cut off, holds no code or equations that can be read, or misnames its function.
A gain on the tasks whose replies were well formed both before and after is not one of format.
"""

import json
import runpy
import sys
from pathlib import Path

from scipy import stats

calculate = runpy.run_path(str(Path(__file__).parents[1] / "examples/gsm8k/equations.py"))["calculate"]


def is_well_formed(episode: dict) -> bool:
    if episode["stop"] == "length":
        return False
    if "unit_tests" in episode["parts"]:
        is_misnamed = "does not define" in episode["notes"].get("unit_tests", "")
        return episode["parts"]["unit_tests/format"] == 1 and not is_misnamed
    return calculate(episode["turns"][-1]["action"]["content"]) is not None


def read(path: Path) -> dict[str, dict]:
    return {episode["task"]: episode for episode in map(json.loads, path.read_bytes().splitlines())}


def report(name: str, pairs: list[tuple[dict, dict]]) -> None:
    before, after = ([episode["reward"] for episode in side] for side in zip(*pairs, strict=True))
    low, high = stats.ttest_rel(after, before).confidence_interval()
    print(
        f"{name}: {sum(before):.0f} and then {sum(after):.0f} right of {len(pairs)} "
        f"(interval of the change: {low:.3f} to {high:.3f})"
    )


def main(first: dict[str, dict], last: dict[str, dict]) -> None:
    for name, episodes in (("Before", first.values()), ("After", last.values())):
        malformed = sum(not is_well_formed(episode) for episode in episodes)
        length = sum(episode["length"] for episode in episodes) / len(episodes)
        print(f"{name}: {malformed} malformed replies, and {length:.0f} tokens in a reply")
    pairs = [(first[task], last[task]) for task in first]
    report("All tasks", pairs)
    report("Well formed both times", [pair for pair in pairs if all(map(is_well_formed, pair))])


if __name__ == "__main__":
    main(read(Path(sys.argv[1])), read(Path(sys.argv[2])))
