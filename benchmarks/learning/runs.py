"""Trains one arm of a comparison. Its curves are kept in $RESULTS, so a comparison can be continued."""

import contextlib
import json
import os
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import sapwood

RESULTS = Path(os.environ.get("RESULTS", "learning-results"))
MODELS = {
    "smol": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smol360": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "granite": "ibm-granite/granite-4.0-350m",
}
TUNING_SEED, TEST_SEEDS = 100, (1, 2, 3)
COMMON = {"rollout": {"prompts": 8, "group_size": 6}, "lora": {"rank": 8}}


@dataclass(frozen=True)
class Curves:
    steps: list[dict]  # The lines of metrics.jsonl.
    evals: list[dict]  # The lines of evals.jsonl.

    def scores(self, name: str = "held_out") -> dict[int, float]:
        return {line["step"]: line["mean"] for line in self.evals if line["set"] == name}

    @property
    def last_score(self) -> float:
        return list(self.scores().values())[-1]

    def spent(self, metric: str | None, step: int) -> float:
        """Returns the sum of a metric over the first steps, or with None their number."""
        return sum(line[metric] for line in self.steps[:step]) if metric else step

    def cost_of(self, goal: float, metric: str | None = None) -> float | None:
        """Returns what was spent until the held-out score first reached the goal, between two evaluations."""
        last_cost, last_score = 0.0, 0.0
        for step, score in self.scores().items():
            cost = self.spent(metric, step)
            if score >= goal:
                return last_cost + (cost - last_cost) * (goal - last_score) / (score - last_score)
            last_cost, last_score = cost, score
        return None


def mean_curve(runs: Sequence[Curves]) -> Curves:
    """Returns the mean over runs of their scores, seconds and sampled tokens."""

    def means(by_run: list[list[dict]], keys: list[str]) -> list[dict]:
        return [
            lines[0] | {key: fmean(line[key] for line in lines) for key in keys}
            for lines in zip(*by_run, strict=True)
        ]

    steps = means([run.steps for run in runs], ["seconds", "tokens_sampled", "signal"])
    return Curves(steps, means([run.evals for run in runs], ["mean"]))


class _SkipExport(sapwood.Callback):
    """Ends a run after its last evaluation, since the export takes as long as several steps."""

    def __init__(self, last_stage: int) -> None:
        self._last_stage = last_stage

    def on_stage_end(self, event) -> None:
        if event.stage == self._last_stage:
            raise SystemExit


def merged(*tables: Mapping) -> dict:
    """Joins recipes' settings, section by section."""
    result: dict = {}
    for table in tables:
        for key, value in table.items():
            result[key] = result.get(key, {}) | value if isinstance(value, dict) else value
    return result


def _path_of(name: str) -> Path:
    return RESULTS / (re.sub(r"[^\w.=-]+", "_", name) + ".json")


def cached(name: str, measure: Callable[[], dict]) -> Curves:
    """Returns the curves with this name, and measures them first if there are none yet."""
    path = _path_of(name)
    if not path.exists():
        RESULTS.mkdir(exist_ok=True)
        path.write_text(json.dumps(measure()))
    return Curves(**json.loads(path.read_text()))


def train(name: str, *settings: Mapping, keep: bool = False) -> Curves:
    """Returns the curves of a run with these settings. With `keep`, its folder stays in $RESULTS."""

    def measure() -> dict:
        with tempfile.TemporaryDirectory() as scratch:
            out = _path_of(name).with_suffix("") if keep else Path(scratch, "run")
            recipe = merged(COMMON, *settings)
            callbacks = [] if keep else [_SkipExport(len(recipe.get("stages", [None])) - 1)]
            with contextlib.suppress(SystemExit):
                sapwood.train(**recipe, out=str(out), callbacks=callbacks)
            return {
                key: [json.loads(line) for line in (out / file).read_text().splitlines()]
                for key, file in (("steps", "metrics.jsonl"), ("evals", "evals.jsonl"))
            }

    return cached(name, measure)
