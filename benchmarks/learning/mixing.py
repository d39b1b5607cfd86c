"""Two tasks in one mix, against one after the other, for the same number of steps.

python mixing.py [smol|granite]    tests with 3 seeds, at each task's best learning rate from step_size.py
"""

import sys
from statistics import fmean

from runs import MODELS, TEST_SEEDS, Curves, train
from step_size import best_rate, task_for

PAIRS = {"smol": ("calculator", "xquad"), "granite": ("calculator", "routing")}
STEPS_FOR_EACH = 6


def entries(model: str, seed: int, trained: tuple[str, ...]) -> list[dict]:
    """An entry with a weight of 0 is only evaluated."""
    return [
        {"name": name, "weight": int(name in trained), **task_for(model, name, seed)} for name in PAIRS[model]
    ]


def mixed(model: str, seed: int) -> Curves:
    """Both tasks share one rate in a mix, which is the lower of their own."""
    settings = {
        "steps": 2 * STEPS_FOR_EACH,
        "optimizer": {"lr": min(best_rate(model, name) for name in PAIRS[model])},
        "mix": entries(model, seed, PAIRS[model]),
    }
    return train(f"mixing {model} mixed {seed}", {"model": MODELS[model], "seed": seed}, settings)


def in_turn(model: str, seed: int) -> Curves:
    stages = [
        {
            "steps": STEPS_FOR_EACH,
            "optimizer": {"lr": best_rate(model, name)},
            "mix": entries(model, seed, (name,)),
        }
        for name in PAIRS[model]
    ]
    return train(f"mixing {model} in turn {seed}", {"model": MODELS[model], "seed": seed, "stages": stages})


if __name__ == "__main__":
    model = sys.argv[1] if sys.argv[1:] else "smol"
    for arm in (mixed, in_turn):
        by_seed = [arm(model, seed) for seed in TEST_SEEDS]
        print(
            f"{arm.__name__}: {fmean(one.spent('seconds', len(one.steps)) for one in by_seed):.0f} s of steps"
        )
        for name in PAIRS[model]:
            scores = [{step: round(score, 2) for step, score in one.scores(name).items()} for one in by_seed]
            print(f"  {name}, by seed and step: {scores}")
