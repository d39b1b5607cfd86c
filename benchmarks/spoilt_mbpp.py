"""The recipe `repair` on spoilt MBPP: python benchmarks/spoilt_mbpp.py [muon] [adamw] [ahead]

Run it in the folder with the files of examples/mbpp/spoil.py. Finished runs there are reused.

Each optimizer's learning rate is the one with the lowest loss in the second half of the warm start, on rows
that it has not yet trained on. RL takes a third of that rate, as in the recipe. `ahead` times further steps
of RL from Muon's model, so run nothing beside it.
"""

import sys
from pathlib import Path
from statistics import fmean

from scores import change, episodes
from search import command, lines, seconds

import sapwood
from sapwood.config.reading import read_recipe

RATES = {"muon": (3e-4, 1e-3, 3e-3), "adamw": (1e-4, 3e-4, 1e-3)}
DATA = {"train": "spoilt_train.jsonl", "eval_fraction": 0}
TEST = ("data.train=spoilt_train.jsonl", "data.eval=spoilt_test.jsonl", "data.eval_limit=200")
WARM, RL = read_recipe("repair").stages


def train(name: str, optimizer: str, stages: list[dict], seed: int, **settings: object) -> Path:
    settings |= {"optimizer": {"name": optimizer}, "update": {"measure_kl": False}}
    return sapwood.train("repair", out=f"runs/{name}", data=DATA, stages=stages, seed=seed, **settings).path


def tuned_rate(optimizer: str) -> float:
    losses = {}
    for rate in RATES[optimizer]:
        run = train(f"{optimizer}-{rate}", optimizer, [WARM | {"optimizer": {"lr": rate}}], seed=100)
        losses[rate] = fmean(line["loss"] for line in lines(run, "metrics.jsonl")[WARM["steps"] // 2 :])
    print(f"{optimizer}: losses {losses}", flush=True)
    return min(losses, key=losses.get)


def mended(target: Path | str, name: str, *arguments: object) -> list[float]:
    return [episode["reward"] for episode in episodes(target, Path("scores", name), *TEST, *arguments)]


def learn(optimizer: str) -> None:
    rate = tuned_rate(optimizer)
    stages = [WARM | {"optimizer": {"lr": rate}}, RL | {"optimizer": {"lr": rate / 3}}]
    run = train(optimizer, optimizer, stages, seed=2)
    before, after = mended("repair", "untrained"), mended(run, optimizer)
    print(f"{optimizer}: {fmean(before):.3f} to {fmean(after):.3f}, {change(before, after)}", end=", ")
    print(f"{seconds(run):.0f} s")
    if optimizer == "muon":
        warm = mended(run, "warm", "--checkpoint", WARM["steps"])
        print(f"After the warm start: {fmean(warm):.3f}. RL's own change: {change(warm, after)}")
    elif Path("scores/muon").exists():
        print(f"Against Muon: {change(mended('runs/muon', 'muon'), after)}")


def time_sampling_ahead() -> None:
    if not Path("adapter").exists():
        command("export", "runs/muon", "adapter", "--adapter")
    for staleness in (0, 1):
        stage = RL | {"rollout": RL["rollout"] | {"max_staleness": staleness}}
        run = train(f"staleness-{staleness}", "muon", [stage], 3, lora={"adapter": "adapter", "rank": None})
        keys = ("seconds", "seconds_sampling", "seconds_rewards", "seconds_update", "tokens_sampled")
        totals = {key: round(sum(line[key] for line in lines(run, "metrics.jsonl")), 1) for key in keys}
        print(f"max_staleness = {staleness}: {totals}", flush=True)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["muon", "adamw", "ahead"]:
        time_sampling_ahead() if part == "ahead" else learn(part)
