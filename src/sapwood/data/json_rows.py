"""Reads JSON and JSON Lines, keeping the spelling of numbers."""

import json
import re
from collections.abc import Iterator
from typing import Any

from sapwood.errors import BadInput

_START = re.compile(r"\S")
_WRAPPERS = ("data", "rows", "tasks", "records", "items", "examples", "questions")


class SpeltFloat(float):
    """A number that prints as its file spelt it: 1.50 and 1e3, not 1.5 and 1000.0."""

    __slots__ = ("spelling",)
    spelling: str

    def __repr__(self) -> str:
        return self.spelling


def _number(text: str) -> float:
    if repr(value := float(text)) == text:
        return value
    spelt = SpeltFloat(value)
    spelt.spelling = text
    return spelt


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"the key `{max(members, key=names.count)}` occurs twice")
    return members


DECODER = json.JSONDecoder(parse_float=_number, object_pairs_hook=_object)


def explain(error: ValueError | RecursionError) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
    return "it is nested too deeply" if isinstance(error, RecursionError) else str(error)


def json_rows(text: str, name: str) -> Iterator[tuple[str, Any]]:
    """The content decides the layout, because `.json` files often hold lines and `.jsonl` files lists."""
    line, counted, end = 1, 0, 0
    while found := _START.search(text, end):
        first, start = end == 0, found.start()
        line += text.count("\n", counted, start)
        counted = start
        try:
            value, end = DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise BadInput(f"{name} line {line}: not valid JSON: {explain(error)}") from None
        if first and not _START.search(text, end) and (rows := _listed_rows(value, name)) is not None:
            yield from ((f"{name} row {number}", row) for number, row in enumerate(rows, 1))
        else:
            yield f"{name} line {line}", value


def _listed_rows(document: Any, name: str) -> list[Any] | None:
    if isinstance(document, dict) and name.lower().removesuffix(".gz").endswith(".json"):
        for key in _WRAPPERS:
            if isinstance(rows := document.get(key), list) and all(isinstance(row, dict) for row in rows):
                return rows
    return document if isinstance(document, list) else None
