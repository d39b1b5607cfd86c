"""Reads CSV and TSV files as spreadsheets save them. Cells stay strings, except those that hold JSON."""

import csv
import io
import re
from collections.abc import Callable, Collection, Iterator
from itertools import islice
from typing import Any

from sapwood.data.columns import ANSWERS, CONVERSATIONS, EXACT_NAMES, PROMPTS, SIDES, normalise_name
from sapwood.data.evidence import COLUMNS as EVIDENCE_COLUMNS
from sapwood.data.nested import parse
from sapwood.errors import BadInput

_HEADER_WITHIN_LINES = 30
_ANY_TEXT = re.compile(r"\s*\S")
_LIST = re.compile(r"\s*\[")
_LIST_OR_OBJECT = re.compile(r"\s*[\[{]")
# A bracket alone is not enough here, because a prompt may well begin with "[Note]".
_LIST_OF_MESSAGES = re.compile(r"\s*\[\s*\{\s*[\"'](role|content)\b")
# A cell in one of these columns is read as JSON if its start matches the column's pattern.
_JSON_CELLS = {
    **dict.fromkeys(
        ("messages", "tests", "test_list", "triples", "tools", "completion_ids", "interactions"), _ANY_TEXT
    ),
    **dict.fromkeys(("answers", "golden_answers", "reward_model", "extra_info"), _LIST_OR_OBJECT),
    **dict.fromkeys(("gold_ids", "demonstration", "tripleset", "evidence"), _LIST),
    **dict.fromkeys(("prompt", "completion", "chosen", "rejected"), _LIST_OF_MESSAGES),
}


def csv_rows(text: str, name: str, wanted: Collection[str], tabs: bool) -> Iterator[tuple[str, Any]]:
    """Yields each row of the file called `name`, with its place, such as "train.csv line 3".

    `wanted` lists the columns that the recipe names, which help to find the header. `tabs` makes the tab the
    preferred separator.
    """
    csv.field_size_limit(2**31 - 1)
    lines = io.StringIO(text, newline="")
    first_lines = list(islice(lines, _HEADER_WITHIN_LINES))
    header_index, separator = _find_header(first_lines, wanted, tabs)
    # A file that was typed by hand often has spaces after its separators, as in "question, answer".
    has_spaces = bool(first_lines) and f"{separator} " in first_lines[header_index]
    lines.seek(0)
    reader = csv.reader(
        islice(lines, header_index, None), delimiter=separator, skipinitialspace=has_spaces, strict=True
    )
    records = _records(reader, name, header_index)

    place, header = next(records, (name, []))
    header = [cell.strip() for cell in header]
    for column in header:
        if column and header.count(column) > 1:
            raise BadInput(f"{place}: two columns are called `{column}`")
    width = max((number for number, column in enumerate(header, 1) if column), default=0)
    json_columns = {
        column: _JSON_CELLS[normalise_name(column)]
        for column in header
        if normalise_name(column) in _JSON_CELLS
    }

    for place, cells in records:
        if len(cells) < width or "".join(cells[width:]).strip():
            raise BadInput(
                f"{place}: the header has {width} columns ({', '.join(header[:width])}), and this row "
                f"{len(cells)}. A cell that holds {separator!r} or a line break must be in double quotes"
            )
        if cells == header:  # Files that were concatenated repeat their header.
            continue
        row: dict[str, Any] = dict(zip(header, cells, strict=False))
        row.pop("", None)  # A column without a name is an index, or is empty.
        for column, json_start in json_columns.items():
            if json_start.match(row[column]):
                row[column] = _parse_cell(row[column], f"{place}: the `{column}` cell")
        yield place, row


def _find_header(lines: list[str], wanted: Collection[str], tabs: bool) -> tuple[int, str]:
    """Returns the index of the header line, and its separator.

    The header is the first line that names a known column, or else the first line that has any text.
    """
    known = {normalise_name(path) for path in (*PROMPTS, *ANSWERS, *EXACT_NAMES, *EVIDENCE_COLUMNS, *wanted)}
    known |= {re.split(r"[.\[]", path)[0] for path in known}
    separators = "\t,;|" if tabs else ",;\t|"
    split_lines = [
        {separator: next(csv.reader([line], delimiter=separator), []) for separator in separators}
        for line in lines
    ]
    header_tests: list[Callable[[str], bool]] = [
        lambda cell: normalise_name(cell) in known,
        # These names come second, because a title above the header may well be "Conversations".
        lambda cell: normalise_name(cell) in (*CONVERSATIONS, *SIDES),
        lambda cell: bool(cell.strip()),
    ]
    for is_column_name in header_tests:
        for index, cells_by_separator in enumerate(split_lines):
            cell_counts = {
                separator: len(cells)
                for separator, cells in cells_by_separator.items()
                if any(map(is_column_name, cells))
            }
            if cell_counts:
                return index, max(cell_counts, key=lambda separator: cell_counts[separator])
    return 0, ","


def _records(reader: Any, name: str, skipped_lines: int) -> Iterator[tuple[str, list[str]]]:
    """Yields the place and the cells of each record that is not blank. A record may span several lines."""
    line = skipped_lines + 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield f"{name} line {line}", cells
            line = skipped_lines + reader.line_num + 1
    except csv.Error as error:
        raise BadInput(
            f"{name} line {line}: a quoted cell is not closed properly ({error}). "
            'Inside a quoted cell, write each " as ""'
        ) from None


def _parse_cell(cell: str, where: str) -> Any:
    try:
        value = parse(cell)
    except ValueError as error:
        problem = str(error)
    else:
        if isinstance(value, list | dict):
            return value
        problem = "it is a single value"
    raise BadInput(f'{where} must be a JSON list or object, such as ["a", "b"]: {problem} (got {cell!r:.60})')
