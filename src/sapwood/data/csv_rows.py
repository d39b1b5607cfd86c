"""Reads CSV and TSV as spreadsheets save them. Cells stay strings, but for those that hold JSON."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any

from sapwood.data.columns import ANSWERS, CONVERSATIONS, FIXED, PROMPTS, SIDES, fold
from sapwood.data.evidence import COLUMNS
from sapwood.data.nested import parse
from sapwood.errors import BadInput

_HEADER_WITHIN_LINES = 30
_ALWAYS, _LIST_OR_OBJECT = re.compile(r"\s*\S"), re.compile(r"\s*[\[{]")
# What the start of a cell must look like to be read as JSON. A prompt may well begin "[Note]".
_JSON_CELLS = {
    **dict.fromkeys(
        ("messages", "tests", "test_list", "triples", "tools", "completion_ids", "interactions"), _ALWAYS
    ),
    **dict.fromkeys(("answers", "golden_answers", "reward_model", "extra_info"), _LIST_OR_OBJECT),
    **dict.fromkeys(("gold_ids", "demonstration", "tripleset", "evidence"), re.compile(r"\s*\[")),
    **dict.fromkeys(
        ("prompt", "completion", "chosen", "rejected"), re.compile(r"\s*\[\s*\{\s*[\"'](role|content)\b")
    ),
}


def csv_rows(text: str, name: str, wanted: Collection[str], tabs: bool) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(2**31 - 1)
    lines = io.StringIO(text, newline="")
    top = list(islice(lines, _HEADER_WITHIN_LINES))
    skipped, separator = _find_header(top, wanted, tabs)
    spaced = bool(top) and f"{separator} " in top[skipped]  # typed by hand, as "question, answer"
    lines.seek(0)
    reader = csv.reader(
        islice(lines, skipped, None), delimiter=separator, skipinitialspace=spaced, strict=True
    )
    records = _records(reader, name, skipped)
    place, header = next(records, (name, []))
    header = [cell.strip() for cell in header]
    for column in filter(None, header):
        if header.count(column) > 1:
            raise BadInput(f"{place}: two columns are called `{column}`")
    width = max((number for number, column in enumerate(header, 1) if column), default=0)
    structured = [(column, _JSON_CELLS[fold(column)]) for column in header if fold(column) in _JSON_CELLS]
    for place, cells in records:
        if len(cells) < width or "".join(cells[width:]).strip():
            raise BadInput(
                f"{place}: the header has {width} columns ({', '.join(header[:width])}), and this row "
                f"{len(cells)}. A cell that holds {separator!r} or a line break must be in double quotes"
            )
        if cells == header:  # files that were joined end to end
            continue
        row: dict[str, Any] = dict(zip(header, cells, strict=False))
        row.pop("", None)  # an index, or an empty column
        for column, start in structured:
            if start.match(row[column]):
                row[column] = _parse_cell(row[column], f"{place}: the `{column}` cell")
        yield place, row


def _find_header(lines: list[str], wanted: Collection[str], tabs: bool) -> tuple[int, str]:
    """The first line that names a known column, or else the first with text; and its separator."""
    known = {fold(path) for path in (*PROMPTS, *ANSWERS, *FIXED, *COLUMNS, *wanted)}
    known |= {re.split(r"[.\[]", path)[0] for path in known}
    splits = [
        {mark: next(csv.reader([line], delimiter=mark), []) for mark in ("\t,;|" if tabs else ",;\t|")}
        for line in lines
    ]
    others = (*CONVERSATIONS, *SIDES)  # second, since a title may well be "Conversations"
    for is_name in (lambda cell: fold(cell) in known, lambda cell: fold(cell) in others, str.strip):
        for number, split in enumerate(splits):
            marks = [mark for mark, cells in split.items() if any(map(is_name, cells))]
            if marks:
                return number, max(marks, key=lambda mark: len(split[mark]))
    return 0, ","


def _records(reader: Any, name: str, above: int) -> Iterator[tuple[str, list[str]]]:
    line = above + 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield f"{name} line {line}", cells
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise BadInput(
            f"{name} line {line}: a quoted cell is not closed properly ({error}). "
            'Inside a quoted cell, write each " as ""'
        ) from None


def _parse_cell(cell: str, what: str) -> Any:
    try:
        value = parse(cell)
    except ValueError as error:
        problem = str(error)
    else:
        if isinstance(value, list | dict):
            return value
        problem = "it is a single value"
    raise BadInput(f'{what} must be a JSON list or object, such as ["a", "b"]: {problem} (got {cell!r:.60})')
