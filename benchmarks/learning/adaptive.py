"""Adaptive against uniform sampling, on data of which most is too hard to give a signal.

python adaptive.py    tunes both on validation tasks, and then tests with 3 other seeds

Three in five training rows get a second step, which SmolLM2-135M all but never gets right. The held-out rows
have one step.
"""

import random
from statistics import fmean

from runs import MODELS, TEST_SEEDS, TUNING_SEED, Curves, train
from tasks import calculator

ARMS = {
    "uniform": {"steps": 20, "eval": {"every": 4}},
    "adaptive": {"steps": 12, "eval": {"every": 3}, "data": {"sampling": "adaptive"}},
}
RATES = {"uniform": [1.5e-4, 3e-4, 6e-4], "adaptive": [3e-4, 6e-4]}
GOAL = 0.8


def with_hard_rows(rows: list[dict]) -> list[dict]:
    draw = random.Random(0)

    def harder(row: dict) -> dict:
        factor = draw.randint(3, 19)
        question = f"{row['question'].removesuffix('?')}, times {factor}?"
        return {"question": question, "answer": str(float(row["answer"]) * factor)}

    return [harder(row) if draw.random() < 0.6 else row for row in rows]


def run(arm: str, rate: float, seed: int = TUNING_SEED, entropy: float = 0) -> Curves:
    recipe = calculator("validation" if seed == TUNING_SEED else "test")
    recipe["data"]["train"] = with_hard_rows(recipe["data"]["train"])
    settings = {
        "model": MODELS["smol"],
        "seed": seed,
        "algorithm": {"entropy": entropy},
        "optimizer": {"lr": rate},
        "eval": {} if seed == TUNING_SEED else {"stop_at": GOAL},
        "rollout": {"prompts": 8, "group_size": 8},
        "update": {"measure_kl": False},
    }
    return train(f"sampling {arm} {rate} {entropy} {seed}", recipe, ARMS[arm], settings)


def best_rate(arm: str) -> float:
    return max(RATES[arm], key=lambda rate: fmean(run(arm, rate).scores().values()))


if __name__ == "__main__":
    rate = best_rate("uniform")
    attempts = [("uniform", rate, 0), ("adaptive", best_rate("adaptive"), 0), ("adaptive", rate, 0)]
    for arm, lr, entropy in dict.fromkeys([*attempts, ("adaptive", rate, 0.05)]):
        by_seed = [run(arm, lr, seed, entropy) for seed in TEST_SEEDS]
        signal = fmean(step["signal"] for one in by_seed for step in one.steps)
        print(f"{arm} at {lr:g}, entropy {entropy}: signal {signal:.2f}")
        for metric in ("tokens_sampled", "seconds"):
            print(f"  {metric} to {GOAL}, by seed:", [one.cost_of(GOAL, metric) for one in by_seed])
