"""The ways in which chat templates write a tool call. Each is learned from the template's own example.

A syntax finds where a call opens, and reads on from there. So a value may hold any text, even the marks of a
call or of reasoning.
"""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from sapwood.chat.calls import (
    Call,
    Schemas,
    call_from_json,
    has_type,
    make_call,
    parameters_of,
    schema_of,
    types_of,
)
from sapwood.chat.literals import Cursor, read_literal
from sapwood.chat.template import shared_length

EXAMPLE_NAME = "trial_tool"
EXAMPLE_ARGUMENTS = {"first_key": "first value", "second_key": [1, 2]}

TAG = re.compile(r"<[^<>]*>|\[/?[A-Z_]+\]")
_LAST_TAG = r"([<\[][^<\[]*)"
_PYTHON_CALL = re.compile(r"[\s,;]*([\w.-]+)\(")


class Syntax(Protocol):
    @property
    def name(self) -> str:
        """For `check` and the docs."""

    def opener(self, tools: Schemas) -> str:
        """A pattern for the start of a call."""

    def read(self, cursor: Cursor, opened: str, tools: Schemas) -> list[Call]:
        """The calls that follow the opener's text. Raises ValueError if they are malformed."""


def _loosely(text: str) -> str:
    return r"\s*".join(map(re.escape, text.split()))


@dataclass(frozen=True)
class JsonObject:
    """`<tool_call>{"name": "add", "arguments": {"a": 1}}`, or a list of such. Llama writes no marker."""

    marker: str
    name = "JSON"

    def opener(self, tools: Schemas) -> str:
        bare = r'(?:\A|(?<=</think>))\s*(?:<\|\w+\|>)?\s*(?=\[?\s*\{\s*"(?:name|type)")'
        return re.escape(self.marker) or bare

    def read(self, cursor: Cursor, opened: str, tools: Schemas) -> list[Call]:
        values = [cursor.json()]
        while cursor.match(re.compile(r'[\s,;]*(?=\{\s*"(?:name|type)")')):
            values.append(cursor.json())
        listed = [value if isinstance(value, list) and value else [value] for value in values]
        return [call_from_json(one) for several in listed for one in several]


@dataclass(frozen=True)
class NameThenObject:
    """Mistral's `[TOOL_CALLS]add[ARGS]{"a": 1}`, gpt-oss's `to=functions.add`, Gemma 4's `call:add{a:1}`."""

    marker: str
    is_json: bool

    @property
    def name(self) -> str:
        return "name, then JSON" if self.is_json else "name, then an object"

    def opener(self, tools: Schemas) -> str:
        # gpt-oss also addresses tools outside that namespace, and should hear that there are none.
        return re.escape(self.marker).replace(r"functions\.", r"(?:functions\.)?")

    def read(self, cursor: Cursor, opened: str, tools: Schemas) -> list[Call]:
        name = cursor.word()
        if not cursor.match(re.compile(r"[^{}]{0,100}(?=\{)")):
            raise ValueError(f"no object of arguments follows `{name:.40}`")
        return [make_call(name, cursor.json() if self.is_json else cursor.literal())]


@dataclass(frozen=True)
class PythonCalls:
    """OLMo 3's `<function_calls>add(a=1)`, and LFM2's `[add(a=1), add(a=2)]`."""

    marker: str
    name = "Python calls"

    def opener(self, tools: Schemas) -> str:
        return re.escape(self.marker)

    def read(self, cursor: Cursor, opened: str, tools: Schemas) -> list[Call]:
        in_list, calls = cursor.take("["), []
        while found := cursor.match(_PYTHON_CALL):
            calls.append(make_call(found[1], cursor.members("=", ")")))
        if not calls:
            raise ValueError("a call is written as name(key=value)")
        if in_list:
            cursor.take(",")
            cursor.expect("]")
        return calls


@dataclass(frozen=True)
class TaggedArguments:
    """Qwen3.5's `<function=add><parameter=a>1</parameter>`, and its relatives in GLM and DeepSeek."""

    marker: str
    after_name: str  # this and the next three are patterns
    before_key: str
    before_value: str
    after_value: str
    closer: str  # of the call
    name = "a tag for each argument"

    def opener(self, tools: Schemas) -> str:
        return re.escape(self.marker)

    def read(self, cursor: Cursor, opened: str, tools: Schemas) -> list[Call]:
        name, arguments = cursor.word(), {}
        parameters = parameters_of(schema_of(name, tools))
        cursor.match(re.compile(rf"\s*{self.after_name}"))
        # A value ends only at a closing tag after which the call can go on, so it may hold such tags.
        follows = rf"(?=\s*(?:{self.before_key}|{re.escape(self.closer)}|\Z))"
        argument = re.compile(rf"([\w.$-]+){self.before_value}(.*?){self.after_value}{follows}", re.S)
        while cursor.match(re.compile(rf"\s*{self.before_key}")):
            if not (found := cursor.match(argument)):
                raise ValueError(f"an argument of `{name:.40}` does not end")
            arguments[found[1]] = typed_value(found[2], parameters.get(found[1]))
        cursor.expect(self.closer)
        return [make_call(name, arguments)]


def typed_value(text: str, parameter: Any) -> Any:
    """A bare value does not show whether it is text, so the tool's schema decides."""
    types = types_of(parameter)
    with contextlib.suppress(ValueError, RecursionError):
        value = read_literal(text)
        others = types - {"string"}
        if "string" not in types or (others and has_type(value, others)):
            return value
    return text


def candidates(written: str) -> Iterator[Syntax]:
    """The syntaxes that the template's rendering of the example call may be in."""
    name_key = rf'(\S*?)\s*\[?\s*\{{[^{{]*?"(?:tool_)?name": ?"{EXAMPLE_NAME}",\s*"(?:arg|parameters)'
    if found := re.search(name_key, written):
        yield JsonObject(tag[0] if (tag := re.search(rf"(?:{TAG.pattern})$", found[1])) else "")
    before, _, after = written.rpartition(EXAMPLE_NAME)
    if found := re.search(rf"({TAG.pattern})\s*\[?$", before):
        yield PythonCalls(found[1])
    if found := re.search(rf"{_LAST_TAG}$", before) or re.search(r"(\S+)$", before):
        marker = found[1].strip()
        yield from (NameThenObject(marker, is_json) for is_json in (True, False))
        if tagged := _learn_tags(marker, after):
            yield tagged


def _learn_tags(marker: str, after_name: str) -> TaggedArguments | None:
    shape = (
        rf"(.*?){_LAST_TAG}first_key(.+?)first value(\s*<[^<]*>)"
        rf".*?second_key(.+?)\[1, ?2\]\4\s*({TAG.pattern})?"
    )
    if not (found := re.match(shape, after_name, re.S)):
        return None
    name_end, before_key, before_text, after_value, before_list, closer = found.groups()
    between = _loosely(before_text)
    if before_text != before_list:  # DeepSeek says there whether the value is a string
        between = _loosely(before_text[: shared_length(before_text, before_list)]) + r"[^>]*>"
    # Line breaks around a value are dropped only where the template puts them there.
    between += r"\n?" * before_text.endswith("\n")
    ending = r"\n?" * after_value.startswith("\n") + _loosely(after_value)
    return TaggedArguments(marker, _loosely(name_end), _loosely(before_key), between, ending, closer or "")
