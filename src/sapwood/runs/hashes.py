"""SHA-256 hashes of values, files and folders, with which a run notices that something has changed."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_MODEL_FILES = (".safetensors", ".json", ".txt", ".model", ".jinja", ".tiktoken")


def hash_value(value: Any) -> str:
    """Hashes the value's JSON form, in which the order of keys does not matter."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_files(folder: Path) -> dict[str, str]:
    """Returns the hash of every file below the folder, by its relative path."""
    return {
        path.relative_to(folder).as_posix(): hash_file(path)
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    }


def hash_model(folder: Path) -> str:
    """Returns one hash of a model's weights, config and tokenizer.

    Files such as its model card are ignored.
    """
    files = [path for path in sorted(folder.iterdir()) if path.suffix in _MODEL_FILES]
    return hashlib.sha256("".join(f"{path.name} {hash_file(path)}\n" for path in files).encode()).hexdigest()


def differences(folder: Path, expected: Mapping[str, str]) -> list[str]:
    """Returns a message for each expected file that is missing, or does not have its expected hash."""
    problems = []
    for name, digest in sorted(expected.items()):
        if not (folder / name).is_file():
            problems.append(f"{name} is missing")
        elif hash_file(folder / name) != digest:
            problems.append(f"{name} has changed")
    return problems


def additions(folder: Path, expected: Mapping[str, str]) -> list[str]:
    """Returns the relative paths of the folder's files that are not expected.

    Hidden files do not count, since file managers leave them wherever they look.
    """
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("[!.]*") if path.is_file())
    return sorted(set(names) - set(expected))
