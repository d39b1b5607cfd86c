"""How a run ended: `summary.json`, the last words in the terminal, and the model card."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from sapwood.data.tasks import DataConfig
from sapwood.protocols import Metrics
from sapwood.runs.journal import MAIN_SET, of_stage
from sapwood.runs.records import student_interval
from sapwood.runs.terminal import describe_score, number
from sapwood.utils.text import redact

_LOADERS = {
    "memory": "`sapwood.MemoryChat` loads it; transformers alone leaves out its memory.",
    "diffusion": "`sapwood.DiffusionModel` generates from it; transformers loads it as a masked model.",
}
_MEASURES = {
    ("sft", "logprob"): "log-probability of a token",
    ("dpo", "chosen", "rejected"): "log-probability of chosen, less rejected",
}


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


def first_and_last(scores: Sequence[Metrics], start: int, end: int) -> tuple[Metrics | None, Metrics | None]:
    """Two stages may have a score at one step. The start's is the first stage's, with its latest rewards."""
    early = [score for score in scores if score["step"] == start]
    early = [score for score in early if score.get("stage") == early[0].get("stage")]
    late = [score for score in scores if score["step"] == end]
    return early[-1] if early else None, late[-1] if late else None


def _compare(scores: Sequence[Metrics], start: int, step: int) -> Metrics:
    first, last = first_and_last(scores, start, step)
    result: Metrics = {}
    for when, score in (("before", first), ("after", last)):
        result[when] = score and score["mean"]
        result[f"{when}_interval"] = score and [score["low"], score["high"]]
    result["change"] = result["change_interval"] = None
    if first and last and first["basis"] == last["basis"]:
        pairs = zip(first["rewards"], last["rewards"], strict=True)
        if gains := [after - before for before, after in pairs if before is not None and after is not None]:
            result |= {"change": fmean(gains), "change_interval": list(student_interval(gains))}
    return result


def _span(status: str, evals: Sequence[Metrics], start: int, step: int) -> Metrics:
    names = dict.fromkeys([MAIN_SET, *(score["set"] for score in evals)])
    sets = {name: _compare([score for score in evals if score["set"] == name], start, step) for name in names}
    return {"status": status, "steps": step - start, "eval": sets.pop(MAIN_SET), "extra_eval": sets}


def summarise(
    status: str,
    reason: str | None,
    step: int,
    evals: Sequence[Metrics],
    spent: Mapping[str, float],
    ends: Sequence[Metrics] = (),
    names: Sequence[str | None] = (None,),
) -> Metrics:
    """`ends` are those of the stages that are over, and `names` are those of all."""
    stages, start = [], 0
    for index, (name, end) in enumerate(zip(names, [*ends, None], strict=False)):
        own = _span(
            "finished" if end else status, of_stage(evals, index), start, end["step"] if end else step
        )
        stages.append({"name": name, **own, "stopped_by": end and end["stopped_by"]})
        start += own["steps"]
    whole = _span(status, evals, 0, step)
    return {**whole, "reason": reason and redact(reason), "spent": dict(spent), "stages": stages}


def results(summary: Mapping[str, Any], evals: Sequence[Metrics]) -> list[str]:
    lines, start = [], 0
    for index, stage in enumerate(summary["stages"]):
        if len(summary["stages"]) > 1:
            lines.append(f"Stage {stage['name'] or index}, {stage['steps']} steps:")
        lines += _results(stage, of_stage(evals, index), start, start + stage["steps"])
        start += stage["steps"]
    return lines


def _results(stage: Mapping[str, Any], evals: Sequence[Metrics], start: int, end: int) -> Iterator[str]:
    for name, compared in {MAIN_SET: stage["eval"], **stage["extra_eval"]}.items():
        at = {score["step"]: score for score in evals if score["set"] == name}
        for when, step in (("before", start), ("after", end)):
            if step in at:
                yield f"{name} {when + ':':7} {describe_score(at[step])}"
        if compared["change"] is not None:
            low, high = compared["change_interval"]
            noise = "; this could be noise" if low is None or low <= 0 <= high else ""
            bounds = f"95% interval {number(low)} to {number(high)}{noise}"
            yield f"{name} change: {compared['change']:+.3f} ({bounds})"
        elif len({at[step]["basis"] for step in (start, end) if step in at}) > 1:
            yield f"{name} change: unknown, since its tasks or rewards were changed during the run"
        first, last = (at.get(step, {}).get("parts", {}) for step in (start, end))
        for part in last if name == MAIN_SET and len(last) > 1 else ():
            yield f"  {part}: {number(first.get(part))} before, {number(last[part])} after"


def _prompt(data: DataConfig) -> list[str]:
    if not (messages := data.opening):
        return []
    lines = (f"    {json.dumps(message, ensure_ascii=False)}" for message in messages)
    return ["## Prompt", "", "In training, these messages came before each task:", "", *lines, ""]


def model_card(
    manifest: Mapping[str, Any],
    data: DataConfig,
    step: int,
    evals: Sequence[Metrics],
    usage: Sequence[str],
    adapter: bool = False,
) -> str:
    base = manifest["model"]["name"]
    names = manifest.get("algorithms") or [manifest["settings"]["algorithm"]["name"]]
    algorithms = ", then ".join(f"`{name}`" for name in names)
    is_control = manifest["model"].get("policy") == "control"
    on_hub = not is_control and not Path(base).is_absolute()
    library = "sapwood" if is_control else "peft" if adapter else "transformers"
    note = "`sapwood.LearnedOptimizer` loads it." if is_control else "The base model's licence applies."
    if (kind := manifest["model"].get("policy")) in _LOADERS and not adapter:
        library, note = "sapwood", f"{_LOADERS[kind]} {note}"
    rows = []
    for stage, algorithm in enumerate(names):
        scores = [score for score in of_stage(evals, stage) if score["step"] <= step]
        for score in scores:
            if score["step"] in (scores[0]["step"], step if stage == len(names) - 1 else scores[-1]["step"]):
                measure = _MEASURES.get((algorithm, *score["parts"]), "reward, greedy")
                rows.append(
                    f"| {score['set']} | {stage} | {score['step']} | {measure} | {describe_score(score)} |"
                )
    hashes = {"model": manifest["model"]["sha256"]}
    hashes |= {
        f"{kind}: {name}": digest
        for kind in ("data", "rewards", "env")
        for name, digest in manifest[kind].items()
    }
    return "\n".join(
        [
            "---",
            f"library_name: {library}",
            *([f"base_model: {base}"] if on_hub else []),
            f"tags: [sapwood, {'sft' if set(names) == {'sft'} else 'reinforcement-learning'}]",
            "---",
            f"# {'A controller' if is_control else Path(base).name}, trained with Sapwood",
            "",
            f"{step} steps of {algorithms}, "
            f"with seed {manifest['settings']['seed']}, "
            f"on Sapwood {manifest['versions']['sapwood']}. {note}",
            "",
            *_prompt(data),
            *usage,
            "## Held-out scores",
            "",
            *(
                ["| Set | Stage | Step | Measure | Mean |", "|---|---|---|---|---|", *rows]
                if rows
                else ["It was not evaluated."]
            ),
            "",
            "## SHA-256 of what it was made from",
            "",
            *(f"- {name}: `{digest}`" for name, digest in hashes.items()),
            "",
        ]
    )
