"""Parses the syntaxes in which chat templates write tool calls, and finds which one a template may use.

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
    """A parser for one way of writing tool calls."""

    @property
    def name(self) -> str:
        """The name by which `sapwood check` and the docs call this syntax."""

    def opener(self, tools: Schemas) -> str:
        """Returns a regular expression that matches the start of a call."""

    def read(self, cursor: Cursor, opener_text: str, tools: Schemas) -> list[Call]:
        """Reads the calls from a cursor that is just past the opener. Raises ValueError if malformed."""


def _spacing_tolerant(text: str) -> str:
    """Returns a regular expression that matches the text however much white space is between its words."""
    return r"\s*".join(map(re.escape, text.split()))


@dataclass(frozen=True)
class JsonObject:
    """Reads `<tool_call>{"name": "add", "arguments": {"a": 1}}`, or a list of such objects after the marker.

    Llama writes no marker, so its call is recognised at the start of the answer.
    """

    marker: str
    name = "JSON"

    def opener(self, tools: Schemas) -> str:
        if self.marker:
            return re.escape(self.marker)
        return r'(?:\A|(?<=</think>))\s*(?:<\|\w+\|>)?\s*(?=\[?\s*\{\s*"(?:name|type)")'

    def read(self, cursor: Cursor, opener_text: str, tools: Schemas) -> list[Call]:
        values = [cursor.json()]
        while cursor.match(re.compile(r'[\s,;]*(?=\{\s*"(?:name|type)")')):
            values.append(cursor.json())
        calls: list[Call] = []
        for value in values:
            if isinstance(value, list) and value:
                calls += map(call_from_json, value)
            else:
                calls.append(call_from_json(value))
        return calls


@dataclass(frozen=True)
class NameThenObject:
    """Reads a tool's name that is followed by an object of arguments.

    Mistral writes `[TOOL_CALLS]add[ARGS]{"a": 1}`, gpt-oss `to=functions.add`, and Gemma 4 `call:add{a:1}`.
    """

    marker: str
    is_json: bool

    @property
    def name(self) -> str:
        return "name, then JSON" if self.is_json else "name, then an object"

    def opener(self, tools: Schemas) -> str:
        # gpt-oss also calls tools outside `functions.`, and should get an error that says there are none.
        return re.escape(self.marker).replace(r"functions\.", r"(?:functions\.)?")

    def read(self, cursor: Cursor, opener_text: str, tools: Schemas) -> list[Call]:
        name = cursor.word()
        if not cursor.match(re.compile(r"[^{}]{0,100}(?=\{)")):
            raise ValueError(f"no object of arguments follows `{name:.40}`")
        return [make_call(name, cursor.json() if self.is_json else cursor.literal())]


@dataclass(frozen=True)
class PythonCalls:
    """Reads Python-style calls: OLMo 3's `<function_calls>add(a=1)`, and LFM2's `[add(a=1), add(a=2)]`."""

    marker: str
    name = "Python calls"

    def opener(self, tools: Schemas) -> str:
        return re.escape(self.marker)

    def read(self, cursor: Cursor, opener_text: str, tools: Schemas) -> list[Call]:
        in_list = cursor.take("[")
        calls = []
        while call_start := cursor.match(_PYTHON_CALL):
            calls.append(make_call(call_start[1], cursor.members("=", ")")))
        if not calls:
            raise ValueError("a call is written as name(key=value)")
        if in_list:
            cursor.take(",")
            cursor.expect("]")
        return calls


@dataclass(frozen=True)
class TaggedArguments:
    """Reads Qwen3.5's `<function=add><parameter=a>1</parameter>`, and its relatives in GLM and DeepSeek.

    `marker` and `closer` are the literal text around a call. The other fields are regular expressions.
    """

    marker: str
    after_name: str
    before_key: str
    before_value: str
    after_value: str
    closer: str
    name = "a tag for each argument"

    def opener(self, tools: Schemas) -> str:
        return re.escape(self.marker)

    def read(self, cursor: Cursor, opener_text: str, tools: Schemas) -> list[Call]:
        name = cursor.word()
        parameters = parameters_of(schema_of(name, tools))
        cursor.match(re.compile(rf"\s*{self.after_name}"))
        # A value ends only at a closing tag after which the call can go on, so it may hold such tags.
        follows = rf"(?=\s*(?:{self.before_key}|{re.escape(self.closer)}|\Z))"
        argument = re.compile(rf"([\w.$-]+){self.before_value}(.*?){self.after_value}{follows}", re.S)
        arguments = {}
        while cursor.match(re.compile(rf"\s*{self.before_key}")):
            match = cursor.match(argument)
            if not match:
                raise ValueError(f"an argument of `{name:.40}` does not end")
            key, text = match[1], match[2]
            arguments[key] = typed_value(text, parameters.get(key))
        cursor.expect(self.closer)
        return [make_call(name, arguments)]


def typed_value(text: str, parameter: Any) -> Any:
    """Converts an unquoted argument such as `42` to the type that its parameter's schema allows.

    The text is returned unchanged if it spells no value, or if the schema asks for a string.
    """
    types = types_of(parameter)
    with contextlib.suppress(ValueError, RecursionError):
        value = read_literal(text)
        other_types = types - {"string"}
        if "string" not in types or (other_types and has_type(value, other_types)):
            return value
    return text


def candidate_syntaxes(call_text: str) -> Iterator[Syntax]:
    """Yields the syntaxes that a template may use, given its rendering of the example call."""
    json_start = rf'(\S*?)\s*\[?\s*\{{[^{{]*?"(?:tool_)?name": ?"{EXAMPLE_NAME}",\s*"(?:arg|parameters)'
    if json_call := re.search(json_start, call_text):
        tag = re.search(rf"(?:{TAG.pattern})$", json_call[1])
        yield JsonObject(tag[0] if tag else "")
    before_name, _, after_name = call_text.rpartition(EXAMPLE_NAME)
    if tag := re.search(rf"({TAG.pattern})\s*\[?$", before_name):
        yield PythonCalls(tag[1])
    if prefix := re.search(rf"{_LAST_TAG}$", before_name) or re.search(r"(\S+)$", before_name):
        marker = prefix[1].strip()
        yield NameThenObject(marker, is_json=True)
        yield NameThenObject(marker, is_json=False)
        if tagged := _detect_argument_tags(marker, after_name):
            yield tagged


def _detect_argument_tags(marker: str, after_name: str) -> TaggedArguments | None:
    """Builds a TaggedArguments from the text around the example call's two arguments, if they are in tags."""
    shape = (
        rf"(.*?){_LAST_TAG}first_key(.+?)first value(\s*<[^<]*>)"
        rf".*?second_key(.+?)\[1, ?2\]\4\s*({TAG.pattern})?"
    )
    match = re.match(shape, after_name, re.S)
    if not match:
        return None
    name_end, before_key, before_string, after_string, before_list, closer = match.groups()
    if before_string == before_list:
        before_value = _spacing_tolerant(before_string)
    else:  # DeepSeek's tag also says whether the value is a string.
        before_value = (
            _spacing_tolerant(before_string[: shared_length(before_string, before_list)]) + r"[^>]*>"
        )
    after_value = _spacing_tolerant(after_string)
    # Line breaks around a value are dropped only where the template puts them there.
    if before_string.endswith("\n"):
        before_value += r"\n?"
    if after_string.startswith("\n"):
        after_value = r"\n?" + after_value
    return TaggedArguments(
        marker,
        _spacing_tolerant(name_end),
        _spacing_tolerant(before_key),
        before_value,
        after_value,
        closer or "",
    )
