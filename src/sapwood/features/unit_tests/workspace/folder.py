"""Holds a workspace's files between turns. They are kept in memory, so nothing outlives an episode."""

from collections.abc import Mapping
from pathlib import PurePosixPath

# By path. None marks a deleted file. Bytes that are not UTF-8 are held as by `errors="surrogateescape"`.
Files = Mapping[str, str | None]

MOST_FILES = 2000
_LONGEST_NAME, _LONGEST_PATH = 255, 1000


def _byte_count(text: str) -> int:
    try:
        return len(text.encode(errors="surrogateescape"))
    except UnicodeEncodeError:
        raise ValueError("the text has half of a surrogate pair, which no file can hold") from None


def inner_path(path: str) -> str:
    """Returns a path in its plain form, with "." for the folder. Raises ValueError if it leads outside."""
    plain = PurePosixPath(path)
    if plain.is_absolute() or ".." in plain.parts:
        raise ValueError(f"`{path:.80}` is outside the project; give a path such as `folder/file.py`")
    is_too_long = _byte_count(path) > _LONGEST_PATH or any(
        _byte_count(name) > _LONGEST_NAME for name in plain.parts
    )
    if is_too_long or "\0" in path:
        raise ValueError(f"{path!r:.80} is not a possible path")
    return str(plain)


def with_changes(files: Files, changes: Files, most_bytes: int) -> dict[str, str | None]:
    """Returns the files after the changes. Raises ValueError if a workspace could not hold them."""
    result = {**files, **{inner_path(path): text for path, text in changes.items()}}
    present = {path: text for path, text in result.items() if text is not None}
    if len(result) > MOST_FILES:
        raise ValueError(f"a workspace holds at most {MOST_FILES:,} files")
    if sum(map(_byte_count, present.values())) > most_bytes:
        raise ValueError(f"a workspace holds at most {most_bytes:,} bytes (env_options.size_mb)")
    folders = {"."} | {str(parent) for path in present for parent in PurePosixPath(path).parents}
    if clashes := folders & present.keys():
        raise ValueError(f"`{min(clashes):.80}` cannot be both a file and a folder")
    return result
