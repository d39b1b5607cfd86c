"""Whether memory stays flat over a long run of a tiny model: python benchmarks/long_run.py"""

import argparse
import contextlib
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import sapwood
from support import tiny
from support.runs import lines, quick_settings


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--staleness", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    process, readings = psutil.Process(), {}

    def unlearnable(completions, trainer_state, **_):
        """Keeps a signal in every group, so that every step has an update."""
        readings[trainer_state.global_step] = (process.memory_info().rss / 2**20, process.num_fds())
        return list(range(len(completions)))

    with tempfile.TemporaryDirectory() as scratch, Path(os.devnull).open("w") as nowhere:
        settings = quick_settings(
            tiny.save_model(Path(scratch, "model")),
            Path(scratch, "run"),
            steps=options.steps,
            rewards=[unlearnable],
            optimizer={"lr": 1e-4},
            rollout={"max_staleness": options.staleness},
            eval={"every": 100},
        )
        started = time.perf_counter()
        with contextlib.redirect_stderr(nowhere):
            run = sapwood.train(**settings)
        updates = sum(line["optimizer_steps"] for line in lines(run.path))
        print(f"{updates} updates in {time.perf_counter() - started:.0f} s")
    tenth = options.steps // 10
    for end in range(tenth, options.steps + 1, tenth):
        memory, files = zip(
            *(read for step, read in readings.items() if end - tenth < step <= end), strict=True
        )
        print(f"to step {end}: median {statistics.median(memory):.1f} MiB, at most {max(files)} open files")


if __name__ == "__main__":
    main()
