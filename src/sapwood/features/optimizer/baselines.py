"""Builds problems, and trains them with Adam, AdamW and SGD as baselines.

The baselines get the same batches as the agent, and stop at the same threshold.
"""

from collections.abc import Sequence
from functools import lru_cache

from sapwood.features.optimizer.inner import Problem, Rule, Trajectory, adam, descend, train
from sapwood.features.optimizer.sinusoid import Sinusoid
from sapwood.features.optimizer.tasks import MAX_STEPS, LanguageSpec, SinusoidSpec, Spec
from sapwood.features.optimizer.text import read_text

_STEPS_TO_THRESHOLD = 60

RULES: dict[str, Rule] = {"Adam": adam, "SGD with momentum": descend, "AdamW": adam}
# benchmarks/optimizer.py tuned these on the training tasks. Adam keeps its usual betas, and AdamW does not.
# Each tuple is a row of settings for the baseline's rule, `adam` or `descend`.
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
    """Builds the problem for a task and a seed. `text` is the path of the text that language tasks read."""
    if isinstance(spec, SinusoidSpec):
        return Sinusoid(spec, seed)
    # The import is late because only this family needs torch.
    from sapwood.features.optimizer.language import LanguageProblem

    if spec.threshold is None:
        spec = spec.model_copy(update={"threshold": _threshold(spec, text)})
    return LanguageProblem(spec, seed, read_text(text))


@lru_cache(maxsize=1024)
def _threshold(spec: LanguageSpec, text: str | None) -> float:
    """Returns the loss that counts as solving a language task: the best that AdamW reaches in 60 steps.

    No fixed number suits every text. AdamW runs from a seed of its own.
    """
    unsolvable = pose(spec.model_copy(update={"threshold": 0.0}), 2**32, text)
    (trajectory,) = run_baseline("AdamW", [unsolvable], _STEPS_TO_THRESHOLD)
    return max(round(min(trajectory.losses), 3), 0.001)


def run_baseline(name: str, problems: Sequence[Problem], steps: int = MAX_STEPS) -> list[Trajectory]:
    """Trains problems of one family with the named baseline, at its tuned settings."""
    return train(problems, RULES[name], lambda _: SETTINGS[problems[0].family][name], steps)


def rounded(values: Sequence[float]) -> list[float]:
    """Rounds values to four significant digits, since a run folder holds millions of them."""
    return [float(f"{value:.4g}") for value in values]


@lru_cache(maxsize=1024)
def baseline_curves(spec: Spec, seed: int, text: str | None) -> dict[str, list[float]]:
    """Returns each baseline's validation losses on one problem, by the baseline's name."""
    problems = [pose(spec, seed, text)]
    return {name: rounded(run_baseline(name, problems)[0].losses) for name in RULES}
