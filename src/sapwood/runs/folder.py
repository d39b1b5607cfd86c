"""The run folder, which holds a run's plain files. Only one process at a time may write to it."""

import fcntl
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from sapwood.errors import BadInput
from sapwood.runs import files

FORMAT = 1
EVALUATION_OF = "evaluation_of"  # Only the manifest of a folder from `sapwood eval --out` has this key.
_LOGS = ("metrics.jsonl", "evals.jsonl", "warnings.jsonl", "stages.jsonl")
_LOCK = ".lock"
_MANIFEST_TYPES: dict[str, type] = {
    "model": dict,
    "data": dict,
    "rewards": dict,
    "env": dict,
    "settings": dict,
    "budget": dict,
    "versions": dict,
    "steps": int,
    "accepted_changes": list,
}


def read_manifest(path: Path, complete: bool = True) -> dict[str, Any]:
    """Returns a run folder's manifest, and raises `BadInput` if it has none that this version can read.

    With `complete`, the manifest must also have every entry that Sapwood writes.
    """
    manifest = files.read_json(path / "manifest.json") if (path / "manifest.json").is_file() else None
    if not isinstance(manifest, dict) or not isinstance(manifest.get("format"), int):
        raise BadInput(f"{path}: not a run folder (it has no manifest.json from Sapwood)")
    if manifest["format"] > FORMAT:
        raise BadInput(f"{path}: has format {manifest['format']}, newer than {FORMAT}; upgrade Sapwood")
    if complete and EVALUATION_OF in manifest:
        raise BadInput(f"{path}: holds an evaluation of {manifest[EVALUATION_OF]}, and is not a run")
    if complete:
        for key, expected_type in _MANIFEST_TYPES.items():
            if not isinstance(manifest.get(key), expected_type):
                raise BadInput(f"{path / 'manifest.json'}: damaged: it has no `{key}` as Sapwood writes it")
    return manifest


def check_new_folder(path: Path, key: str) -> None:
    """Raises `BadInput` unless the path is a new or empty folder that can be written."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise BadInput(f"{key}: {path} already exists; name a new or empty folder")
    _check_writable(path, key)


def _check_writable(path: Path, key: str) -> None:
    nearest = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise BadInput(f"{key}: cannot write to {path}: {nearest} is not a folder that you may change")


def _try_lock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_live(path: Path) -> bool:
    """Returns whether some process is training in the folder."""
    if not (path / _LOCK).exists():
        return False
    with (path / _LOCK).open() as lock:
        return not _try_lock(lock.fileno(), fcntl.LOCK_SH)


class RunFolder:
    """Locks a run's folder, and reads and writes the logs and episodes in it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock: int | None = None

    def look(self) -> dict[str, Any] | None:
        """Returns the manifest of the run in the folder, or None if a new run may start there.

        It writes nothing, and raises `BadInput` if the folder is in use or cannot hold a run.
        """
        if (self.path / "manifest.json").exists():
            if self._lock is None and is_live(self.path):
                raise self._in_use()
            return read_manifest(self.path)
        if self.path.exists() and not self.path.is_dir():
            raise BadInput(f"out: {self.path} is a file, not a folder")
        if self.path.exists() and any(not entry.name.startswith(".") for entry in self.path.iterdir()):
            raise BadInput(f"out: {self.path} holds files that are not a run; choose another folder")
        _check_writable(self.path, "out")
        return None

    def lock(self) -> None:
        """Creates the folder and takes its lock. The system frees the lock however the process ends."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self.path / _LOCK, os.O_CREAT | os.O_RDWR, 0o644)
        except OSError as error:
            raise BadInput(f"out: cannot write to {self.path}: {error.strerror}") from None
        for _ in range(10):  # A viewer holds the lock for an instant when it looks, so this retries.
            if _try_lock(descriptor, fcntl.LOCK_EX):
                self._lock = descriptor
                return
            time.sleep(0.02)
        os.close(descriptor)
        raise self._in_use()

    def unlock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _in_use(self) -> BadInput:
        return BadInput(f"out: another process is using {self.path}; wait for it, or choose another folder")

    def lines(self, name: str) -> list[dict[str, Any]]:
        """Returns the records of the folder's JSON Lines file of that name."""
        return list(files.read_lines(self.path / name))

    def append(self, name: str, record: Mapping[str, Any]) -> None:
        files.append_line(self.path / name, record)

    def write_json(self, name: str, value: Mapping[str, Any]) -> None:
        files.write_whole(self.path / name, files.to_json(value, indent=2) + "\n")

    def write_episodes(self, step: int, held_out: str | None, records: Iterable[Mapping[str, Any]]) -> None:
        """Writes a step's episodes: those on the held-out set of that name, or else its training episodes."""
        name = f"eval-{step:06d}-{held_out}" if held_out else f"train-{step:06d}"
        (self.path / "episodes").mkdir(exist_ok=True)
        files.write_lines(self.path / "episodes" / f"{name}.jsonl", records)

    def flush(self) -> None:
        """Flushes the logs to the disk. A checkpoint must not get there before the lines that led to it."""
        for name in (*_LOGS, "ledger.jsonl", "tools.jsonl"):
            if (self.path / name).exists():
                files.sync(self.path / name)

    def rewind(self, step: int, stage: int) -> None:
        """Deletes the logs and episodes from after that step and stage, which a resume will do again.

        The ledger is kept, since what was spent stays spent.
        """
        for name in _LOGS:
            kept = [
                line for line in self.lines(name) if line["step"] <= step and line.get("stage", 0) <= stage
            ]
            files.write_lines(self.path / name, kept)
        for file in self.path.glob("episodes/*-[0-9]*.jsonl"):
            if int(file.stem.split("-")[1]) > step:
                file.unlink()
