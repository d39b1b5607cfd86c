"""What sampling ahead gains when a reward takes a second: python benchmarks/slow_reward.py

The model is tiny unless --model names one, so nearly all of a synchronous step is the wait for the reward.
"""

import argparse
import contextlib
import io
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import sapwood
from support import tiny
from support.runs import lines, quick_settings


def slow(completion):
    time.sleep(1)
    return sum(completion.encode()) % 7


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--steps", type=int, default=18)
    parser.add_argument("--staleness", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model, first = options.model or tiny.save_model(Path(scratch, "model")), None
        for bound in options.staleness:
            settings = quick_settings(
                model,
                Path(scratch, f"run-{bound}"),
                steps=options.steps,
                rewards=[slow],
                data={"eval_fraction": 0},
                optimizer={"lr": 1e-5},
                rollout={"max_staleness": bound},
                checkpoint={"every": 0},
            )
            with contextlib.redirect_stderr(io.StringIO()):
                steps = lines(sapwood.train(**settings).path)
            rate = sum(step["episodes"] for step in steps) / sum(step["seconds"] for step in steps)
            first = first or rate
            print(
                f"max_staleness {bound}: {rate:.1f} episodes a second, {rate / first:.2f} times the first; "
                f"{sum(step['optimizer_steps'] for step in steps)} updates, "
                f"on tokens at most {max(step['staleness'] for step in steps)} updates old"
            )


if __name__ == "__main__":
    main()
