"""Works out a run's stages from its records: their names, their steps, and their scores before and after.

The records may be old, unfinished or damaged, so a missing or odd value is treated as unknown.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from sapwood.runs.intervals import paired_change

Line = Mapping[str, Any]

# A stage with no rewards is scored by likelihood, and its evaluations then have exactly these parts.
_LIKELIHOODS = {("teacher_kl",): "teacher", ("logprob",): "logprob", ("chosen", "rejected"): "margin"}


def _lookup(value: Any, *keys: str | int) -> Any:
    """Returns `value[key][key]...`, or None if any of them is missing."""
    try:
        for key in keys:
            value = value[key]
    except (LookupError, TypeError):
        return None
    return value


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _by_stage(lines: Sequence[Line]) -> dict[int, list[Line]]:
    stages = defaultdict(list)
    for line in lines:
        stages[line.get("stage", 0)].append(line)
    return stages


def _paired_change(before: Line, after: Line) -> dict[str, Any]:
    """Returns the mean change over the tasks that both evaluations scored, and its 95% interval."""
    first, last = before.get("rewards"), after.get("rewards")
    if not isinstance(first, list) or not isinstance(last, list) or len(first) != len(last):
        return {"change": after["mean"] - before["mean"], "change_interval": None}
    try:
        change = paired_change(dict(before), dict(after))
    except (KeyError, TypeError, ValueError, IndexError):  # The viewer must show damaged records too.
        change = None
    if change is None:
        return {"change": None, "change_interval": None}
    return {"change": change.mean, "change_interval": [change.low, change.high]}


def _comparison(lines: Sequence[Line], summarised: Any) -> dict[str, Any]:
    """Compares a set's latest evaluation in a stage with the earliest on the same tasks and rewards.

    `summarised` is what summary.json says of the set. Its change is used if it is of the same two scores.
    """
    after = lines[-1]
    earlier = [line for line in lines if line["step"] < after["step"]]
    comparable = [line for line in earlier if line.get("basis") == after.get("basis")]
    before = next(iter(comparable or earlier), None)
    result = {"before": before, "after": after, "change": None, "change_interval": None}
    if before is None or not comparable:
        return result
    means = [_lookup(summarised, when) for when in ("before", "after")]
    if means == [before["mean"], after["mean"]] and _is_number(_lookup(summarised, "change")):
        return result | {key: summarised.get(key) for key in ("change", "change_interval")}
    return result | _paired_change(before, after)


def _measure(metrics: Sequence[Line], evals: Sequence[Line]) -> str:
    """Returns what a stage's held-out score is: "reward", "logprob", "margin" or "teacher"."""
    parts = _lookup(evals, -1, "parts")
    if not isinstance(parts, dict) or any(line.get("reward") is not None for line in metrics):
        return "reward"
    return _LIKELIHOODS.get(tuple(sorted(parts)), "reward")


def describe_stages(
    metrics: Sequence[Line], evals: Sequence[Line], recipe: Line, manifest: Line, summary: Line
) -> list[dict[str, Any]]:
    """Returns an entry for each stage. It trains the steps after `start` up to `end`, if it has `begun`."""
    metrics_of, evals_of = _by_stage(metrics), _by_stage(evals)
    planned = len(recipe["stages"]) if isinstance(recipe.get("stages"), list) else 0
    stages, start = [], 0
    for index in sorted({0, *range(planned), *metrics_of, *evals_of}):
        lines = [*metrics_of[index], *evals_of[index]]
        end = max([start, *(line["step"] for line in lines)])
        summarised = _lookup(summary, "stages", index) if "stages" in summary else summary
        # The summary is written only when a stage starts and when the run ends, so it may be behind.
        if _lookup(summarised, "steps") != end - start:
            summarised = None
        sets = defaultdict(list)
        for line in evals_of[index]:
            if _is_number(line.get("mean")):
                sets[line["set"]].append(line)
        scores = {}
        for name, set_lines in sets.items():
            keys = ("eval",) if name == "held_out" else ("extra_eval", name)
            scores[name] = _comparison(set_lines, _lookup(summarised, *keys))
        given_name = _lookup(recipe, "stages", index, "name") or _lookup(summary, "stages", index, "name")
        stages.append(
            {
                "index": index,
                "name": str(given_name or f"stage {index}"),
                "algorithm": _lookup(manifest, "algorithms", index),
                "begun": bool(lines),
                "start": start,
                "end": end,
                "stopped_by": _lookup(summary, "stages", index, "stopped_by"),
                "measure": _measure(metrics_of[index], evals_of[index]),
                "by": _lookup(recipe, "stages", index, "eval", "by") or _lookup(recipe, "eval", "by"),
                "scores": scores,
            }
        )
        start = end
    return stages


def with_stages(files: Sequence[Line], evals: Sequence[Line], stages: Sequence[Line]) -> list[dict[str, Any]]:
    """Returns the episode files, each with its `stage`, and with no stage left in the name of its `set`.

    Two stages share the step between them. The later one's evaluation has "-stageN" in its file's name.
    """
    owners: dict[tuple[int, str], dict[str, Any]] = {}
    for line in evals:
        owner = {"set": line["set"], "stage": line.get("stage", 0)}
        owners.setdefault((line["step"], line["set"]), owner)
        owners.setdefault((line["step"], f"{line['set']}-stage{owner['stage']}"), owner)
    begun = [stage for stage in stages if stage["begun"]] or stages[:1]

    def stage_at(step: int) -> int:
        return next((stage for stage in begun if step <= stage["end"]), begun[-1])["index"]

    return [
        {**file, **(owners.get((file["step"], file["set"])) or {"stage": stage_at(file["step"])})}
        for file in files
    ]
