"""Reads a run folder for the page. It never writes, and training may be under way."""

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
from sapwood.runs.files import read_json, read_lines
from sapwood.runs.folder import is_live, read_manifest
from sapwood.runs.ledger import Account
from sapwood.utils.text import redact
from sapwood.viewer.episode_filter import EpisodeFilter, bound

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


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {redact(key): _without_secrets(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_secrets(item) for item in value]
    return redact(value) if isinstance(value, str) else value


class RunReader:
    def __init__(self, path: Path, name: str) -> None:
        read_manifest(path, complete=False)
        self.path, self.name = path, name
        self._ledger_lock = threading.Lock()
        self._forget_ledger()

    def version(self) -> list[Any]:
        """Changes whenever the overview would."""
        stamps: list[Any] = [is_live(self.path)]
        for name in _OVERVIEW_FILES:
            try:
                stat = (self.path / name).stat()
                stamps.append((stat.st_mtime_ns, stat.st_size))
            except OSError:
                stamps.append(None)
        return stamps

    def overview(self) -> dict[str, Any]:
        """Everything but the ledger and the episodes. A damaged file is named, and the rest still shows."""
        problems = []

        def read(name: str, reader: Callable[[Path], Any], empty: Any) -> Any:
            try:
                return reader(self.path / name) if (self.path / name).exists() else empty
            except (BadInput, OSError) as error:
                problems.append(str(error))
            except ValueError as error:
                problems.append(f"{self.path / name}: damaged: {error}")
            return empty

        live = is_live(self.path)  # asked first: a run that ends meanwhile must not look killed
        summary = read("summary.json", read_json, {})
        status = summary.get("status", "running")
        described = {
            "manifest": read("manifest.json", read_json, {}),
            "recipe": read("recipe.toml", lambda path: tomllib.loads(path.read_text(encoding="utf-8")), {}),
            "summary": summary,
            "warnings": read("warnings.jsonl", lambda path: list(read_lines(path)), []),
        }
        return {
            "name": self.name,
            "status": "running" if live else "killed" if status == "running" else status,
            **_without_secrets(described),
            "metrics": read("metrics.jsonl", lambda path: list(read_lines(path)), []),
            "evals": read("evals.jsonl", lambda path: list(read_lines(path)), []),
            "files": self.episode_files(),
            "problems": problems,
        }

    def episode_files(self) -> list[dict[str, Any]]:
        """In order of step. `set` is None for training."""
        folder = self.path / "episodes"
        found = map(_EPISODE_FILE.fullmatch, os.listdir(folder) if folder.is_dir() else ())  # noqa: PTH208
        files = [{"name": name[0], "step": int(name[1] or name[2]), "set": name[3]} for name in found if name]
        return sorted(files, key=lambda file: (file["step"], file["name"]))

    def episodes(self, name: str) -> bytes:
        """The file as it is, for the page to parse. Empty if a resume has removed it."""
        if not _EPISODE_FILE.fullmatch(name) or Path(name).name != name or "\0" in name:
            raise BadInput(f"{name!r} is not the name of an episode file")
        try:
            return (self.path / "episodes" / name).read_bytes()
        except FileNotFoundError:
            return b""

    def search(self, filters: Mapping[str, str]) -> list[str]:
        """The names of the episode files that may hold a match."""
        first, last, sieve = bound(filters, "from", 0), bound(filters, "to", math.inf), EpisodeFilter(filters)
        return [
            file["name"]
            for file in self.episode_files()
            if file["set"] == filters.get("set")
            and first <= file["step"] <= last
            and sieve.may_match(self.episodes(file["name"]))
        ]

    def _forget_ledger(self) -> None:
        self._account = Account()
        self._ledger_bytes = 0
        self._last_line = b""
        self._by_work: dict[str, dict[str, float]] = {}
        self._forfeited = 0

    def ledger(self) -> dict[str, Any]:
        """A ledger can have millions of lines and only grows, so each call reads just the new ones."""
        with self._ledger_lock:
            problem = None
            try:
                self._follow_ledger()
            except FileNotFoundError:
                self._forget_ledger()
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

    def _follow_ledger(self) -> None:
        with (self.path / "ledger.jsonl").open("rb") as file:
            file.seek(self._ledger_bytes - len(self._last_line))
            if file.read(len(self._last_line)) != self._last_line:  # a new run has taken the folder
                self._forget_ledger()
                file.seek(0)
            for text in file:
                if not text.endswith(b"\n"):
                    return
                line = json.loads(text.decode())
                self._account.apply(line)
                if line["event"] != "reserve":
                    self._forfeited += line["event"] == "forfeit"
                    total = self._by_work.setdefault(line["what"], {})
                    for unit, amount in line["cost"].items():
                        total[unit] = total.get(unit, 0) + amount
                self._ledger_bytes, self._last_line = self._ledger_bytes + len(text), text


def open_runs(paths: Sequence[Path]) -> list[RunReader]:
    """Names each run by as much of its path as tells it from the others."""
    folders = list(dict.fromkeys(Path(path).resolve() for path in paths))
    if not folders:
        raise BadInput("name at least one run folder")
    depth = 1
    while len({folder.parts[-depth:] for folder in folders}) < len(folders):
        depth += 1
    return [RunReader(folder, str(Path(*folder.parts[-depth:]))) for folder in folders]
