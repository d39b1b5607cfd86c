"""Reads tool calls that a chat template writes in markup of its own, which is learned from one example.

Two shapes are known: the tool's name followed by JSON, and the name followed by a tag for each argument.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

EXAMPLE_NAME = "trial_tool"
EXAMPLE_ARGUMENTS = {"first_key": "first value", "second_key": [1, 2]}

_LAST_TAG = r"([<\[][^<\[]*)"
_EXAMPLE = re.compile(
    rf"{_LAST_TAG}{EXAMPLE_NAME}"
    r'(?:([^{]*?)\{\s*"first_key"'
    rf"|.*?{_LAST_TAG}first_key(.+?)first value\s*(<[^<]*>))",
    re.S,
)


def _loosely(text: str) -> str:
    return r"\s*".join(map(re.escape, text.split()))


@dataclass(frozen=True)
class Markup:
    opener: str  # stands before the tool's name
    before_json: str | None
    argument: tuple[str, str, str] | None  # what stands before a key, before its value, and after it

    @classmethod
    def learn(cls, written: str) -> "Markup | None":
        """From the template's rendering of the example call, if reading that back gives the example."""
        if not (found := _EXAMPLE.search(written)):
            return None
        markup = cls(found[1].strip(), found[2], (found[3], found[4], found[5]) if found[3] else None)
        try:
            return markup if list(markup.read(written, {})) == [(EXAMPLE_NAME, EXAMPLE_ARGUMENTS)] else None
        except ValueError:
            return None

    def read(self, reply: str, text_arguments: Mapping[str, set[str]]) -> Iterator[tuple[str, Any]]:
        """Each call's name and arguments. Raises ValueError at one that is broken."""
        for call in reply.split(self.opener)[1:]:
            if not (start := re.match(r"\s*([\w.-]+)(.*)", call, re.S)):
                raise ValueError("it names no tool")
            name, body = start.groups()
            if self.argument:
                yield name, dict(self._tagged(body, text_arguments.get(name, set())))
            else:
                body = body.lstrip().removeprefix((self.before_json or "").strip()).lstrip()
                yield name, json.JSONDecoder(strict=False).raw_decode(body)[0]

    def _tagged(self, body: str, texts: set[str]) -> Iterator[tuple[str, Any]]:
        assert self.argument
        before_key, before_value, after = map(_loosely, self.argument)
        for key, value, closed in re.findall(
            rf"{before_key}(?:([\w.-]+){before_value}\n?(.*?)\n?({after}|\Z))?", body, re.S
        ):
            if not closed:
                raise ValueError(f"an argument does not end with {self.argument[2]}")
            try:
                yield key, value if key in texts else json.loads(value, strict=False)
            except ValueError:
                yield key, value
