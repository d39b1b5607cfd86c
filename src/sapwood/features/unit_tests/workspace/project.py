"""Reads a row's files and hidden tests."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from sapwood.data.columns import first_of, is_blank
from sapwood.data.nested import decode_nested
from sapwood.episode import Task
from sapwood.errors import BadInput
from sapwood.features.unit_tests.columns import TEST_COLUMNS
from sapwood.features.unit_tests.suite import Suite, build_project_suite
from sapwood.features.unit_tests.workspace.folder import Files, with_changes


@dataclass(frozen=True)
class Project:
    """A row has either a suite of snippets, or files for pytest."""

    files: Files
    suite: Suite | None
    test_files: Files
    test_ids: tuple[str, ...]  # If there are any, only these of pytest's tests count.


def read_project(task: Task, most_bytes: int, has_container: bool) -> Project:
    """Raises BadInput that names the row and what is wrong with it."""
    try:
        if is_blank(task.messages[-1]["content"]):
            raise BadInput("there is no prompt to say what to do; give a column `prompt`, or set data.prompt")
        return _build_project(task.columns, most_bytes, has_container)
    except BadInput as error:
        raise BadInput(f"{task.place}: workspace: {error}") from None


def _build_project(row: Mapping[str, Any], most_bytes: int, has_container: bool) -> Project:
    files, test_files = (_read_files(row, column, most_bytes) for column in ("files", "test_files"))
    if not files and not has_container:
        raise BadInput('there are no files; the column `files` must be like {"shop/prices.py": "..."}')
    if any(".git" in PurePosixPath(path).parts for path in files):
        raise BadInput("`files` has a `.git` folder, whose history may hold the answer; leave it out")
    has_snippets = any(row.get(column) for column in TEST_COLUMNS)
    if has_snippets == bool(test_files):
        raise BadInput("give either `tests`, a list of Python snippets, or `test_files`, a table for pytest")
    if has_snippets and has_container:
        raise BadInput("with env_options.runtime, give the hidden tests as `test_files`")
    if has_snippets:
        return Project(files, build_project_suite(row, _top_level_modules(files)), {}, ())
    test_ids = _decoded(row, "test_ids", [])
    if not isinstance(test_ids, list) or not all(isinstance(name, str) for name in test_ids):
        raise BadInput(f"`test_ids` must be a list of pytest's node ids (got {test_ids!r:.60})")
    return Project(files, None, test_files, tuple(test_ids))


def _decoded(row: Mapping[str, Any], column: str, if_blank: Any) -> Any:
    """Returns the column's list or table, under any spelling of its name."""
    _, value = first_of(row, (column,))
    return if_blank if is_blank(value) else decode_nested(value)


def _read_files(row: Mapping[str, Any], column: str, most_bytes: int) -> Files:
    table = _decoded(row, column, {})
    if not isinstance(table, Mapping):
        raise BadInput(f"`{column}` must be a table from path to text (got {table!r:.60})")
    # Parquet gives each row the paths of all other rows too, with null for their text.
    table = {path: text for path, text in table.items() if text is not None}
    for path, text in table.items():
        if not isinstance(path, str) or not isinstance(text, str):
            raise BadInput(f"`{column}` must be a table from path to text, but {path!r:.60} is {text!r:.60}")
    try:
        return with_changes({}, table, most_bytes)
    except ValueError as error:
        raise BadInput(f"`{column}`: {error}") from None


def _top_level_modules(files: Files) -> set[str]:
    paths = [path.removeprefix("src/") for path in files if path.endswith(".py")]
    return {path.partition("/")[0].removesuffix(".py") for path in paths}
