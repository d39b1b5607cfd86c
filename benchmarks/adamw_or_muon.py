"""AdamW against Muon on the first version of `quickstart`, which uses DAPO.

python benchmarks/adamw_or_muon.py sweep adamw:3e-4 muon:1e-3 ...   accuracy on validation tasks, early on
python benchmarks/adamw_or_muon.py race adamw:3e-4 muon:1e-3        steps and seconds to 0.9 held out

An arm is NAME:RATE, or NAME:RATE:WARMUP_STEPS.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from sapwood.recipes import quickstart

RECIPE = Path(quickstart.__file__).with_name("quickstart.1.toml")
SWEEP_SEED, RACE_SEEDS = 100, (0, 1, 2)
GOAL, MOST_STEPS = 0.9, 40
DEADLINE_SECONDS = 3600


def train(arm: str, *overrides: str) -> tuple[list[dict], list[dict]]:
    """The run's steps and its scores."""
    keys = ("name", "lr", "warmup_steps")
    settings = [f"optimizer.{key}={value}" for key, value in zip(keys, arm.split(":"), strict=False)]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "sapwood", "train", str(RECIPE), f"out={folder}/run"]
        command += ["data.extra_eval=none", *settings, *overrides]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, timeout=DEADLINE_SECONDS)
        steps, scores = (
            list(map(json.loads, Path(folder, "run", name).read_text().splitlines()))
            for name in ("metrics.jsonl", "evals.jsonl")
        )
    return steps, scores


def sweep(arm: str) -> None:
    """On new problems and another seed, so that no held-out score plays a part in choosing a rate."""
    known = {row["question"] for row in quickstart.problems()}
    fresh = [
        row for row in quickstart.generate(200, quickstart.TRAINED, seed=2) if row["question"] not in known
    ]
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
        print(*map(json.dumps, fresh[:100]), sep="\n", file=file, flush=True)
        steps, scores = train(arm, f"data.eval={file.name}", "steps=12", "eval.every=4", f"seed={SWEEP_SEED}")
    means = [score["mean"] for score in scores[1:]]
    reward = fmean(step["reward"] for step in steps[-4:])
    print(
        f"{arm:16} at steps 4, 8, 12: {means}, mean {fmean(means):.3f}; last rewards {reward:.2f}", flush=True
    )


def race(arm: str, seed: int) -> None:
    steps, scores = train(arm, f"steps={MOST_STEPS}", "eval.every=2", f"eval.stop_at={GOAL}", f"seed={seed}")
    outcome = "reached" if scores[-1]["mean"] >= GOAL else "did NOT reach"
    seconds, stepping = (sum(step[key] for step in steps) for key in ("seconds", "seconds_optimizer"))
    print(
        f"{arm:16} seed {seed}: {outcome} {GOAL} in {len(steps)} steps and {seconds:.0f} s, of which "
        f"{stepping:.1f} s in the optimizer; scores {[score['mean'] for score in scores]}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["sweep", "race"])
    parser.add_argument("arms", nargs="+")
    options = parser.parse_args()
    if options.what == "sweep":
        for arm in options.arms:
            sweep(arm)
    else:
        for seed in RACE_SEEDS:
            for arm in options.arms:
                race(arm, seed)


if __name__ == "__main__":
    main()
