"""SHA-256 of values, files and folders."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_MODEL_FILES = (".safetensors", ".json", ".txt", ".model", ".jinja", ".tiktoken")


def hash_value(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_files(folder: Path) -> dict[str, str]:
    return {
        path.relative_to(folder).as_posix(): hash_file(path)
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    }


def hash_model(folder: Path) -> str:
    """Of weights, settings and tokenizer; a model card or a download's leftovers do not count."""
    files = [path for path in sorted(folder.iterdir()) if path.suffix in _MODEL_FILES]
    return hashlib.sha256("".join(f"{path.name} {hash_file(path)}\n" for path in files).encode()).hexdigest()


def differences(folder: Path, expected: Mapping[str, str]) -> list[str]:
    """Of the expected files. `additions` has the others."""
    return [
        f"{name} {'has changed' if (folder / name).is_file() else 'is missing'}"
        for name, digest in sorted(expected.items())
        if not (folder / name).is_file() or hash_file(folder / name) != digest
    ]


def additions(folder: Path, expected: Mapping[str, str]) -> list[str]:
    """Hidden files do not count, since file managers leave them wherever they look."""
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("[!.]*") if path.is_file())
    return sorted(set(names) - set(expected))
