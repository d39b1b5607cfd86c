"""The recipe `search` beside its controls: python benchmarks/search.py

The controls start where its last stage did, and are scored alike. Finished runs in --out are reused.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import sapwood
from sapwood.recipes import search
from sapwood.runs.intervals import student_interval
from sapwood.runs.terminal import number

SCORED = {"rewards": {"search": {"by": "type"}}}
COLUMNS = ("f1", "f1/one_hop", "f1/two_hop", "exact", "searches", "good_queries", "recall")


class StopAt(sapwood.Callback):
    def __init__(self, key, total):
        self.key, self.total = key, total

    def on_step_end(self, event):
        if sum(line[self.key] for line in lines(event.path, "metrics.jsonl")) >= self.total:
            event.stop_stage()


def lines(run, name):
    return [json.loads(line) for line in (run / name).read_text().splitlines()]


def seconds(run: Path, first_step: int = 0) -> float:
    return sum(line["seconds"] for line in lines(run, "metrics.jsonl")[first_step:])


def command(*words):
    words = [sys.executable, "-m", "sapwood", *map(str, words)]
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, timeout=3600).stdout


def show(name, score, start, steps=()):
    gains = [after - before for before, after in zip(start["rewards"], score["rewards"], strict=True)]
    low, high = student_interval(gains)
    change = f"{sum(gains) / len(gains):+.2f} ({number(low, 2)} to {number(high, 2)})"
    cells = [f"{score['mean']:.2f}", change]
    cells += [f"{score['parts'].get(f'search/{column}', 0):.2f}" for column in COLUMNS]
    cells += [f"{sum(line[key] for line in steps):,.0f}" for key in ("tokens_sampled", "seconds")]
    print("|", " | ".join([name, *cells]), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/search-benchmark"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--controls", nargs="*", default=["outcome", "supervised", "empty"])
    options = parser.parse_args()
    out, seed = options.out.absolute(), options.seed
    run = sapwood.train("search", out=out / "recipe", seed=seed).path
    scores = {line["step"]: line for line in lines(run, "evals.jsonl")}
    ends = [line["step"] for line in lines(run, "stages.jsonl")]
    metrics, start = lines(run, "metrics.jsonl"), scores[ends[1]]
    steps = metrics[ends[1] :]
    print("| | Reward | Against the start of RL |", " | ".join(COLUMNS), "| Tokens sampled | Seconds |")
    show("Untrained", scores[0], start)
    for stage, end in enumerate(ends):
        show(f"After stage {stage}", scores[end], start, [line for line in metrics if line["stage"] == stage])
    if not (out / "start").exists():
        command("export", run, out / "start", "--adapter", "--checkpoint", ends[1])
    controls = {
        "outcome": ("tokens_sampled", {"rewards": {"search": {"process": False}}, "optimizer": {"lr": 2e-4}}),
        "supervised": (
            "seconds",
            {"algorithm": {"name": "sft", "min_reward": 1.1}, "optimizer": {"lr": 1e-3}},
        ),
    }
    for name in options.controls:
        if name == "empty":
            emptied = ["env_options.corpus=none", f"env_options.retriever={search.__file__}:nothing"]
            show(name, json.loads(command("eval", run, "--json", *emptied)), start)
            continue
        key, stage = controls[name]
        stop = StopAt(key, sum(line[key] for line in steps))
        stage = {**stage, "steps": 10_000, "teacher": "none", "eval": SCORED, "callbacks": [stop]}
        lora = {"adapter": out / "start", "rank": None}
        path = sapwood.train("search", out=out / name, seed=seed + 1000, lora=lora, stages=[stage]).path
        show(name, lines(path, "evals.jsonl")[-1], start, lines(path, "metrics.jsonl"))


if __name__ == "__main__":
    main()
