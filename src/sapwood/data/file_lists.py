"""Decides whether a list of strings that was given as data names files or holds prompts."""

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
_FILE_ENDINGS = (*FORMATS, ".gz", ".zst", ".bz2", ".zip", ".txt", ".xlsx", ".xls", ".arrow")
_NAMED_SOURCE = re.compile(r"hub:\S+|(?:/.*|\S*)\.py:\w+")
_NESTED_PATH = re.compile(r"\w/\w")


def format_of(path: Path) -> str:
    """Returns a file's suffix in lower case, ignoring a final `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _has_file_ending(item: Any) -> bool:
    return isinstance(item, str) and item[-8:].lower().endswith(_FILE_ENDINGS) and "\n" not in item


def _exists(name: str, base: Path | str) -> bool:
    return os.path.exists(Path(base, name))  # noqa: PTH110 (Path.exists raises if the name is too long)


def _is_source(item: Any, base: Path | str) -> bool:
    """Returns whether a list entry clearly names a file, a Hub data set or a function, and is no prompt."""
    if not isinstance(item, str):
        return isinstance(item, os.PathLike)
    if _has_file_ending(item):
        # The ending is not enough, because "Summarise sales.csv" is a prompt.
        is_path = " " not in item or item.startswith(("/", "./", "../", "~/"))
        return is_path or _exists(item, base)
    if ":" in item:
        return bool(_NAMED_SOURCE.fullmatch(item))
    # What is left can only be a folder, or a file with no ending.
    return "/" in item and " " not in item and bool(_NESTED_PATH.search(item)) and _exists(item, base)


def is_file_list(source: Any, base: Path | str = "") -> bool:
    """Returns whether `source` is a list in which some entry names a file or another source of rows.

    Relative paths are looked up in the folder `base`.
    """
    return isinstance(source, list | tuple) and any(
        not isinstance(item, dict) and _is_source(item, base) for item in source
    )


def may_be_source(item: Any, base: Path | str = "") -> bool:
    """Returns whether an entry can name a source, in a list that is already known to be a list of files.

    In such a list, a file name with spaces and `module:function` count as sources too.
    """
    is_reference = isinstance(item, str) and split_reference(item) is not None
    return _is_source(item, base) or _has_file_ending(item) or is_reference


def refuse_mixed(sources: Sequence[Any], name: str) -> None:
    """Raises BadInput if a list of files also holds prompts or rows."""
    for number, item in enumerate(sources, 1):
        if not may_be_source(item):
            file = next(source for source in sources if _is_source(source, ""))
            raise BadInput(
                f"{name}: the list names a file ({redact(str(file))}), but entry {number} is none "
                f"({item!r:.60}). Give only files, or only rows; a prompt that looks like the name of a file "
                'is written {"prompt": "..."}'
            )


def mistaken_for_prompts(sources: Mapping[str, Any]) -> list[str]:
    """Returns a warning for each list that is read as prompts, though all its entries end like file names.

    That happens when the files have spaces in their names and do not exist.
    """
    warnings = []
    for name, source in sources.items():
        looks_like_files = isinstance(source, list | tuple) and source and all(map(_has_file_ending, source))
        if looks_like_files and not is_file_list(source):
            warnings.append(
                f"The `{name}` list is read as prompts, though each entry ends like the name of a file: "
                f"there is no file {source[0]!r:.80}."
            )
    return warnings
