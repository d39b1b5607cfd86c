"""How tools are shown to a model and how its calls are read: in its template's own form, or in tags."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from sapwood.episode import Message
from sapwood.rollout.markup import EXAMPLE_ARGUMENTS, EXAMPLE_NAME, Markup
from sapwood.rollout.template import MARK, TEMPLATE_ERRORS, Template
from sapwood.text import after_reasoning

Call = dict[str, Any]
Schemas = Sequence[Mapping[str, Any]]

_CALL_ID = "call00000"  # some templates want one, of nine letters and digits
_SHAPE = 'a call is a JSON object with "name" and "arguments"'


def _call(name: str, arguments: Any = None, error: str | None = None) -> Call:
    if error is None and not isinstance(arguments, dict):
        error = f"the arguments of `{name}` must be a JSON object"
    function = {"name": name, "arguments": {} if error else arguments}
    return {"type": "function", "function": function, **({"error": error} if error else {})}


def _json_calls(text: str) -> list[Call]:
    """The call, or list of calls, with which the text begins."""
    try:
        value = json.JSONDecoder(strict=False).raw_decode(text.lstrip())[0]
    except (ValueError, RecursionError) as error:
        return [_call("", error=f"the call is not valid JSON ({error}); {_SHAPE}")]
    return [
        _call(one["name"], one.get("arguments", one.get("parameters", {})))
        if isinstance(one, dict) and isinstance(one.get("name"), str)
        else _call("", error=_SHAPE)
        for one in (value if isinstance(value, list) and value else [value])
    ]


class TagCalls:
    """`<name>argument</name>` for a tool with one parameter, and `<name>{JSON}</name>` for any other."""

    def present(self, messages: Sequence[Message], tools: Schemas) -> tuple[list[Message], Schemas]:
        shown: list[Message] = []
        after_result = False
        for message in messages:
            if message["role"] != "tool":
                shown.append({"role": message["role"], "content": message["content"]})
            else:
                result = "<result>" + re.sub(r"<(?=/?result>)", "&lt;", message["content"]) + "</result>"
                earlier = shown.pop()["content"] + "\n" if after_result else ""
                shown.append({"role": "user", "content": earlier + result})
            after_result = message["role"] == "tool"
        if tools:
            # Inside the first message, whatever its role, since some templates refuse a system message.
            guide = "\n".join(["You can call these tools:", *map(self._usage, tools)])
            parts = (shown[0]["content"], guide)
            shown[0]["content"] = "\n\n".join(parts if shown[0]["role"] == "system" else reversed(parts))
        return shown, ()

    def _usage(self, schema: Mapping[str, Any]) -> str:
        function, properties = schema["function"], _properties(schema)
        if len(properties) == 1:
            body = next(iter(properties))
        else:
            body = json.dumps({name: spec.get("type", "value") for name, spec in properties.items()})
        notes = [
            f"{name}: {spec['description']}" for name, spec in properties.items() if spec.get("description")
        ]
        about = " ".join([function.get("description", ""), *notes[: len(notes) * (len(properties) > 1)]])
        return f"<{function['name']}>{body}</{function['name']}> {about}".strip()

    def stop_strings(self, tools: Schemas) -> list[str]:
        return [f"</{name}>" for name in _tags(tools)] if tools else []

    def read(self, reply: str, tools: Schemas, context: Sequence[int]) -> list[Call]:
        tags = "|".join(map(re.escape, _tags(tools)))
        found = re.search(rf"<({tags})>(.*?)(?:(</\1>)|\Z)", after_reasoning(reply), re.S)
        if not found:
            return []
        name, body, closed = found.groups()
        if name == "tool_call":
            return _json_calls(body)
        if not closed:
            return [_call(name, error=f"the call does not end with </{name}>")]
        schema = next(tool for tool in tools if tool["function"]["name"] == name)
        properties = _properties(schema)
        only = next(iter(properties)) if len(properties) == 1 else None
        try:
            value = json.loads(body.strip() or "{}", strict=False)
        except (ValueError, RecursionError) as error:
            if only is None:
                return [_call(name, error=f"the arguments are not valid JSON ({error})")]
            value = body.strip()
        if only and not (isinstance(value, dict) and list(value) == [only]):
            value = {only: body.strip("\n").strip(" ") if _text_arguments(schema) else value}
        return [_call(name, value)]

    def write(self, reply: Message, tools: Schemas) -> str:
        bare = {tool["function"]["name"] for tool in tools if len(_properties(tool)) == 1}
        text = reply["content"]
        for function in (call["function"] for call in reply["tool_calls"]):
            name, arguments = function["name"], function["arguments"]
            body = next(iter(arguments.values())) if name in bare and len(arguments) == 1 else arguments
            text += (
                f"<{name}>{body if isinstance(body, str) else json.dumps(body, ensure_ascii=False)}</{name}>"
            )
        return text

    def stand_in(self, reply: Message) -> Message:
        return {"role": "assistant", "content": MARK}


def _properties(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    return (schema["function"].get("parameters") or {}).get("properties") or {}


def _text_arguments(schema: Mapping[str, Any]) -> set[str]:
    return {name for name, spec in _properties(schema).items() if spec.get("type", "string") == "string"}


def _tags(tools: Schemas) -> list[str]:
    return [*(tool["function"]["name"] for tool in tools), "tool_call"]


class NativeCalls:
    """The template's own form. It is JSON after `opener`, or `markup`, or read by the tokenizer's parser."""

    def __init__(self, template: Template, opener: str | None = None, markup: Markup | None = None) -> None:
        self._template, self._opener, self._markup = template, opener, markup

    def present(self, messages: Sequence[Message], tools: Schemas) -> tuple[list[Message], Schemas]:
        return [
            {"tool_call_id": _CALL_ID, **one} if one["role"] == "tool" else one for one in messages
        ], tools

    def stop_strings(self, tools: Schemas) -> list[str]:
        return []

    def read(self, reply: str, tools: Schemas, context: Sequence[int]) -> list[Call]:
        if self._markup:
            texts = {tool["function"]["name"]: _text_arguments(tool) for tool in tools}
            try:
                return [_call(*call) for call in self._markup.read(after_reasoning(reply), texts)]
            except (ValueError, RecursionError) as error:
                return [_call("", error=f"the call cannot be read ({error})")]
        if self._opener is None:
            try:
                parsed = self._template.tokenizer.parse_response(
                    reply, prefix=list(context), tools=list(tools)
                )
            except Exception as error:  # the parser's complaints have no common type
                return [_call("", error=f"the call cannot be read ({error})")]
            functions = [call["function"] for call in parsed.get("tool_calls") or ()]
            return [_call(function["name"], function.get("arguments", {})) for function in functions]
        text = after_reasoning(reply)
        if self._opener:
            return [call for body in text.split(self._opener)[1:] for call in _json_calls(body)]
        bare = re.match(r'\s*(?:<\|\w+\|>)?\s*(\[?\s*\{\s*"(?:name|type)".*)', text, re.S)
        return _json_calls(bare[1]) if bare else []

    def write(self, reply: Message, tools: Schemas) -> str:
        calls = [{"id": _CALL_ID, **call} for call in reply["tool_calls"]]
        return self._template.written({**reply, "tool_calls": calls}, tools)

    def stand_in(self, reply: Message) -> Message:
        """Takes the reply's place, to find what the template writes after it."""
        if not reply.get("tool_calls"):
            return {"role": "assistant", "content": MARK}
        name = reply["tool_calls"][-1]["function"]["name"] or "unknown"
        return {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"id": _CALL_ID, **_call(name, {"a": MARK})}],
        }


def call_form(template: Template) -> TagCalls | NativeCalls:
    """The native form, if a trial shows that the template presents tools, writes calls and shows results."""
    properties = {key: {"type": "string", "description": "a"} for key in EXAMPLE_ARGUMENTS}
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    tools = [
        {"type": "function", "function": {"name": EXAMPLE_NAME, "description": "b", "parameters": parameters}}
    ]
    question: Message = {"role": "user", "content": "trial question"}
    calls = [{"id": _CALL_ID, **_call(EXAMPLE_NAME, EXAMPLE_ARGUMENTS)}]
    reply: Message = {"role": "assistant", "content": "", "tool_calls": calls}
    result: Message = {"role": "tool", "name": EXAMPLE_NAME, "content": "trial result"}
    try:
        prompt = template.render([question], tools)
        exchange = template.render(*NativeCalls(template).present([question, reply, result], tools))
    except TEMPLATE_ERRORS:
        return TagCalls()
    written, shows_result, _ = exchange.rpartition("trial question")[2].partition("trial result")
    if EXAMPLE_NAME not in prompt or "first value" not in written or not shows_result:
        return TagCalls()
    reply_start = prompt.rpartition("trial question")[2]
    if start := re.search(
        rf'(\S*?)\s*\[?\{{\s*"name": ?"{EXAMPLE_NAME}",\s*"(?:arguments|parameters)"', written
    ):
        marker = re.search(r"(<[^<>]*>|\[[^\[\]]*\])$", start[1])
        return NativeCalls(template, marker[0] if marker and marker[0] not in reply_start else "")
    if getattr(template.tokenizer, "response_template", None):
        return NativeCalls(template)
    # Markup that begins in the prompt would never be seen whole in a reply.
    markup = Markup.learn(written.removeprefix(reply_start))
    return NativeCalls(template, markup=markup) if markup else TagCalls()
