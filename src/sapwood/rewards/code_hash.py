"""Hashes the user's code that a recipe names, so that a resume can tell whether it has changed."""

from pathlib import Path
from typing import Any

from sapwood.rewards.identity import describe
from sapwood.runs.hashes import hash_value
from sapwood.utils.text import redact
from sapwood.utils.usercode import split_reference


def hash_code(entry: Any) -> str:
    """Hashes the whole file of `file.py:name`, the source of a callable, or other text without secrets."""
    reference = split_reference(entry) if isinstance(entry, str) else None
    if reference and reference[0].endswith(".py"):
        file, name = reference
        return hash_value([name, Path(file).read_text(encoding="utf-8", errors="replace")])
    return hash_value(describe(redact(entry) if isinstance(entry, str) else entry))
