"""Reads the values in a tool call that are not quite JSON: Python's literals, and Gemma 4's."""

import ast
import json
import re
import warnings
from typing import Any

_SPACE = re.compile(r"\s*")
_GEMMA_QUOTE = '<|"|>'
_STRING = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'""", re.S)
_NUMBER = re.compile(r"-?(?:\d+(\.\d*)?|(\.\d+))([eE][-+]?\d+)?")
_WORD = re.compile(r"[\w.$-]+")
_CONSTANTS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
_CLOSERS = {"[": "]", "(": ")"}


class Cursor:
    """A place in a text. Each method moves past what it reads, or raises ValueError."""

    def __init__(self, text: str, at: int = 0) -> None:
        self.text, self.at = text, at

    def take(self, expected: str) -> bool:
        self.match(_SPACE)
        found = self.text.startswith(expected, self.at)
        self.at += len(expected) * found
        return found

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.text, self.at):
            self.at = found.end()
        return found

    def expect(self, expected: str) -> None:
        if not self.take(expected):
            raise ValueError(f"expected `{expected}` before {self.text[self.at : self.at + 20]!r}")

    def word(self) -> str:
        self.match(_SPACE)
        if not (found := self.match(_WORD)):
            raise ValueError(f"expected a name before {self.text[self.at : self.at + 20]!r}")
        return found[0]

    def json(self) -> Any:
        self.match(_SPACE)
        try:
            value, self.at = json.JSONDecoder(strict=False).raw_decode(self.text, self.at)
        except ValueError as error:
            cause = re.sub(r"( starting)? at$", "", getattr(error, "msg", str(error)))  # a place followed
            raise ValueError(f"it is not valid JSON: {cause}") from None
        return value

    def literal(self) -> Any:
        if self.take("{"):
            return self.members(":", "}")
        for opener, closer in _CLOSERS.items():
            if self.take(opener):
                items = []
                while not self.take(closer):
                    items.append(self.literal())
                    self._comma_or(closer)
                return items
        if (text := self._string()) is not None:
            return text
        if number := self.match(_NUMBER):
            return float(number[0]) if any(number.groups()) else int(number[0])
        if (word := self.word()) not in _CONSTANTS:
            raise ValueError(f"`{word:.20}` is not a value")
        return _CONSTANTS[word]

    def members(self, separator: str, closer: str) -> dict[str, Any]:
        """Keys, each with its value, up to the closing bracket."""
        found = {}
        while not self.take(closer):
            key = self.word() if (quoted := self._string()) is None else quoted
            self.expect(separator)
            found[key] = self.literal()
            self._comma_or(closer)
        return found

    def _comma_or(self, closer: str) -> None:
        if not self.take(","):
            self.expect(closer)
            self.at -= len(closer)

    def _string(self) -> str | None:
        if self.take(_GEMMA_QUOTE):
            start, end = self.at, self.text.find(_GEMMA_QUOTE, self.at)
            if end < 0:
                raise ValueError("a string does not end")
            self.at = end + len(_GEMMA_QUOTE)
            return self.text[start:end]
        for quotes in ('"""', "'''"):
            if self.text.startswith(quotes, self.at) and (end := self.text.find(quotes, self.at + 3)) > 0:
                start, self.at = self.at, end + 3
                return _python_string(self.text[start : self.at])
        if not (found := self.match(_STRING)):
            return None
        try:
            return str(json.loads(found[0], strict=False))
        except ValueError:  # some templates leave line breaks in a string as they are
            return _python_string(found[0].replace("\n", "\\n").replace("\r", "\\r"))


def _python_string(source: str) -> str:
    try:
        with warnings.catch_warnings(action="ignore"):  # of escapes such as \d, which Python keeps
            return str(ast.literal_eval(source))
    except SyntaxError as error:
        raise ValueError(f"a string cannot be read: {error.msg}") from None


def read_literal(text: str) -> Any:
    """The one value that the whole text spells. Raises ValueError."""
    cursor = Cursor(text)
    value = cursor.literal()
    if text[cursor.at :].strip():
        raise ValueError("text follows the value")
    return value
