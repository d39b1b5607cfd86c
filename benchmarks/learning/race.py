"""Minutes to the same held-out score, for TRL's GRPOTrainer and for Sapwood. Run nothing beside it.

python race.py [PICTURE [TASK]...]    tunes on validation tasks, tests with 3 other seeds, and draws curves

TRL and "Sapwood, same algorithm" make the same update, so one sweep of the learning rate serves both. A run's
time is that of its steps, without start-up and evaluation.
"""

import json
import math
import sys
from pathlib import Path
from statistics import fmean

from runs import COMMON, MODELS, TEST_SEEDS, TUNING_SEED, Curves, cached, merged, train
from tasks import calculator, whole_passages
from trl_runs import train_with_trl

from sapwood.recipes import quickstart
from sapwood.rewards.qa import gold_answers, token_f1

TASKS = {"quickstart": calculator, "XQuAD": whole_passages}
GOALS = {"quickstart": 0.8, "XQuAD": 0.4}
EVALUATE_EVERY = {"quickstart": 1, "XQuAD": 2}
TUNING_SEEDS = {"quickstart": (TUNING_SEED, TUNING_SEED + 1, TUNING_SEED + 2), "XQuAD": (TUNING_SEED,)}
MOST_STEPS = {"validation": 16, "test": 40}
SCORES = {
    "quickstart": quickstart.right_call,
    "XQuAD": lambda reply, answer: max(token_f1(reply, gold) for gold in gold_answers(answer)),
}
SHARED = {
    "model": MODELS["smol"],
    "precision": "float32",
    "algorithm": {"name": "dapo"},
    "rollout": {"temperature": 0.7, "stop": []},  # TRL has no stop strings.
    "update": {"measure_kl": False},
}
SAME = [{"optimizer": {"lr": rate}} for rate in (5e-4, 1e-3, 2e-3)]
BEST = [
    {"optimizer": {"name": "muon", "lr": 3e-3}, "algorithm": {"name": "maxrl"}},
    {"optimizer": {"name": "muon", "lr": 6e-3}, "algorithm": {"name": "maxrl"}},
    {"optimizer": {"name": "muon", "lr": 3e-3}, "algorithm": {"name": "maxrl", "minibatches": 4}},
]
ARMS = {"TRL": SAME, "Sapwood, same algorithm": SAME, "Sapwood at its best": SAME + BEST}


def run(task: str, settings: dict, seed: int, with_trl: bool = False) -> Curves:
    split = "test" if seed in TEST_SEEDS else "validation"
    rows = TASKS[task](split)
    evaluation = {"every": EVALUATE_EVERY[task], "stop_at": GOALS[task]}
    recipe = merged(rows, SHARED, settings, {"seed": seed, "steps": MOST_STEPS[split], "eval": evaluation})
    name = f"race {task} {json.dumps(settings)} {seed}"
    if with_trl:
        return cached(f"{name} trl", lambda: train_with_trl(merged(COMMON, recipe), SCORES[task]))
    return train(name, recipe)


def minutes_to_goal(task: str, curves: Curves) -> float:
    return (curves.cost_of(GOALS[task], "seconds") or math.inf) / 60


def tuned(task: str, candidates: list[dict]) -> dict:
    metric = None if candidates is SAME else "seconds"  # Steps that cost the same are simply counted.

    def cost(settings: dict) -> float:
        total = 0.0
        for seed in TUNING_SEEDS[task]:
            if total < math.inf:  # A setting that has missed the goal once is out.
                total += run(task, settings, seed).cost_of(GOALS[task], metric) or math.inf
        return total

    return min(candidates, key=cost)


def race(task: str) -> dict[str, list[Curves]]:
    results = {}
    for arm, candidates in ARMS.items():
        best = tuned(task, candidates)
        results[arm] = [run(task, best, seed, with_trl=arm == "TRL") for seed in TEST_SEEDS]
        minutes = [minutes_to_goal(task, curves) for curves in results[arm]]
        print(
            f"{task}, {arm}, {best}: {fmean(minutes):.2f} minutes; by seed",
            [round(one, 2) for one in minutes],
        )
    return results


def draw(results: dict[str, dict[str, list[Curves]]], picture: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3 + 4 * len(results), 3.4), layout="constrained")
    for axes, (task, by_arm) in zip(
        figure.subplots(1, len(results), squeeze=False)[0], results.items(), strict=True
    ):
        for (arm, by_seed), colour in zip(by_arm.items(), ("#777777", "#0072b2", "#009e73"), strict=True):
            for curves in by_seed:
                minutes = [curves.spent("seconds", step) / 60 for step in curves.scores()]
                (line,) = axes.plot(minutes, list(curves.scores().values()), ".-", color=colour)
            line.set_label(arm)
        axes.axhline(GOALS[task], color="black", linestyle=":", linewidth=1)
        axes.set(title=f"{task}, a line for each seed", xlabel="Minutes of training", ylabel="Held-out score")
    axes.legend(loc="lower right")
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    picture, *tasks = sys.argv[1:] or ["race.png"]
    draw({task: race(task) for task in tasks or TASKS}, Path(picture))
