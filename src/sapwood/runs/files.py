"""Writes files so that a kill or a full disk cannot corrupt them, and reads JSON and JSON Lines back."""

import errno
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from sapwood.errors import BadInput


def _plain(value: Any) -> Any:
    """Converts arrays, tensors and tuples to lists, and numbers that are not finite to None, at any depth."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    return value


def to_json(value: Any, indent: int | None = None) -> str:
    """Returns the value as strict JSON, in which a number that is not finite becomes null."""
    return json.dumps(_plain(value), indent=indent, default=str, allow_nan=False)


def sync(path: Path) -> None:
    """Flushes a file or a folder to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_whole(path: Path, content: str | bytes) -> None:
    """Writes a file atomically, so that a reader sees either the old content or all of the new."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
        sync(partial)
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from None


def write_lines(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    """Replaces a JSON Lines file atomically."""
    write_whole(path, "".join(to_json(record) + "\n" for record in records))


def append_line(path: Path, record: Mapping[str, Any]) -> None:
    """Appends a record to a JSON Lines file. If the disk is full, no part of the line is left behind."""
    with path.open("ab", buffering=0) as file:
        line = (to_json(record) + "\n").encode()
        end = file.tell()
        if file.write(line) != len(line):
            file.truncate(end)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """Yields the records of a JSON Lines file, or nothing if it does not exist.

    A last line without its newline is skipped, since it is still being written or was torn by a crash.
    """
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if line.endswith(b"\n"):
                try:
                    yield json.loads(line)
                except ValueError as error:
                    raise BadInput(f"{path} line {number}: damaged: {error}") from None


def drop_torn_line(path: Path) -> None:
    """Cuts off a last line that has no newline, so that the next append starts on a line of its own."""
    if path.exists():
        os.truncate(path, path.read_bytes().rfind(b"\n") + 1)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise BadInput(f"{path}: cannot be read: {error}") from None
