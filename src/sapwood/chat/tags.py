"""Tool calls for a template that has none of its own: `<name>argument</name>`, explained in the prompt."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from sapwood.chat.calls import Call, Schemas, broken_call, make_call, parameters_of, schema_of, types_of
from sapwood.chat.literals import Cursor
from sapwood.chat.syntaxes import JsonObject, typed_value
from sapwood.chat.template import Message

_JSON = JsonObject("<tool_call>")  # many models write this whatever the prompt says


class TagCalls:
    """`<name>argument</name>` for a tool with one parameter, and `<name>{JSON}</name>` for any other."""

    name = "Sapwood's tags"

    def opener(self, tools: Schemas) -> str:
        return "|".join(re.escape(f"<{name}>") for name in _tags(tools))

    def read(self, cursor: Cursor, opened: str, tools: Schemas) -> list[Call]:
        name, start = opened[1:-1], cursor.at
        if name == "tool_call":
            calls = _JSON.read(cursor, opened, tools)
            cursor.take("</tool_call>")
            return calls
        end = cursor.text.find(closer := f"</{name}>", start)
        cursor.at = len(cursor.text) if end < 0 else end + len(closer)
        if end < 0:
            return [broken_call(f"the call does not end with {closer}", name)]
        return [_read_body(name, cursor.text[start:end], parameters_of(schema_of(name, tools)))]


def _read_body(name: str, body: str, parameters: Mapping[str, Any]) -> Call:
    only = next(iter(parameters)) if len(parameters) == 1 else None
    try:
        value = json.loads(body.strip() or "{}", strict=False)
    except (ValueError, RecursionError) as error:
        if only is None:
            return broken_call(f"the arguments are not valid JSON ({error})", name)
        value = None
    if only and not (isinstance(value, dict) and list(value) == [only]):
        text = body.strip("\n")
        text = text if "\n" in text else text.strip(" ")  # the indentation of several lines has a meaning
        value = {only: typed_value(text, parameters[only]) if types_of(parameters[only]) else text}
    return make_call(name, value)


def _tags(tools: Schemas) -> list[str]:
    return [*(tool["function"]["name"] for tool in tools), "tool_call"]


def closing_tags(tools: Schemas) -> list[str]:
    return [f"</{name}>" for name in _tags(tools)] if tools else []


def write_in_tags(reply: Mapping[str, Any], tools: Schemas) -> str:
    """The message's content, followed by its calls."""
    text = reply["content"]
    for function in (call.get("function", call) for call in reply.get("tool_calls") or ()):
        name, body = function["name"], function["arguments"]
        if len(parameters_of(schema_of(name, tools))) == len(body) == 1:
            (body,) = body.values()
        text += f"<{name}>{body if isinstance(body, str) else json.dumps(body, ensure_ascii=False)}</{name}>"
    return text


def present_in_tags(messages: Sequence[Message], tools: Schemas) -> list[Message]:
    """The conversation with its tools, calls and results as plain text."""
    shown: list[Message] = []
    after_result = False
    for message in messages:
        if message["role"] != "tool":
            others = {key: value for key, value in message.items() if key != "tool_calls"}
            shown.append(others | {"content": write_in_tags(message, tools)})
        else:
            result = "<result>" + re.sub(r"<(?=/?result>)", "&lt;", message["content"]) + "</result>"
            earlier = shown.pop()["content"] + "\n" if after_result else ""
            shown.append({"role": "user", "content": earlier + result})
        after_result = message["role"] == "tool"
    if tools:
        # Inside the first message, whatever its role, since some templates refuse a system message.
        guide = "\n".join(["You can call these tools:", *map(_usage, tools)])
        parts = (shown[0]["content"], guide)
        shown[0]["content"] = "\n\n".join(parts if shown[0]["role"] == "system" else reversed(parts))
    return shown


def _usage(schema: Mapping[str, Any]) -> str:
    function, parameters = schema["function"], parameters_of(schema)
    notes = []
    if len(parameters) == 1:
        body = next(iter(parameters))
    else:
        body = json.dumps({name: spec.get("type", "value") for name, spec in parameters.items()})
        notes = [f"{key}: {one['description']}" for key, one in parameters.items() if one.get("description")]
    about = " ".join([function.get("description", ""), *notes])
    return f"<{function['name']}>{body}</{function['name']}> {about}".strip()
