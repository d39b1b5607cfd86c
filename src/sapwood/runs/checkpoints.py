"""A run's checkpoints. Each is written under a temporary name and then renamed, so it is whole or absent."""

import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from sapwood.errors import BadInput
from sapwood.runs import files
from sapwood.runs.folder import FORMAT
from sapwood.runs.hashes import differences, hash_files
from sapwood.settings import Config

_STATE = "state.json"


class CheckpointConfig(Config):
    """The recipe's `[checkpoint]` section: how many steps lie between checkpoints, and how many are kept."""

    every: NonNegativeInt = 10  # With 0, a checkpoint is saved only when the run stops.
    keep: PositiveInt = 1


def remove(folder: Path) -> None:
    """Deletes a folder. It is renamed first, so that a kill cannot leave half of it under its own name."""
    doomed = folder.with_name(f".{folder.name}.old")
    shutil.rmtree(doomed, ignore_errors=True)
    if folder.exists():
        shutil.rmtree(folder.rename(doomed))


@contextmanager
def whole_folder(target: Path) -> Iterator[Path]:
    """Yields a temporary folder to write in, which replaces `target` once the block has succeeded."""
    partial = target.with_name(f".{target.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        for path in [*partial.rglob("*"), partial]:
            files.sync(path)
        remove(target)
        partial.rename(target)
        files.sync(target.parent)
    except Exception as error:
        if "(os error " in str(error):  # safetensors and tokenizers report a full disk in this way.
            raise OSError(f"{target}: cannot be written: {error}") from None
        raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)


class Checkpoints:
    """Saves, checks and deletes the checkpoints in a run folder, each of which is known by its step."""

    def __init__(self, run: Path) -> None:
        self._root = run / "checkpoints"

    def path(self, step: int) -> Path:
        return self._root / f"step-{step:06d}"

    def steps(self) -> list[int]:
        """Returns the steps that have a checkpoint, in ascending order."""
        names = [path.name.removeprefix("step-") for path in self._root.glob("step-*")]
        return sorted(int(name) for name in names if name.isdecimal())

    def state(self, step: int) -> dict[str, Any]:
        """Returns the `state` that was saved with the checkpoint, together with the hashes of its files."""
        return files.read_json(self.path(step) / _STATE)

    def damage(self, step: int) -> list[str]:
        """Returns a message for each file of the checkpoint that is missing or has changed."""
        try:
            expected = self.state(step)["files"]
        except (BadInput, KeyError, TypeError):
            return [f"{_STATE} is missing or damaged"]
        return differences(self.path(step), expected)

    def latest(self, notify: Callable[[str], None]) -> int | None:
        """Returns the step of the newest undamaged checkpoint, or None if there are no checkpoints.

        It reports each damaged one that it skips to `notify`, and raises `BadInput` if all are damaged.
        """
        for step in reversed(self.steps()):
            problems = self.damage(step)
            if not problems:
                return step
            notify(f"The checkpoint {self.path(step)} is damaged and is passed over: {'; '.join(problems)}.")
        if self.steps():
            raise BadInput(f"{self._root}: no checkpoint is whole. Restore one, or set another `out`")
        return None

    def save(self, step: int, write: Callable[[Path], None], state: Mapping[str, Any]) -> None:
        """Saves a checkpoint with the files that `write` puts in a folder, their hashes, and `state`."""
        with whole_folder(self.path(step)) as folder:
            write(folder)
            record = {"format": FORMAT, "step": step, **state, "files": hash_files(folder)}
            (folder / _STATE).write_text(files.to_json(record, indent=2), encoding="utf-8")

    def keep_only(self, steps: Collection[int | None]) -> None:
        """Deletes the checkpoints of all other steps, and anything that an interrupted save left behind."""
        for step in self.steps():
            if step not in steps:
                remove(self.path(step))
        for leftover in self._root.glob(".step-*"):
            shutil.rmtree(leftover, ignore_errors=True)
