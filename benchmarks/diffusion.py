"""The recipe `diffusion` beside its controls: python benchmarks/diffusion.py

The controls start where the first RL stage did. The supervised one stops after as many seconds. The others
fill three positions in each pass, with each likelihood. "False" is read by a parser of the generator's
sentences, not by the reward. Finished runs in --out are reused.
"""

import argparse
import json
import re
import time
from pathlib import Path
from statistics import fmean

from search import StopAt, command, lines

import sapwood
from sapwood.config.reading import read_recipe
from sapwood.recipes import diffusion

PARTS = ("coverage", "unsupported")
MARKS_OF_WORDINGS = (("now", "today"), ("often", "well"))
THREE_AT_ONCE = {"steps": 10}


def is_false(reply, triples):
    true = {wording.format(s, o) for s, r, o in triples for wording in diffusion.RELATIONS[r][1]}
    return any(sentence.strip() not in true for sentence in re.findall(r"[^.]+\.?", reply.strip()))


def mixing(replies):
    """Returns how often "lives in" and "plays" take the rarer of their two wordings: from 0 to a half."""
    counts = [[" ".join(replies).count(f" {word}") for word in pair] for pair in MARKS_OF_WORDINGS]
    return sum(map(min, counts)) / max(sum(map(sum, counts)), 1)


def show(name, run, stage, which=-1):
    score = [line for line in lines(run, "evals.jsonl") if line["stage"] == stage][which]
    file = run / f"episodes/eval-{score['step']:06}-held_out.jsonl"
    replies = [json.loads(line)["turns"][0]["action"]["content"] for line in file.read_text().splitlines()]
    rows = list(diffusion.held_out())
    steps = [line for line in lines(run, "metrics.jsonl") if line["stage"] == stage] * (which == -1)
    cells = [score["mean"], *(score["parts"][f"grounding/{part}"] for part in PARTS)]
    cells.append(fmean(is_false(reply, row["triples"]) for reply, row in zip(replies, rows, strict=True)))
    cells.append(mixing(replies))
    cost = f"{len(steps)} steps, {sum(line['seconds'] for line in steps):.0f} s"
    print(f"| {name} |", " | ".join(f"{cell:.3f}" for cell in cells), f"| {cost} |", replies[:3], flush=True)


def measure(out, seed):
    started = time.perf_counter()
    run = sapwood.train("diffusion", out=out / "recipe", seed=seed).path
    print(f"seed {seed}: {time.perf_counter() - started:.0f} s")
    show("After the warm start", run, 1, 0)
    show("After RL", run, 1)
    show("After RL in order of confidence", run, 2)
    start = lines(run, "stages.jsonl")[0]["step"]
    if not (out / "start").exists():
        command("export", run, out / "start", "--checkpoint", start)
    seconds = sum(line["seconds"] for line in lines(run, "metrics.jsonl") if line["stage"] == 1)
    warm, rl, _ = read_recipe("diffusion").stages
    controls = {
        "supervised": warm
        | {"steps": 10_000, "optimizer": {"lr": 1e-3}, "callbacks": [StopAt("seconds", seconds)]},
        "exact": rl | {"diffusion": THREE_AT_ONCE},
        "one_pass": rl | {"diffusion": THREE_AT_ONCE | {"likelihood": "one_pass", "scored_steps": None}},
    }
    for name, stage in controls.items():
        own = {"out": out / name, "model": out / "start", "stages": [stage], "seed": seed + 100}
        show(name, sapwood.train("diffusion", **own).path, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/diffusion-benchmark"))
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    for seed in range(options.seeds):
        measure(options.out.absolute() / f"seed-{seed}", seed)


if __name__ == "__main__":
    main()
