"""Anthropic's Messages protocol, in which a message is a list of blocks."""

from collections.abc import Iterator, Sequence

from sapwood.episode import Message
from sapwood.rollout.endpoint.calls import (
    NOT_ENFORCED,
    Json,
    ModelCall,
    ModelResult,
    assistant_message,
    choose_tools,
    joined,
    read_stop_strings,
    read_text,
    read_text_part,
    read_tool,
    read_tool_call,
    without_ids,
)
from sapwood.rollout.endpoint.chat_completions import arguments_as_text
from sapwood.rollout.endpoint.fields import Fields, Refusal

_REFUSED = {
    "container": "there are no hosted tools",
    "mcp_servers": "there are no hosted tools",
    "output_format": NOT_ENFORCED,
}
_STOP_REASONS = {
    "end": "end_turn",
    "stop_string": "stop_sequence",
    "tool_calls": "tool_use",
    "length": "max_tokens",
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
}
_MODES = {"any": "required", "tool": "required"}


def anthropic_error(refusal: Refusal) -> Json:
    kind = _ERROR_TYPES.get(refusal.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(refusal)}}


class AnthropicMessage:
    def __init__(self, request: Fields, model_name: str) -> None:
        request.refuse(_REFUSED)
        request.inner("output_config").refuse({"format": NOT_ENFORCED})
        messages = _read_messages(request)
        prefill = ""
        if messages and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
            prefill = messages.pop()["content"]
        if messages and (system := read_text(request, "system")):
            messages.insert(0, {"role": "system", "content": system})

        choice = request.inner("tool_choice")
        mode = choice.get("type", str, "auto")
        names = [choice.required("name", str)] if mode == "tool" else []
        tools, must_call = choose_tools(list(_read_tools(request)), _MODES.get(mode, mode), names)
        request.required("max_tokens", int)
        call = ModelCall(
            without_ids(messages, "messages"),
            tools,
            must_call,
            one_call=choice.get("disable_parallel_tool_use", bool, False),
            prefill=prefill,
            stop_strings=read_stop_strings(request, "stop_sequences"),
            max_tokens=request.number("max_tokens", int, 1),
            temperature=request.number("temperature", int | float, 0, 2),
        )
        self.calls = [call]
        self.streams = request.get("stream", bool, False)
        # An agent that has not asked for thinking expects its text in the first block.
        self._shows_thinking = request.inner("thinking").get("type", str, "disabled") != "disabled"
        self._model_name = model_name

    def body(self, results: Sequence[ModelResult]) -> Json:
        (result,) = results
        blocks: list[Json] = []
        if result.reasoning and self._shows_thinking:
            blocks.append({"type": "thinking", "thinking": result.reasoning, "signature": result.id})
        if result.text or not result.tool_calls:
            blocks.append({"type": "text", "text": result.text})
        for call in result.tool_calls:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
        return {
            "id": f"msg_{result.id}",
            "type": "message",
            "role": "assistant",
            "model": self._model_name,
            "content": blocks,
            "stop_reason": _STOP_REASONS[result.finish],
            "stop_sequence": result.stop_string,
            "usage": {"input_tokens": result.prompt_tokens, "output_tokens": result.completion_tokens},
        }

    def events(self, body: Json) -> Iterator[tuple[str | None, Json | str]]:
        ending = {key: body[key] for key in ("stop_reason", "stop_sequence")}
        started: Json = (
            body | dict.fromkeys(ending) | {"content": [], "usage": body["usage"] | {"output_tokens": 0}}
        )
        events: list[tuple[str, Json]] = [("message_start", {"message": started})]
        for index, block in enumerate(body["content"]):
            blank, deltas = _as_deltas(block)
            events.append(("content_block_start", {"index": index, "content_block": block | blank}))
            events += [("content_block_delta", {"index": index, "delta": delta}) for delta in deltas]
            events.append(("content_block_stop", {"index": index}))
        events += [("message_delta", {"delta": ending, "usage": body["usage"]}), ("message_stop", {})]
        for name, fields in events:
            yield name, {"type": name, **fields}


def _as_deltas(block: Json) -> tuple[Json, list[Json]]:
    """Returns the fields of a block that begin empty in a stream, and the deltas that fill them."""
    if block["type"] == "tool_use":
        text = arguments_as_text({"function": {"arguments": block["input"]}})
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": text}]
    keys = ["text"] if block["type"] == "text" else ["thinking", "signature"]
    return dict.fromkeys(keys, ""), [{"type": f"{key}_delta", key: block[key]} for key in keys]


def _read_messages(request: Fields) -> list[Message]:
    messages: list[Message] = []
    for given in request.each("messages"):
        role = given.required("role", str)
        if role not in ("user", "assistant", "system"):
            raise Refusal(f"`{role:.40}` is not supported", given.path_of("role"))
        if isinstance(content := given.required("content", str | list), str):
            parts = [{"role": role, "content": content}]
        else:
            parts = [_read_block(block, role) for block in given.each("content")]
        for part in parts:
            previous_role = messages[-1]["role"] if messages else None
            if previous_role == part["role"] == "assistant":  # The protocol makes these one turn.
                part = joined(messages.pop(), part)
            elif previous_role == part["role"] == role:
                part = {"role": role, "content": f"{messages.pop()['content']}\n{part['content']}"}
            messages.append(part)
    return messages


def _read_block(block: Fields, role: str) -> Message:
    kind = block.required("type", str)
    if role == "assistant" and kind == "tool_use":
        return assistant_message("", calls=[read_tool_call(block, block.get("id", str, ""), "input")])
    if role == "assistant" and kind in ("thinking", "redacted_thinking"):
        return assistant_message("", block.get("thinking", str, ""))
    if role == "user" and kind == "tool_result":
        text = read_text(block, "content")
        if block.get("is_error", bool) and not text.startswith("Error"):  # No template has such a flag.
            text = f"Error: {text}"
        return {"role": "tool", "content": text, "tool_call_id": block.get("tool_use_id", str, "")}
    return {"role": role, "content": read_text_part(block)}


def _read_tools(request: Fields) -> Iterator[Json]:
    for tool in request.each("tools"):
        if (kind := tool.get("type", str, "custom")) != "custom":
            raise Refusal(f"`{kind:.40}` is not supported, only tools with a schema", tool.path_of("type"))
        yield read_tool(tool, "input_schema")
