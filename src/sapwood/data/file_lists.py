"""Tells a list of files from a list of prompts. Both are lists of strings."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sapwood.errors import BadInput
from sapwood.utils.text import redact
from sapwood.utils.usercode import split_reference

FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
# Files that cannot be read count too, so that they are refused and their names are not trained on.
_ENDINGS = (*FORMATS, ".gz", ".zst", ".bz2", ".zip", ".txt", ".xlsx", ".xls", ".arrow")
_NAMED_SOURCE = re.compile(r"hub:\S+|(?:/.*|\S*)\.py:\w+")
_NESTED_PATH = re.compile(r"\w/\w")


def format_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _has_ending(item: Any) -> bool:
    return isinstance(item, str) and item[-8:].lower().endswith(_ENDINGS) and "\n" not in item


def _exists(name: str, base: Path | str) -> bool:
    return os.path.exists(Path(base, name))  # noqa: PTH110 (Path.exists raises if the name is too long)


def _is_source(item: Any, base: Path | str) -> bool:
    if not isinstance(item, str):
        return isinstance(item, os.PathLike)
    if _has_ending(item):  # but "Summarise sales.csv" is a prompt
        is_path = " " not in item or item.startswith(("/", "./", "../", "~/"))
        return is_path or _exists(item, base)
    if ":" in item:
        return bool(_NAMED_SOURCE.fullmatch(item))
    # A folder, or a file with no ending.
    return "/" in item and " " not in item and bool(_NESTED_PATH.search(item)) and _exists(item, base)


def is_file_list(source: Any, base: Path | str = "") -> bool:
    """Whether it is a list in which anything names a file, or another source of rows."""
    return isinstance(source, list | tuple) and any(
        not isinstance(item, dict) and _is_source(item, base) for item in source
    )


def may_be_source(item: Any, base: Path | str = "") -> bool:
    """Beside a file, a name with spaces and `module:function` are sources too."""
    return (
        _is_source(item, base) or _has_ending(item) or (isinstance(item, str) and bool(split_reference(item)))
    )


def refuse_mixed(sources: Sequence[Any], name: str) -> None:
    for number, item in enumerate(sources, 1):
        if not may_be_source(item):
            file = next(one for one in sources if _is_source(one, ""))
            raise BadInput(
                f"{name}: the list names a file ({redact(str(file))}), but entry {number} is none "
                f"({item!r:.60}). Give only files, or only rows; a prompt that looks like the name of a file "
                'is written {"prompt": "..."}'
            )


def mistaken_for_prompts(sources: Mapping[str, Any]) -> list[str]:
    """Warns of lists that may be missing files with spaces in their names."""
    return [
        f"The `{name}` list is read as prompts, though each entry ends like the name of a file: "
        f"there is no file {source[0]!r:.80}."
        for name, source in sources.items()
        if isinstance(source, list | tuple) and source and all(map(_has_ending, source))
        if not is_file_list(source)
    ]
