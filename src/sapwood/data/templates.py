"""Fills a prompt template from a row. Unlike str.format, it lives with the braces of LaTeX and JSON."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from sapwood.data.columns import MISSING, is_blank, lookup
from sapwood.errors import BadInput
from sapwood.settings import nearest

_PATH = r"[^\W\d][\w -]*+(?:\.\w++|\[[\w'\"]++\])*+"
_TOKEN = re.compile(rf"\{{(?P<path>{_PATH})(?::(?P<spec>[<>^+,\d.]++[a-z%]?))?\}}|\{{\{{|[{{}}]|[^{{}}]+")
# A shell leaves "\n" as two characters, and that is no LaTeX command.
_AFTER_COMMAND = re.compile(r"\\(?!n$)[A-Za-z]+(?:\[[^\]]*\])?(?:\{[^{}]*\})*\Z")


class Field(NamedTuple):
    path: str
    spec: str | None
    optional: bool  # x^{n} stays as it is if there is no column n


@lru_cache(maxsize=64)
def _parse(template: str) -> tuple[list[str | Field], list[str]]:
    """The pieces, and the names that were left alone because they are a LaTeX command's argument."""
    pieces: list[str | Field] = []
    arguments, doubled, at = [], [], 0
    while token := _TOKEN.match(template, at):
        before, at = template[:at], token.end()
        if token["path"] and _AFTER_COMMAND.search(before):
            # Filling in \boxed{answer} would give the answer away.
            pieces.append(token[0])
            arguments += [] if before.endswith("\\boxed") else [token["path"]]
        elif token["path"]:
            pieces.append(Field(token["path"], token["spec"], optional=before.endswith(("^", "_"))))
        elif token[0] in ("{", "{{"):
            doubled.append(token[0] == "{{")
            pieces.append("{")
        else:
            pieces.append(token[0])
            if token[0] == "}" and doubled and doubled.pop() and template.startswith("}", at):
                at += 1
    return pieces, arguments


@lru_cache(maxsize=64)
def fields(template: str) -> list[str]:
    return [piece.path for piece in _parse(template)[0] if isinstance(piece, Field)]


def unfilled(template: str, row: Mapping[str, Any]) -> list[str]:
    """Columns that the writer of the template may have expected to be filled in."""
    return [path for path in _parse(template)[1] if lookup(row, path) is not MISSING]


def fill(template: str, row: Mapping[str, Any], place: str) -> str:
    return "".join(
        piece if isinstance(piece, str) else _text(piece, row, place) for piece in _parse(template)[0]
    )


def _text(field: Field, row: Mapping[str, Any], place: str) -> str:
    value, written = lookup(row, field.path), f"{{{field.path}}}"
    if value is MISSING and field.optional:
        return written
    if value is MISSING:
        hint = nearest(field.path, map(str, row))
        problem = f"but the row has no such column; {hint} (for braces, write {{{written}}})"
    elif value is None or (isinstance(value, float) and is_blank(value)):
        problem = "which has no value in this row"
    else:
        try:
            return format(value, field.spec) if field.spec else as_text(value)
        except (ValueError, TypeError):
            problem = f"but {value!r:.60} cannot be formatted as `{field.spec}`"
    raise BadInput(f"{place}: data.prompt uses {written}, {problem}")


def as_text(value: Any) -> str:
    """Text as it is, and anything else as JSON in which numbers keep their spelling."""
    if isinstance(value, bool) or value is None:
        return json.dumps(value)
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_quoted(key)}: {_quoted(member)}" for key, member in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_quoted, value)) + "]"
    return str(value)


def _quoted(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else as_text(value)
