"""Reads JSON and JSON Lines, keeping the spelling of numbers."""

import json
import re
from collections.abc import Iterator
from typing import Any

from sapwood.errors import BadInput

_NON_SPACE = re.compile(r"\S")
_ROW_LIST_KEYS = ("data", "rows", "tasks", "records", "items", "examples", "questions")


class SpeltFloat(float):
    """A number that prints as its file spelt it: 1.50 and 1e3, not 1.5 and 1000.0."""

    __slots__ = ("spelling",)
    spelling: str

    def __repr__(self) -> str:
        return self.spelling


def _parse_float(text: str) -> float:
    value = float(text)
    if repr(value) == text:
        return value
    spelt = SpeltFloat(value)
    spelt.spelling = text
    return spelt


def _dict_without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"the key `{max(members, key=names.count)}` occurs twice")
    return members


DECODER = json.JSONDecoder(parse_float=_parse_float, object_pairs_hook=_dict_without_duplicates)


def explain_json_error(error: ValueError | RecursionError) -> str:
    """Words an error of DECODER for a message to the user."""
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
    return "it is nested too deeply" if isinstance(error, RecursionError) else str(error)


def json_rows(text: str, name: str) -> Iterator[tuple[str, Any]]:
    """Yields each row of the file called `name`, with its place, such as "train.jsonl line 3".

    The content decides whether the file is one list of rows or one row a line, because `.json` files often
    hold lines and `.jsonl` files lists.
    """
    line = 1
    start = end = 0  # These bound the value that was read last.
    while next_value := _NON_SPACE.search(text, end):
        is_first = end == 0
        line += text.count("\n", start, next_value.start())
        start = next_value.start()
        try:
            value, end = DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise BadInput(f"{name} line {line}: not valid JSON: {explain_json_error(error)}") from None
        is_whole_file = is_first and not _NON_SPACE.search(text, end)
        rows = _rows_in_document(value, name) if is_whole_file else None
        if rows is None:
            yield f"{name} line {line}", value
        else:
            for number, row in enumerate(rows, 1):
                yield f"{name} row {number}", row


def _rows_in_document(document: Any, name: str) -> list[Any] | None:
    """Returns the rows of a list, or of an object such as {"data": [...]}. Returns None for a single row."""
    if isinstance(document, dict) and name.lower().removesuffix(".gz").endswith(".json"):
        for key in _ROW_LIST_KEYS:
            rows = document.get(key)
            if isinstance(rows, list) and all(isinstance(row, dict) for row in rows):
                return rows
    return document if isinstance(document, list) else None
