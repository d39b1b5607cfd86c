"""Two tasks in one mix, against one after the other, for the same number of steps. The model is granite.

python mixing.py    tests with 3 seeds. It takes each task's best learning rate from step_size.py
"""

from statistics import fmean

from runs import MODELS, TEST_SEEDS, TUNING_SEED, Curves, train
from step_size import best_rate, task_for

NAMES = ("calculator", "routing")
STEPS_FOR_EACH = 6


def entries(seed: int, trained: tuple[str, ...]) -> list[dict]:
    """An entry with a weight of 0 is only evaluated."""
    return [
        {"name": name, "weight": int(name in trained), **task_for("granite", name, seed)} for name in NAMES
    ]


def mixed(rate: float, seed: int = TUNING_SEED) -> Curves:
    settings = {"steps": 2 * STEPS_FOR_EACH, "optimizer": {"lr": rate}, "mix": entries(seed, NAMES)}
    return train(f"mixing mixed {rate} {seed}", {"model": MODELS["granite"], "seed": seed}, settings)


def in_turn(seed: int) -> Curves:
    stages = [
        {
            "steps": STEPS_FOR_EACH,
            "optimizer": {"lr": best_rate("granite", name)},
            "mix": entries(seed, (name,)),
        }
        for name in NAMES
    ]
    return train(f"mixing in turn {seed}", {"model": MODELS["granite"], "seed": seed, "stages": stages})


def mixed_rate() -> float:
    """Both tasks share one rate in a mix, and this is the lower of their own."""
    return min(best_rate("granite", name) for name in NAMES)


if __name__ == "__main__":
    arms = {
        "mixed": [mixed(mixed_rate(), seed) for seed in TEST_SEEDS],
        "in turn": list(map(in_turn, TEST_SEEDS)),
    }
    for arm, by_seed in arms.items():
        print(f"{arm}: {fmean(one.spent('seconds', len(one.steps)) for one in by_seed):.0f} s of steps")
        for name in NAMES:
            scores = [{step: round(score, 2) for step, score in one.scores(name).items()} for one in by_seed]
            print(f"  {name}, by seed and step: {scores}")
