"""How a run ended: `summary.json`, the last words in the terminal, and the model card."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from sapwood.runs.journal import MAIN_SET
from sapwood.runs.records import student_interval
from sapwood.runs.terminal import describe_score, number
from sapwood.seams import Metrics
from sapwood.text import redact


@dataclass(frozen=True)
class Run:
    """A run that has ended."""

    path: Path
    summary: Mapping[str, Any]  # what summary.json holds

    @property
    def status(self) -> str:
        return self.summary["status"]

    @property
    def model_path(self) -> Path:
        return self.path / "model"


def _compare(scores: Sequence[Metrics], step: int) -> Metrics:
    at = {score["step"]: score for score in scores}
    result: Metrics = {}
    for when, score in (("before", at.get(0)), ("after", at.get(step))):
        result[when] = score and score["mean"]
        result[f"{when}_interval"] = score and [score["low"], score["high"]]
    result["change"] = result["change_interval"] = None
    if 0 in at and step in at and at[0]["basis"] == at[step]["basis"]:
        pairs = zip(at[0]["rewards"], at[step]["rewards"], strict=True)
        if gains := [after - before for before, after in pairs if before is not None and after is not None]:
            result |= {"change": fmean(gains), "change_interval": list(student_interval(gains))}
    return result


def summarise(
    status: str, reason: str | None, step: int, evals: Sequence[Metrics], spent: Mapping[str, float]
) -> Metrics:
    names = dict.fromkeys([MAIN_SET, *(score["set"] for score in evals)])
    sets = {name: _compare([score for score in evals if score["set"] == name], step) for name in names}
    stage = {"status": status, "steps": step, "eval": sets.pop(MAIN_SET), "extra_eval": sets}
    return {**stage, "reason": reason and redact(reason), "spent": dict(spent), "stages": [stage]}


def results(summary: Mapping[str, Any], evals: Sequence[Metrics]) -> list[str]:
    lines = []
    for name, compared in {MAIN_SET: summary["eval"], **summary["extra_eval"]}.items():
        at = {score["step"]: score for score in evals if score["set"] == name}
        for when, step in (("before", 0), ("after", summary["steps"])):
            if step in at:
                lines.append(f"{name} {when + ':':7} {describe_score(at[step])}")
        if compared["change"] is not None:
            low, high = compared["change_interval"]
            noise = "; this could be noise" if low is None or low <= 0 <= high else ""
            lines.append(
                f"{name} change: {compared['change']:+.3f} (95% interval {number(low)} to "
                f"{number(high)}{noise})"
            )
        elif len({at[step]["basis"] for step in (0, summary["steps"]) if step in at}) > 1:
            lines.append(f"{name} change: unknown, since its tasks or rewards were changed during the run")
    return lines


def model_card(
    manifest: Mapping[str, Any], step: int, evals: Sequence[Metrics], adapter: bool = False
) -> str:
    base = manifest["model"]["name"]
    on_hub = not Path(base).is_absolute()
    rows = [
        f"| {score['set']} | {score['step']} | {describe_score(score)} |"
        for score in evals
        if score["step"] in (0, step)
    ]
    hashes = {"model": manifest["model"]["sha256"]}
    hashes |= {
        f"{kind}: {name}": digest
        for kind in ("data", "rewards", "env")
        for name, digest in manifest[kind].items()
    }
    return "\n".join(
        [
            "---",
            f"library_name: {'peft' if adapter else 'transformers'}",
            *([f"base_model: {base}"] if on_hub else []),
            "tags: [sapwood, reinforcement-learning]",
            "---",
            f"# {Path(base).name}, trained with Sapwood",
            "",
            f"{step} steps of `{manifest['settings']['algorithm']['name']}`, "
            f"with seed {manifest['settings']['seed']}, "
            f"on Sapwood {manifest['versions']['sapwood']}. The base model's licence applies.",
            "",
            "## Held-out reward, greedy",
            "",
            *(["| Set | Step | Mean |", "|---|---|---|", *rows] if rows else ["It was not evaluated."]),
            "",
            "## SHA-256 of what it was made from",
            "",
            *(f"- {name}: `{digest}`" for name, digest in hashes.items()),
            "",
        ]
    )
