"""Makes problems, and trains them with the usual optimizers, on the same batches and to the same end."""

from collections.abc import Sequence
from functools import lru_cache

from sapwood.features.optimizer.inner import Problem, Rule, Trajectory, adam, descend, train
from sapwood.features.optimizer.sinusoid import Sinusoid
from sapwood.features.optimizer.tasks import MAX_STEPS, LanguageSpec, SinusoidSpec, Spec
from sapwood.features.optimizer.text import read_text

_STEPS_TO_THRESHOLD = 60

RULES: dict[str, Rule] = {"Adam": adam, "SGD with momentum": descend, "AdamW": adam}
# Tuned on the training tasks by benchmarks/optimizer.py. Adam keeps its usual betas, and AdamW does not.
SETTINGS = {
    "sinusoid": {
        "Adam": (0.0539, 0.9, 0.999, 0.0),
        "SGD with momentum": (0.108, 0.9076, 0.0, 0.0),
        "AdamW": (0.0828, 0.663, 0.773, 0.000981),
    },
    "slm": {
        "Adam": (0.0108, 0.9, 0.999, 0.0),
        "SGD with momentum": (0.235, 0.828, 0.0, 0.0),
        "AdamW": (0.0129, 0.689, 0.98, 0.00974),
    },
}


def pose(spec: Spec, seed: int, text: str | None = None) -> Problem:
    if isinstance(spec, SinusoidSpec):
        return Sinusoid(spec, seed)
    from sapwood.features.optimizer.language import Language  # only this family needs torch

    if spec.threshold is None:
        spec = spec.model_copy(update={"threshold": _threshold(spec, text)})
    return Language(spec, seed, read_text(text))


@lru_cache(maxsize=1024)
def _threshold(spec: LanguageSpec, text: str | None) -> float:
    """No one number suits every text, so it is what AdamW reaches on this task, from a seed of its own."""
    endless = pose(spec.model_copy(update={"threshold": 0.0}), 2**32, text)
    return max(round(min(run_baseline("AdamW", [endless], _STEPS_TO_THRESHOLD)[0].losses), 3), 0.001)


def run_baseline(name: str, problems: Sequence[Problem], steps: int = MAX_STEPS) -> list[Trajectory]:
    return train(problems, RULES[name], lambda _: SETTINGS[problems[0].family][name], steps)


def rounded(values: Sequence[float]) -> list[float]:
    """For the run folder, which holds millions of them."""
    return [float(f"{value:.4g}") for value in values]


@lru_cache(maxsize=1024)
def baseline_curves(spec: Spec, seed: int, text: str | None) -> dict[str, list[float]]:
    problems = [pose(spec, seed, text)]
    return {name: rounded(run_baseline(name, problems)[0].losses) for name in RULES}
