"""Distillation into SmolLM2-135M, from a SmolLM2-360M that GRPO trained on the task, against GRPO itself.

python distillation.py    trains the teacher, tunes both methods on validation tasks, and tests with 3 seeds
"""

from statistics import fmean

from runs import MODELS, RESULTS, TEST_SEEDS, TUNING_SEED, Curves, train
from tasks import calculator

# GRPO has the tuned settings of `quickstart.1.toml`. Both methods get about the same time.
GRPO = {
    "steps": 12,
    "algorithm": {"name": "dapo", "entropy": 0.05},
    "rollout": {"prompts": 12, "group_size": 6},
    "eval": {"every": 2},
}
DISTILL = {
    "steps": 16,
    "algorithm": {"name": "distill", "teacher": str(RESULTS / "teacher"), "reward_weight": 0},
    "rollout": {"prompts": 16, "group_size": 1},
    "eval": {"every": 2},
}
METHODS = {"grpo": GRPO, "distill": DISTILL}
# Each is a learning rate and a number of mini-batches.
CANDIDATES = {
    "grpo": [(3e-4, 1), (6e-4, 1), (1.2e-3, 1), (3e-4, 3)],
    "distill": [(6e-4, 1), (1.2e-3, 1), (2.4e-3, 1), (4e-4, 4)],
}
GOALS = (0.8, 0.9)


def teacher() -> Curves:
    settings = {"model": MODELS["smol360"], "steps": 16, "seed": TUNING_SEED, "eval": {"every": 0}}
    return train("teacher", calculator("validation"), GRPO, settings, {"optimizer": {"lr": 6e-4}}, keep=True)


def run(method: str, rate: float, minibatches: int, seed: int = TUNING_SEED) -> Curves:
    recipe = calculator("validation" if seed == TUNING_SEED else "test")
    settings = {
        "model": MODELS["smol"],
        "seed": seed,
        "algorithm": {"minibatches": minibatches},
        "optimizer": {"lr": rate},
        "update": {"measure_kl": False},
        "eval": {} if seed == TUNING_SEED else {"stop_at": GOALS[-1]},
    }
    return train(f"distillation {method} {rate} {minibatches} {seed}", recipe, METHODS[method], settings)


def best(method: str) -> tuple[float, int]:
    return max(CANDIDATES[method], key=lambda candidate: fmean(run(method, *candidate).scores().values()))


if __name__ == "__main__":
    taught = teacher()
    print(f"teacher: {taught.last_score:.2f} after {taught.spent('seconds', len(taught.steps)):.0f} s")
    for method in METHODS:
        candidate = best(method)
        by_seed = [run(method, *candidate, seed) for seed in TEST_SEEDS]
        print(f"{method} with {candidate}: last scores", [round(one.last_score, 2) for one in by_seed])
        for goal in GOALS:
            print(f"  seconds to {goal}, by seed:", [one.cost_of(goal, "seconds") for one in by_seed])
