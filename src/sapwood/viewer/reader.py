"""Reads a run folder for the page. It never writes, and training may be under way."""

import contextlib
import json
import math
import os
import re
import threading
import tomllib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from sapwood.errors import BadInput, RunFailed
from sapwood.runs.files import read_json
from sapwood.runs.folder import is_live, read_manifest
from sapwood.runs.ledger import Account
from sapwood.utils.text import redact
from sapwood.viewer.episode_filter import EpisodeFilter, number_filter
from sapwood.viewer.stages import describe_stages, with_stages

_EPISODE_FILE = re.compile(r"(?:train-(\d+)|eval-(\d+)-(.+))\.jsonl")
_OVERVIEW_FILES = (
    "manifest.json",
    "summary.json",
    "recipe.toml",
    "metrics.jsonl",
    "evals.jsonl",
    "warnings.jsonl",
    "episodes",
)


def _read_toml(path: Path) -> dict[str, Any]:
    return tomllib.loads(path.read_text(encoding="utf-8"))


def _read_object(path: Path) -> dict[str, Any]:
    value = read_json(path)
    if not isinstance(value, dict):
        raise ValueError("it is not a JSON object")
    return value


def _parse_log_line(text: bytes, needs_set: bool) -> dict[str, Any]:
    line = json.loads(text)
    if not isinstance(line, dict) or not isinstance(line.get("step"), int):
        raise ValueError("it has no `step`")
    if not isinstance(line.get("stage", 0), int):
        raise ValueError("its `stage` is not a number")
    if needs_set and not isinstance(line.get("set"), str):
        raise ValueError("it has no `set`")
    return line


def _read_log(path: Path, problems: list[str]) -> list[dict[str, Any]]:
    """Returns the sound lines of a log, and adds one entry to `problems` if any others are damaged."""
    lines, damaged = [], []
    with path.open("rb") as file:
        for number, text in enumerate(file, 1):
            if not text.endswith(b"\n"):  # It is still being written, or was torn by a crash.
                break
            try:
                lines.append(_parse_log_line(text, needs_set=path.name == "evals.jsonl"))
            except (ValueError, RecursionError) as error:
                damaged.append(f"line {number}: damaged: {error}")
    if damaged:
        left_out = "That line is" if len(damaged) == 1 else f"{len(damaged)} damaged lines are"
        problems.append(f"{path} {damaged[0]}. {left_out} left out.")
    return lines


def _without_secrets(value: Any) -> Any:
    """Hides the credentials in every URL inside nested lists and dicts."""
    if isinstance(value, dict):
        return {redact(key): _without_secrets(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_secrets(item) for item in value]
    return redact(value) if isinstance(value, str) else value


class RunReader:
    """Gives the page the data of one run folder. The constructor raises BadInput if the folder is no run."""

    def __init__(self, path: Path, name: str) -> None:
        read_manifest(path, complete=False)
        self.path = path
        self.name = name
        self._ledger_lock = threading.Lock()
        self._reset_ledger()

    def version(self) -> list[Any]:
        """Returns a cheap value that changes whenever the overview would, for the page to poll."""
        stamps: list[Any] = [is_live(self.path)]
        for name in _OVERVIEW_FILES:
            try:
                stat = (self.path / name).stat()
                stamps.append((stat.st_mtime_ns, stat.st_size))
            except OSError:
                stamps.append(None)
        return stamps

    def overview(self) -> dict[str, Any]:
        """Returns everything but the ledger and the episodes. Damaged files are listed under `problems`."""
        problems: list[str] = []

        def read(name: str, reader: Callable[[Path], Any], empty: Any) -> Any:
            try:
                return reader(self.path / name) if (self.path / name).exists() else empty
            except (BadInput, OSError) as error:
                problems.append(str(error))
            except ValueError as error:
                problems.append(f"{self.path / name}: damaged: {error}")
            return empty

        def read_log(name: str) -> list[dict[str, Any]]:
            return read(name, lambda path: _read_log(path, problems), [])

        # This is checked before the summary is read, so that a run that ends meanwhile does not look killed.
        live = is_live(self.path)
        summary = read("summary.json", _read_object, {})
        manifest, recipe = read("manifest.json", _read_object, {}), read("recipe.toml", _read_toml, {})
        metrics, evals = read_log("metrics.jsonl"), read_log("evals.jsonl")
        stages = describe_stages(metrics, evals, recipe, manifest, summary)
        may_hold_secrets = {
            "manifest": manifest,
            "recipe": recipe,
            "summary": summary,
            "warnings": read_log("warnings.jsonl"),
        }
        return {
            "name": self.name,
            "path": str(self.path),
            "status": "running" if live else self._status_at_rest(summary, recipe, has_steps=bool(metrics)),
            **_without_secrets(may_hold_secrets),
            "metrics": metrics,
            "evals": evals,
            "stages": stages,
            "files": with_stages(self.episode_files(), evals, stages),
            "problems": problems,
        }

    def _status_at_rest(self, summary: Mapping[str, Any], recipe: Mapping[str, Any], has_steps: bool) -> str:
        """Returns the status of a run that no process holds. It is "killed" only if nothing else fits."""
        if not self.path.is_dir():
            return "missing"
        status = summary.get("status")
        # A run writes its summary before its first step.
        lost_summary = not isinstance(status, str) and (has_steps or (self.path / "summary.json").exists())
        if lost_summary or not (self.path / "manifest.json").exists():
            return "damaged"
        if status not in (None, "running"):
            return str(status)
        out = recipe.get("out")
        # This may be a copy of a run that goes on elsewhere.
        is_elsewhere = isinstance(out, str) and os.path.realpath(out.replace("\0", "")) != str(self.path)
        return "unfinished" if is_elsewhere else "killed"

    def episode_files(self) -> list[dict[str, Any]]:
        """Returns each file's `name`, `step`, held-out `set` (None for training) and `stamp`, by step.

        The stamp changes when a resume writes the file again.
        """
        files: list[dict[str, Any]] = []
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            for entry in list(os.scandir(self.path / "episodes")):
                if match := _EPISODE_FILE.fullmatch(entry.name):
                    train_step, eval_step, set_name = match.groups()
                    file = {"name": entry.name, "step": int(train_step or eval_step), "set": set_name}
                    with contextlib.suppress(FileNotFoundError):  # A resume has just removed it.
                        stat = entry.stat()
                        files.append(file | {"stamp": f"{stat.st_mtime_ns:x}-{stat.st_size:x}"})
        return sorted(files, key=lambda file: (file["step"], file["set"] or ""))

    def episodes(self, name: str) -> bytes:
        """Returns an episode file's bytes for the page to parse, or nothing if a resume has removed it."""
        if not _EPISODE_FILE.fullmatch(name) or Path(name).name != name or "\0" in name:
            raise BadInput(f"{name!r} is not the name of an episode file")
        try:
            return (self.path / "episodes" / name).read_bytes()
        except FileNotFoundError:
            return b""

    def search(self, filters: Mapping[str, str]) -> list[str]:
        """Returns the names of the episode files that may hold a match for the page's filters."""
        first_step = number_filter(filters, "from", 0)
        last_step = number_filter(filters, "to", math.inf)
        episode_filter = EpisodeFilter(filters)
        wanted_set = re.compile(re.escape(filters.get("set", "")) + r"(-stage\d+)?")
        return [
            file["name"]
            for file in self.episode_files()
            if wanted_set.fullmatch(file["set"] or "")
            and first_step <= file["step"] <= last_step
            and episode_filter.may_match(self.episodes(file["name"]))
        ]

    def _reset_ledger(self) -> None:
        self._account = Account()
        self._ledger_bytes = 0
        self._last_line = b""
        self._by_work: dict[str, dict[str, float]] = {}
        self._forfeited = 0

    def ledger(self) -> dict[str, Any]:
        """Returns what the run has spent and reserved, in total and for each type of work.

        A ledger can have millions of lines and only grows, so each call reads just the new ones.
        """
        with self._ledger_lock:
            problem = None
            try:
                self._read_new_ledger_lines()
            except FileNotFoundError:
                self._reset_ledger()
            except (OSError, ValueError, LookupError, TypeError, RunFailed) as error:
                problem = f"{self.path / 'ledger.jsonl'}: damaged at byte {self._ledger_bytes}: {error}"
            units = {unit for cost in self._account.open.values() for unit in cost}
            return {
                "spent": dict(self._account.spent),
                "reserved": {unit: self._account.reserved(unit) for unit in units},
                "by_work": {what: dict(cost) for what, cost in self._by_work.items()},
                "forfeited": self._forfeited,
                "problem": problem,
            }

    def _read_new_ledger_lines(self) -> None:
        with (self.path / "ledger.jsonl").open("rb") as file:
            file.seek(self._ledger_bytes - len(self._last_line))
            if file.read(len(self._last_line)) != self._last_line:  # A new run has taken over the folder.
                self._reset_ledger()
                file.seek(0)
            for text in file:
                if not text.endswith(b"\n"):  # The run is still writing this line.
                    return
                line = json.loads(text.decode())
                self._account.apply(line)
                if line["event"] == "forfeit":
                    self._forfeited += 1
                if line["event"] != "reserve":
                    total = self._by_work.setdefault(line["what"], {})
                    for unit, amount in line["cost"].items():
                        total[unit] = total.get(unit, 0) + amount
                self._ledger_bytes += len(text)
                self._last_line = text


def open_runs(paths: Sequence[Path]) -> list[RunReader]:
    """Returns a reader for each run folder, named by as much of its path as makes the names distinct."""
    folders = list(dict.fromkeys(Path(path).resolve() for path in paths))
    if not folders:
        raise BadInput("name at least one run folder")
    depth = 1
    while len({folder.parts[-depth:] for folder in folders}) < len(folders):
        depth += 1
    return [RunReader(folder, str(Path(*folder.parts[-depth:]))) for folder in folders]
