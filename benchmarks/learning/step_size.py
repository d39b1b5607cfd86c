"""The self-adjusting step, with one setting, against each model's and task's best fixed learning rate.

python step_size.py [MODEL[:TASK] ...]    tunes on validation tasks, and then tests with 3 other seeds
"""

import sys
from statistics import fmean

from runs import MODELS, TEST_SEEDS, TUNING_SEED, Curves, mean_curve, train
from tasks import TASKS

UPDATE_KL = 0.4
RATES = {"smol": [2e-4, 4e-4, 8e-4], "granite": [1.25e-5, 2.5e-5, 5e-5]}
STEPS = {"smol": 12, "granite": 9}


def task_for(model: str, task: str, seed: int) -> dict:
    recipe = TASKS[task]("validation" if seed == TUNING_SEED else "test")
    if (model, task) == ("granite", "calculator"):  # With the example, it has nothing left to learn.
        system = "Write one calculator call that solves the problem, such as calc(9 - 4)."
        recipe["data"] |= {"examples": [], "system": system}
    return recipe


def run(model: str, task: str, optimizer: dict, seed: int = TUNING_SEED) -> Curves:
    recipe = task_for(model, task, seed)
    settings = {"model": MODELS[model], "steps": STEPS[model], "optimizer": optimizer, "eval": {"every": 3}}
    return train(f"step {model} {task} {optimizer} {seed}", recipe, settings, {"seed": seed})


def best_rate(model: str, task: str) -> float:
    """Returns the rate with the best mean validation score. The grid grows while that is at its edge."""
    rates = list(RATES[model])
    while True:
        best = max(rates, key=lambda rate: fmean(run(model, task, {"lr": rate}).scores().values()))
        if min(rates) < best < max(rates):
            return best
        rates.append(best / 2 if best == min(rates) else best * 2)


def compare(model: str, task: str) -> None:
    rate = best_rate(model, task)
    arms = {f"lr {rate:g}": {"lr": rate}, f"update_kl {UPDATE_KL}": {"update_kl": UPDATE_KL}}
    runs = {name: [run(model, task, arm, seed) for seed in TEST_SEEDS] for name, arm in arms.items()}
    fixed = list(mean_curve(runs[f"lr {rate:g}"]).scores().values())
    goal = fixed[0] + 0.8 * (max(fixed) - fixed[0])
    for name, by_seed in runs.items():
        curve = mean_curve(by_seed)
        steps = curve.cost_of(goal)
        print(
            f"{model} {task}, {name}: {goal:.2f} after {steps and round(steps, 1)} steps;",
            f"mean curve {[round(score, 2) for score in curve.scores().values()]};",
            f"last scores {[round(one.last_score, 2) for one in by_seed]};",
            f"{curve.spent('seconds', STEPS[model]) / STEPS[model]:.1f} s a step",
        )


if __name__ == "__main__":
    for model, _, task in (arm.partition(":") for arm in sys.argv[1:] or RATES):
        for name in [task] if task else TASKS:
            compare(model, name)
