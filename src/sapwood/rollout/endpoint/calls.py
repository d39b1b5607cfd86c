"""A call to the model and its result, as they are whichever protocol carried them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from sapwood.chat.calls import Call, make_call, schema_of, types_of
from sapwood.episode import Message
from sapwood.rollout.endpoint.fields import Fields, Refusal

Json = dict[str, Any]
# Why a reply ended: by itself, with tool calls, at one of the call's stop strings, or at a limit.
Finish = Literal["end", "tool_calls", "stop_string", "length"]

NOT_ENFORCED = "a format is not enforced here. Describe it in the prompt, or offer it as a tool"
_MAX_STOP_STRINGS = 64
_MAX_STOP_CHARACTERS = 1000


@dataclass(frozen=True)
class ModelCall:
    messages: list[Message]  # Without call ids. Tool results are in the order of their calls.
    tools: list[Json] = field(default_factory=list)
    must_call: tuple[str, ...] = ()  # The reply is made to begin a call to one of these tools.
    one_call: bool = False  # Only the first of a reply's tool calls is returned.
    prefill: str = ""  # Text with which the reply is made to begin.
    stop_strings: tuple[str, ...] = ()
    max_tokens: int | None = None
    temperature: float | None = None


@dataclass(frozen=True)
class ModelResult:
    id: str
    text: str  # Without the reasoning, the tool calls, the prefill and any stop string.
    reasoning: str
    tool_calls: list[Call]  # Each has an `id`.
    finish: Finish
    stop_string: str | None
    prompt_tokens: int
    completion_tokens: int
    reasoning_tokens: int


class ModelBackend(Protocol):
    """What a key opens: one episode in training, or the trained model in `sapwood chat`."""

    async def complete(self, call: ModelCall) -> ModelResult:
        """Returns the model's reply, once it has been recorded. Raises Refusal if there can be none."""


class Exchange(Protocol):
    """One request in one protocol. It is made from the request's body, which may raise Refusal."""

    calls: list[ModelCall]
    streams: bool

    def body(self, results: Sequence[ModelResult]) -> Json:
        """Returns the response."""

    def events(self, body: Json) -> Iterator[tuple[str | None, Json | str]]:
        """Yields the same response as server-sent events, each with its name."""


def read_text(fields: Fields, key: str, kinds: Sequence[str] = ("text",)) -> str:
    """Reads content that is a string, or a list of parts whose types are among `kinds`."""
    content = fields.get(key, str | list, "")
    if isinstance(content, str):
        return content
    return "\n".join(read_text_part(part, kinds) for part in fields.each(key))


def read_text_part(part: Fields, kinds: Sequence[str] = ("text",)) -> str:
    kind = part.required("type", str)
    if kind == "refusal":
        return part.get("refusal", str, "")
    if kind not in kinds:
        raise Refusal(f"content of type `{kind:.40}` is not supported, only text", part.path_of("type"))
    return part.required("text", str)


def read_tool(fields: Fields, parameters_key: str) -> Json:
    """Returns a tool's schema in the form that chat templates take."""
    parameters = fields.get(parameters_key, dict) or {"type": "object", "properties": {}}
    _check_schema(Fields(parameters, fields.path_of(parameters_key)))
    function = {"name": fields.required("name", str), "description": fields.get("description", str, "")}
    function["parameters"] = parameters
    if "return" in fields.values:  # transformers' `get_json_schema` adds it, and templates show it.
        function["return"] = fields.values["return"]
    return {"type": "function", "function": function}


def _check_schema(schema: Fields) -> None:
    """Checks the parts of a tool's parameters that are read when the model calls it."""
    if not all(isinstance(name, str) for name in schema.get("required", list, [])):
        raise Refusal("must be an array of strings", schema.path_of("required"))
    properties = schema.inner("properties")
    for name, value in properties.values.items():
        if value is True:  # This schema allows anything, as the empty one does.
            properties.values[name] = {}
        try:
            types_of(properties.required(name, dict))
        except (TypeError, RecursionError):
            raise Refusal("is not a JSON schema", properties.path_of(name)) from None


def read_tool_call(fields: Fields, call_id: str, arguments_key: str) -> Call:
    call = make_call(fields.required("name", str), fields.get(arguments_key, str | dict))
    if "error" in call:
        raise Refusal(call["error"], fields.path_of(arguments_key))
    return {"id": call_id, **call}


def read_stop_strings(fields: Fields, key: str) -> tuple[str, ...]:
    given = fields.get(key, str | list, [])
    strings = [given] if isinstance(given, str) else given
    if len(strings) > _MAX_STOP_STRINGS or not all(
        isinstance(string, str) and len(string) <= _MAX_STOP_CHARACTERS for string in strings
    ):
        raise Refusal(
            f"must be at most {_MAX_STOP_STRINGS} strings of at most {_MAX_STOP_CHARACTERS} characters", key
        )
    return tuple(string.encode(errors="replace").decode() for string in strings if string)


def choose_tools(
    tools: list[Json], mode: str, names: Sequence[str] = ()
) -> tuple[list[Json], tuple[str, ...]]:
    """Applies a `tool_choice`. Returns the tools that the model is shown, and those that it must call one of.

    `mode` is "auto", "none" or "required", and `names` limits the choice to those tools.
    """
    if mode not in ("auto", "none", "required"):
        raise Refusal(f"`{mode:.40}` is not supported", "tool_choice")
    if unknown := [name for name in names if schema_of(name, tools) is None]:
        raise Refusal(f"`{unknown[0]:.80}` is not among the tools", "tool_choice")
    if mode == "none":
        return [], ()
    if mode == "auto":
        return [tool for tool in tools if not names or tool["function"]["name"] in names], ()
    if not tools:
        raise Refusal("a tool call is required, but there are no tools", "tool_choice")
    return tools, tuple(names or (tool["function"]["name"] for tool in tools))


def assistant_message(text: str, reasoning: str = "", calls: Sequence[Call] = ()) -> Message:
    message: Message = {"role": "assistant", "content": text}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = list(calls)
    return message


def joined(first: Message, second: Message) -> Message:
    """Returns one assistant's message made of two parts, as some protocols split a reply."""
    return assistant_message(
        first["content"] + second["content"],
        first.get("reasoning_content", "") + second.get("reasoning_content", ""),
        [*first.get("tool_calls", ()), *second.get("tool_calls", ())],
    )


def without_ids(messages: Sequence[Message], field_name: str) -> list[Message]:
    """Removes call ids, which SDKs may change. Each result instead gets its call's name and position.

    It also joins the system messages with which the conversation begins.
    """
    if not messages:
        raise Refusal("there must be at least one message", field_name)
    plain: list[Message] = []
    calls: dict[str, tuple[int, str]] = {}  # The position and the name of each call of the latest reply.
    results: list[tuple[int, Message]] = []
    for message in [*messages, None]:
        if message is not None and message["role"] == "tool":
            position, name = calls.get(message["tool_call_id"], (len(calls), ""))
            named = {"name": name} if name else {}
            results.append((position, {"role": "tool", **named, "content": message["content"]}))
            continue
        plain += [result for _, result in sorted(results, key=lambda pair: pair[0])]
        results = []
        if message is None:
            break
        if len(plain) == 1 and plain[0]["role"] == message["role"] == "system":  # Many templates take one.
            message = {"role": "system", "content": f"{plain.pop()['content']}\n\n{message['content']}"}
        if listed := message.get("tool_calls"):
            calls = {call["id"]: (index, call["function"]["name"]) for index, call in enumerate(listed)}
            if len(calls) < len(listed):  # Ids that repeat tell nothing, so the results keep their order.
                calls = {}
            bare_calls = [{"type": "function", "function": call["function"]} for call in listed]
            message = message | {"tool_calls": bare_calls}
        plain.append(message)
    return plain
