"""OpenAI's Responses protocol, in which one reply is several items, and the server may keep the history."""

import time
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

from sapwood.episode import Message
from sapwood.rollout.endpoint.calls import (
    NOT_ENFORCED,
    Json,
    ModelCall,
    ModelResult,
    assistant_message,
    choose_tools,
    joined,
    read_text,
    read_tool,
    read_tool_call,
    without_ids,
)
from sapwood.rollout.endpoint.chat_completions import arguments_as_text, require_function
from sapwood.rollout.endpoint.fields import Fields, Refusal

_REFUSED = {
    "background": "responses are not made in the background",
    "context_management": "the history is not compacted for you",
    "conversation": "send the history as `input`, or use `previous_response_id`",
    "prompt": "there are no stored prompts",
    "top_logprobs": "log-probabilities are not returned",
}
_TEXT_KINDS = ("input_text", "output_text", "text")
# A response repeats these fields of its request. Each has its default.
_ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "tool_choice": "auto",
    "tools": [],
}


class Response:
    """`store` holds, by id, the items and the conversations that a later request may refer to."""

    def __init__(self, request: Fields, model_name: str, store: MutableMapping[str, Any]) -> None:
        request.refuse(_REFUSED)
        if request.inner("text").inner("format").get("type", str, "text") != "text":
            raise Refusal(NOT_ENFORCED, "text.format")
        if request.get("truncation", str) == "auto":
            raise Refusal("the history is not truncated for you", "truncation")
        if "message.output_text.logprobs" in request.get("include", list, []):
            raise Refusal(_REFUSED["top_logprobs"], "include")
        self._request, self._model_name, self._store = request, model_name, store
        self._summarises = request.inner("reasoning").get("summary", str) is not None

        self._history = self._read_history()
        instructions = request.get("instructions", str)  # They are not part of the stored history.
        opening = [{"role": "system", "content": instructions}] if instructions else []
        tools, must_call = _read_tools(request)
        call = ModelCall(
            without_ids([*opening, *self._history], "input"),
            tools,
            must_call,
            one_call=not request.get("parallel_tool_calls", bool, True),
            max_tokens=request.number("max_output_tokens", int, 1),
            temperature=request.number("temperature", int | float, 0, 2),
        )
        self.calls = [call]
        self.streams = request.get("stream", bool, False)

    def _stored(self, fields: Fields, key: str, kind: type) -> Any:
        value = self._store.get(fields.required(key, str))
        if not isinstance(value, kind):
            raise Refusal("nothing with this id is stored", fields.path_of(key))
        return value

    def _read_history(self) -> list[Message]:
        request = self._request
        messages: list[Message] = []
        if request.get("previous_response_id", str):
            messages += self._stored(request, "previous_response_id", list)
        if isinstance(text := request.get("input", str | list), str):
            return [*messages, {"role": "user", "content": text}]
        for item in request.each("input"):
            is_reference = item.get("type", str, "item_reference") == "item_reference"
            if is_reference and "role" not in item.values:
                item = Fields(self._stored(item, "id", dict))
            message = _read_item(item)
            if messages and _is_one_reply(messages[-1], message):
                message = joined(messages.pop(), message)
            messages.append(message)
        return messages

    def body(self, results: Sequence[ModelResult]) -> Json:
        (result,) = results
        status = "incomplete" if result.finish == "length" else "completed"
        output = list(self._output_items(result, status))
        response_id = f"resp_{result.id}"
        self._store.update({item["id"]: item for item in output})
        reply = assistant_message(result.text, result.reasoning, result.tool_calls)
        self._store[response_id] = [*self._history, reply]
        given = {key: value for key, value in self._request.values.items() if value is not None}
        return {key: given.get(key, default) for key, default in _ECHOED.items()} | {
            "id": response_id,
            "object": "response",
            "created_at": int(time.time()),
            "model": self._model_name,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": output,
            "usage": {
                "input_tokens": result.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": result.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": result.reasoning_tokens},
                "total_tokens": result.prompt_tokens + result.completion_tokens,
            },
        }

    def _output_items(self, result: ModelResult, status: str) -> Iterator[Json]:
        if result.reasoning:
            yield {
                "type": "reasoning",
                "id": f"rs_{result.id}",
                "summary": [{"type": "summary_text", "text": result.reasoning}] if self._summarises else [],
                "content": [{"type": "reasoning_text", "text": result.reasoning}],
            }
        if result.text or not result.tool_calls:
            yield {
                "type": "message",
                "id": f"msg_{result.id}",
                "role": "assistant",
                "status": status,
                "content": [{"type": "output_text", "text": result.text, "annotations": [], "logprobs": []}],
            }
        for index, call in enumerate(result.tool_calls):
            yield {
                "type": "function_call",
                "id": f"fc_{result.id}_{index}",
                "call_id": call["id"],
                "name": call["function"]["name"],
                "arguments": arguments_as_text(call),
                "status": "completed",
            }

    def events(self, body: Json) -> Iterator[tuple[str | None, Json | str]]:
        started: Json = body | {
            "status": "in_progress",
            "output": [],
            "usage": None,
            "incomplete_details": None,
        }
        events: list[tuple[str, Json]] = [
            (name, {"response": started}) for name in ("created", "in_progress")
        ]
        for index, item in enumerate(body["output"]):
            events += [(name, {"output_index": index, **fields}) for name, fields in _item_events(item)]
        events.append((body["status"], {"response": body}))
        for number, (name, fields) in enumerate(events):
            yield f"response.{name}", {"type": f"response.{name}", "sequence_number": number, **fields}


def _item_events(item: Json) -> Iterator[tuple[str, Json]]:
    blank: Json = {"arguments": "", "content": [], "summary": [], "status": "in_progress"}
    yield "output_item.added", {"item": {key: blank.get(key, value) for key, value in item.items()}}
    place = {"item_id": item["id"]}
    if item["type"] == "function_call":
        yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
        yield "function_call_arguments.done", place | {"arguments": item["arguments"], "name": item["name"]}
    for part in item.get("summary", ()):
        yield from _part_events(
            part, place | {"summary_index": 0}, "reasoning_summary_part", "reasoning_summary_text"
        )
    for part in item.get("content", ()):
        yield from _part_events(part, place | {"content_index": 0}, "content_part", part["type"])
    yield "output_item.done", {"item": item}


def _part_events(part: Json, place: Json, part_event: str, text_event: str) -> Iterator[tuple[str, Json]]:
    logprobs: Json = {"logprobs": []} if "logprobs" in part else {}
    yield f"{part_event}.added", place | {"part": part | {"text": ""}}
    yield f"{text_event}.delta", place | logprobs | {"delta": part["text"]}
    yield f"{text_event}.done", place | logprobs | {"text": part["text"]}
    yield f"{part_event}.done", place | {"part": part}


def _read_item(item: Fields) -> Message:
    kind = item.get("type", str, "message")
    if kind == "function_call":
        return assistant_message("", calls=[read_tool_call(item, item.get("call_id", str, ""), "arguments")])
    if kind == "function_call_output":
        text = read_text(item, "output", _TEXT_KINDS)
        return {"role": "tool", "content": text, "tool_call_id": item.get("call_id", str, "")}
    if kind == "reasoning":
        text = read_text(item, "content", ["reasoning_text"]) or read_text(item, "summary", ["summary_text"])
        return assistant_message("", text)
    if kind != "message":
        raise Refusal(f"an item of type `{kind:.40}` is not supported", item.path_of("type"))
    role = item.required("role", str)
    if role not in ("system", "developer", "user", "assistant"):
        raise Refusal(f"`{role:.40}` is not supported", item.path_of("role"))
    return {
        "role": "system" if role == "developer" else role,
        "content": read_text(item, "content", _TEXT_KINDS),
    }


def _is_one_reply(first: Message, second: Message) -> bool:
    """Whether two items in a row belong to one reply, which has its reasoning first and only one text."""
    if not first["role"] == second["role"] == "assistant":
        return False
    return not (first["content"] and (second["content"] or "reasoning_content" in second))


def _read_tools(request: Fields) -> tuple[list[Json], tuple[str, ...]]:
    tools = []
    for tool in request.each("tools"):
        require_function(tool)
        tools.append(read_tool(tool, "parameters"))
    if isinstance(mode := request.get("tool_choice", str | dict, "auto"), str):
        return choose_tools(tools, mode)
    choice = request.inner("tool_choice")
    if choice.get("type", str) == "allowed_tools":
        names = [tool.required("name", str) for tool in choice.each("tools")]
        return choose_tools(tools, choice.required("mode", str), names)
    require_function(choice)
    return choose_tools(tools, "required", [choice.required("name", str)])
