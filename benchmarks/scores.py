"""Scores a run or a recipe on a file of held-out tasks, and compares two such scores task by task."""

import json
from pathlib import Path
from statistics import fmean

from search import command

from sapwood.runs.intervals import student_interval


def episodes(target: Path | str, out: Path, *arguments: object) -> list[dict]:
    """Returns the episodes of `sapwood eval`, in the order of their tasks. Those in `out` are reused."""
    if not out.exists():
        command("eval", target, "--out", out, *arguments)
    (file,) = (out / "episodes").glob("*held_out.jsonl")
    return [json.loads(line) for line in file.read_bytes().splitlines()]


def change(before: list[float], after: list[float]) -> str:
    gains = [new - old for old, new in zip(before, after, strict=True)]
    low, high = student_interval(gains)
    return f"{fmean(gains):+.3f} ({low:.3f} to {high:.3f})"
