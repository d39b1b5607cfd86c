"""SHA-256 of files and folders."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

_MODEL_FILES = (".safetensors", ".json", ".txt", ".model", ".jinja", ".tiktoken")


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
    found = hash_files(folder)
    return [
        f"{name} {'is missing' if name not in found else 'has changed' if name in expected else 'was added'}"
        for name in sorted({*found, *expected})
        if found.get(name) != expected.get(name)
    ]
