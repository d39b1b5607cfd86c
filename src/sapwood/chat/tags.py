"""Gives tool calls to a chat template that has none, as `<name>argument</name>` tags in plain text."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from sapwood.chat.calls import Call, Schemas, broken_call, make_call, parameters_of, schema_of, types_of
from sapwood.chat.literals import Cursor
from sapwood.chat.syntaxes import JsonObject, typed_value
from sapwood.chat.template import Message

_JSON = JsonObject("<tool_call>")  # Many models write this, whatever the prompt says.


class TagCalls:
    """Reads `<name>argument</name>` for a tool with one parameter, and `<name>{JSON}</name>` for others."""

    name = "Sapwood's tags"

    def opener(self, tools: Schemas) -> str:
        return "|".join(re.escape(f"<{name}>") for name in _tag_names(tools))

    def read(self, cursor: Cursor, opener_text: str, tools: Schemas) -> list[Call]:
        name = opener_text[1:-1]
        if name == "tool_call":
            calls = _JSON.read(cursor, opener_text, tools)
            cursor.take("</tool_call>")
            return calls
        closer = f"</{name}>"
        body, closed, _ = cursor.text[cursor.position :].partition(closer)
        cursor.position += len(body) + len(closed)
        if not closed:
            return [broken_call(f"the call does not end with {closer}", name)]
        return [_read_body(name, body, parameters_of(schema_of(name, tools)))]


def _read_body(name: str, body: str, parameters: Mapping[str, Any]) -> Call:
    """Reads the text between a call's tags: a JSON object, or the bare value of the tool's only parameter."""
    only_key = next(iter(parameters)) if len(parameters) == 1 else None
    try:
        arguments = json.loads(body.strip() or "{}", strict=False)
    except (ValueError, RecursionError) as error:
        if only_key is None:
            return broken_call(f"the arguments are not valid JSON ({error})", name)
        arguments = None
    if only_key and not (isinstance(arguments, dict) and list(arguments) == [only_key]):
        text = body.strip("\n")
        if "\n" not in text:  # The indentation of several lines has a meaning, so it is kept.
            text = text.strip(" ")
        parameter = parameters[only_key]
        arguments = {only_key: typed_value(text, parameter) if types_of(parameter) else text}
    return make_call(name, arguments)


def _tag_names(tools: Schemas) -> list[str]:
    return [*(tool["function"]["name"] for tool in tools), "tool_call"]


def closing_tags(tools: Schemas) -> list[str]:
    """Returns the tags that end a call to any of the tools, at which sampling should stop."""
    return [f"</{name}>" for name in _tag_names(tools)] if tools else []


def write_in_tags(reply: Mapping[str, Any], tools: Schemas) -> str:
    """Returns the message's content, followed by its tool calls written as tags."""
    text = reply["content"]
    for call in reply.get("tool_calls") or ():
        function = call.get("function", call)
        name, body = function["name"], function["arguments"]
        if len(parameters_of(schema_of(name, tools))) == len(body) == 1:
            (body,) = body.values()
        if not isinstance(body, str):
            body = json.dumps(body, ensure_ascii=False)
        text += f"<{name}>{body}</{name}>"
    return text


def present_in_tags(messages: Sequence[Message], tools: Schemas) -> list[Message]:
    """Returns the conversation with its tools, calls and results written into the text of the messages."""
    plain: list[Message] = []
    follows_result = False
    for message in messages:
        if message["role"] == "tool":
            # A result must not be able to close its own tag.
            escaped = re.sub(r"<(?=/?result>)", "&lt;", message["content"])
            result = f"<result>{escaped}</result>"
            if follows_result:
                plain[-1]["content"] += "\n" + result
            else:
                plain.append({"role": "user", "content": result})
        else:
            without_calls = {key: value for key, value in message.items() if key != "tool_calls"}
            plain.append(without_calls | {"content": write_in_tags(message, tools)})
        follows_result = message["role"] == "tool"
    if tools:
        # The guide goes into the first message, whatever its role, as some templates refuse a system message.
        guide = "\n".join(["You can call these tools:", *map(_usage, tools)])
        first = plain[0]
        paragraphs = [first["content"], guide] if first["role"] == "system" else [guide, first["content"]]
        first["content"] = "\n\n".join(paragraphs)
    return plain


def _usage(schema: Mapping[str, Any]) -> str:
    """Returns the line of the prompt that shows the model how to call one tool."""
    function = schema["function"]
    parameters = parameters_of(schema)
    notes = []
    if len(parameters) == 1:
        body = next(iter(parameters))
    else:
        body = json.dumps({name: spec.get("type", "value") for name, spec in parameters.items()})
        notes = [
            f"{name}: {spec['description']}" for name, spec in parameters.items() if spec.get("description")
        ]
    description = " ".join([function.get("description", ""), *notes])
    return f"<{function['name']}>{body}</{function['name']}> {description}".strip()
