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
    """A position in a text that is being parsed. Each method moves past what it reads."""

    def __init__(self, text: str, position: int = 0) -> None:
        self.text = text
        self.position = position

    def take(self, expected: str) -> bool:
        """Skips white space, then moves past `expected` if it comes next. Returns whether it did."""
        self.match(_SPACE)
        if not self.text.startswith(expected, self.position):
            return False
        self.position += len(expected)
        return True

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Moves past `pattern` if it matches here, and returns the match."""
        match = pattern.match(self.text, self.position)
        if match:
            self.position = match.end()
        return match

    def expect(self, expected: str) -> None:
        """Skips white space and `expected`. Raises ValueError if something else comes next."""
        if not self.take(expected):
            raise ValueError(f"expected `{expected}` before {self._preview()!r}")

    def word(self) -> str:
        """Reads an unquoted name, or raises ValueError."""
        self.match(_SPACE)
        word = self.match(_WORD)
        if not word:
            raise ValueError(f"expected a name before {self._preview()!r}")
        return word[0]

    def json(self) -> Any:
        """Reads one JSON value, or raises ValueError."""
        self.match(_SPACE)
        try:
            value, self.position = json.JSONDecoder(strict=False).raw_decode(self.text, self.position)
        except ValueError as error:
            # The decoder's message may end with "at", for a position that is left out here.
            cause = re.sub(r"( starting)? at$", "", getattr(error, "msg", str(error)))
            raise ValueError(f"it is not valid JSON: {cause}") from None
        return value

    def literal(self) -> Any:
        """Reads one value in JSON's, Python's or Gemma 4's notation, or raises ValueError."""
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
        word = self.word()
        if word not in _CONSTANTS:
            raise ValueError(f"`{word:.20}` is not a value")
        return _CONSTANTS[word]

    def members(self, separator: str, closer: str) -> dict[str, Any]:
        """Reads pairs such as `a: 1, b: 2` or `a=1, b=2`, up to and including the bracket `closer`."""
        members = {}
        while not self.take(closer):
            key = self._string()
            if key is None:
                key = self.word()
            self.expect(separator)
            members[key] = self.literal()
            self._comma_or(closer)
        return members

    def _preview(self) -> str:
        return self.text[self.position : self.position + 20]

    def _comma_or(self, closer: str) -> None:
        """Moves past a comma, or else checks that `closer` comes next and stops before it."""
        if not self.take(","):
            self.expect(closer)
            self.position -= len(closer)

    def _string(self) -> str | None:
        """Reads a quoted string, or returns None if none starts here."""
        if self.take(_GEMMA_QUOTE):
            start = self.position
            end = self.text.find(_GEMMA_QUOTE, start)
            if end < 0:
                raise ValueError("a string does not end")
            self.position = end + len(_GEMMA_QUOTE)
            return self.text[start:end]
        start = self.position
        for quotes in ('"""', "'''"):
            if self.text.startswith(quotes, start) and (end := self.text.find(quotes, start + 3)) > 0:
                self.position = end + 3
                return _python_string(self.text[start : self.position])
        quoted = self.match(_STRING)
        if not quoted:
            return None
        try:
            return str(json.loads(quoted[0], strict=False))
        except ValueError:  # Some templates leave the line breaks in a string unescaped.
            return _python_string(quoted[0].replace("\n", "\\n").replace("\r", "\\r"))


def _python_string(source: str) -> str:
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of escapes such as \d, but keeps them.
            return str(ast.literal_eval(source))
    except SyntaxError as error:
        raise ValueError(f"a string cannot be read: {error.msg}") from None


def read_literal(text: str) -> Any:
    """Returns the value that the whole text spells. Raises ValueError unless it spells exactly one."""
    cursor = Cursor(text)
    value = cursor.literal()
    if text[cursor.position :].strip():
        raise ValueError("text follows the value")
    return value
