"""How a run ended: its `summary.json`, and the results that are printed at the end."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sapwood.protocols import Metrics
from sapwood.runs.intervals import paired_change
from sapwood.runs.journal import MAIN_SET, of_stage
from sapwood.runs.terminal import describe_interval, describe_score, number, score_details
from sapwood.utils.text import redact


@dataclass(frozen=True)
class Run:
    """A run that has ended, as `sapwood.train` returns it.

    Example:
        run = sapwood.train("quickstart")
        print(run.summary["eval"]["before"], run.summary["eval"]["after"])
        model = AutoModelForCausalLM.from_pretrained(run.model_path)
    """

    path: Path
    summary: Mapping[str, Any]  # What summary.json holds.

    @property
    def status(self) -> str:
        """Either "finished", or "budget" if a cap ended the run early."""
        return self.summary["status"]

    @property
    def model_path(self) -> Path:
        return self.path / "model"


def first_and_last(scores: Sequence[Metrics], start: int, end: int) -> tuple[Metrics | None, Metrics | None]:
    """Returns one held-out set's scores at the steps `start` and `end`.

    A step can have several: two stages share the step between them, and a resume may change the rewards.
    At the start this takes the earlier stage's latest score, and at the end the latest of all.
    """
    at_start = [score for score in scores if score["step"] == start]
    at_start = [score for score in at_start if score.get("stage") == at_start[0].get("stage")]
    at_end = [score for score in scores if score["step"] == end]
    return at_start[-1] if at_start else None, at_end[-1] if at_end else None


def _compare(scores: Sequence[Metrics], start: int, end: int) -> Metrics:
    """Returns one set's scores before and after, and the change, whose interval is paired by task."""
    first, last = first_and_last(scores, start, end)
    result: Metrics = {}
    for when, score in (("before", first), ("after", last)):
        result[when] = score["mean"] if score else None
        result[f"{when}_interval"] = [score["low"], score["high"]] if score else None
    result["change"] = result["change_interval"] = None
    if first and last and (change := paired_change(first, last)):
        result |= {"change": change.mean, "change_interval": [change.low, change.high]}
    return result


def _summarise_steps(status: str, evals: Sequence[Metrics], start: int, end: int) -> Metrics:
    names = dict.fromkeys([MAIN_SET, *(score["set"] for score in evals)])
    sets = {name: _compare([score for score in evals if score["set"] == name], start, end) for name in names}
    return {"status": status, "steps": end - start, "eval": sets.pop(MAIN_SET), "extra_eval": sets}


def summarise(
    status: str,
    reason: str | None,
    step: int,
    evals: Sequence[Metrics],
    spent: Mapping[str, float],
    ends: Sequence[Metrics] = (),
    names: Sequence[str | None] = (None,),
) -> Metrics:
    """Returns the summary. `ends` has a line for each stage that is over, and `names` names every stage."""
    stages, start = [], 0
    for index, (name, end) in enumerate(zip(names, [*ends, None], strict=False)):
        stage_status, last_step = ("finished", end["step"]) if end else (status, step)
        entry = _summarise_steps(stage_status, of_stage(evals, index), start, last_step)
        stages.append({"name": name, **entry, "stopped_by": end["stopped_by"] if end else None})
        start = last_step
    whole = _summarise_steps(status, evals, 0, step)
    return {**whole, "reason": reason and redact(reason), "spent": dict(spent), "stages": stages}


def result_lines(summary: Mapping[str, Any], evals: Sequence[Metrics]) -> list[str]:
    """Returns the lines that tell the user each stage's held-out scores, before and after."""
    lines, start = [], 0
    for index, stage in enumerate(summary["stages"]):
        if len(summary["stages"]) > 1:
            lines.append(f"Stage {stage['name'] or index}, {stage['steps']} steps:")
        lines += _stage_lines(stage, of_stage(evals, index), start, start + stage["steps"])
        start += stage["steps"]
    return lines


def _stage_lines(stage: Mapping[str, Any], evals: Sequence[Metrics], start: int, end: int) -> Iterator[str]:
    for name, compared in {MAIN_SET: stage["eval"], **stage["extra_eval"]}.items():
        by_step = {score["step"]: score for score in evals if score["set"] == name}
        for when, step in (("before:", start), ("after:", end)):
            if step in by_step:
                yield f"{name} {when:7} {describe_score(by_step[step])}"
        if compared["change"] is not None:
            low, high = compared["change_interval"]
            noise = "; this could be noise" if low is None or low <= 0 <= high else ""
            yield f"{name} change: {compared['change']:+.3f} ({describe_interval(low, high)}{noise})"
        elif len({by_step[step]["basis"] for step in (start, end) if step in by_step}) > 1:
            yield f"{name} change: unknown, since its tasks, rewards or sampling were changed during the run"
        first, last = by_step.get(start, {}), by_step.get(end, {})
        # A part that the environment first paid later on was 0 at the start.
        first_parts = dict.fromkeys(last.get("env_parts", ()), 0.0) | first["parts"] if first else {}
        if name == MAIN_SET and len(last.get("parts", {})) > 1:
            for part, mean in last["parts"].items():
                yield f"  {part}: {number(first_parts.get(part))} before, {number(mean)} after"
        yield from score_details(last, first if first.get("basis") == last.get("basis") else None)
