"""Fills a `data.prompt` template from a row. Unlike str.format, it leaves LaTeX's and JSON's braces alone."""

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


class _Placeholder(NamedTuple):
    """A `{path}` or `{path:spec}` in a template."""

    path: str
    spec: str | None
    optional: bool  # A superscript or subscript such as x^{n} stays as it is if there is no column n.


class _ParsedTemplate(NamedTuple):
    """A template, cut into literal text and placeholders."""

    pieces: list[str | _Placeholder]
    latex_arguments: list[str]  # These names were left as text, because they follow a LaTeX command.


@lru_cache(maxsize=64)
def _parse(template: str) -> _ParsedTemplate:
    pieces: list[str | _Placeholder] = []
    latex_arguments = []
    open_braces = []  # Each is "{" or "{{". Only a doubled brace is closed by a doubled one, as JSON needs.
    position = 0
    while token := _TOKEN.match(template, position):
        before = template[:position]
        position = token.end()
        if token["path"] and _AFTER_COMMAND.search(before):
            pieces.append(token[0])
            # Filling in \boxed{answer} would give the answer away, so no warning should suggest it.
            if not before.endswith("\\boxed"):
                latex_arguments.append(token["path"])
        elif token["path"]:
            pieces.append(_Placeholder(token["path"], token["spec"], optional=before.endswith(("^", "_"))))
        elif token[0] in ("{", "{{"):
            open_braces.append(token[0])
            pieces.append("{")
        else:
            pieces.append(token[0])
            if token[0] == "}" and open_braces:
                opening = open_braces.pop()
                if opening == "{{" and template.startswith("}", position):
                    position += 1
    return _ParsedTemplate(pieces, latex_arguments)


@lru_cache(maxsize=64)
def fields(template: str) -> list[str]:
    """Returns the column paths that the template fills in. A bare column name has none."""
    return [piece.path for piece in _parse(template).pieces if isinstance(piece, _Placeholder)]


def unfilled_columns(template: str, row: Mapping[str, Any]) -> list[str]:
    """Returns the row's columns that the template names but leaves unfilled, as LaTeX arguments."""
    return [path for path in _parse(template).latex_arguments if lookup(row, path) is not MISSING]


def fill(template: str, row: Mapping[str, Any], place: str, key: str = "data.prompt") -> str:
    """Returns the template with the row's values in it. Raises BadInput for a missing or null column."""
    pieces = _parse(template).pieces
    return "".join(
        piece if isinstance(piece, str) else _value_text(piece, row, place, key) for piece in pieces
    )


def _value_text(placeholder: _Placeholder, row: Mapping[str, Any], place: str, key: str) -> str:
    value = lookup(row, placeholder.path)
    written = f"{{{placeholder.path}}}"
    if value is MISSING and placeholder.optional:
        return written
    if value is MISSING:
        hint = nearest(placeholder.path, map(str, row))
        problem = f"but the row has no such column; {hint} (for braces, write {{{written}}})"
    elif value is None or (isinstance(value, float) and is_blank(value)):
        problem = "which has no value in this row"
    else:
        try:
            return format(value, placeholder.spec) if placeholder.spec else as_text(value)
        except (ValueError, TypeError):
            problem = f"but {value!r:.60} cannot be formatted as `{placeholder.spec}`"
    raise BadInput(f"{place}: {key} uses {written}, {problem}")


def as_text(value: Any) -> str:
    """Returns a string unchanged, and any other value as JSON in which numbers keep their spelling."""
    if isinstance(value, bool) or value is None:
        return json.dumps(value)
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_quoted(key)}: {_quoted(member)}" for key, member in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_quoted, value)) + "]"
    return str(value)


def _quoted(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else as_text(value)
