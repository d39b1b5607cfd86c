"""OpenAI's Chat Completions protocol."""

import json
import time
from collections.abc import Iterator, Sequence

from sapwood.episode import Message
from sapwood.rollout.endpoint.calls import (
    NOT_ENFORCED,
    Json,
    ModelCall,
    ModelResult,
    assistant_message,
    choose_tools,
    read_stop_strings,
    read_text,
    read_tool,
    read_tool_call,
    without_ids,
)
from sapwood.rollout.endpoint.fields import Fields, Refusal

_REFUSED = {
    "audio": "only text is supported",
    "chat_template_kwargs": "set rollout.template_options in the recipe instead",
    "function_call": "use `tool_choice` instead",
    "functions": "use `tools` instead",
    "logit_bias": "it would make the sampler differ from the policy that is trained",
    "logprobs": "log-probabilities are not returned",
    "top_logprobs": "log-probabilities are not returned",
}
_FINISH_REASONS = {"end": "stop", "stop_string": "stop", "tool_calls": "tool_calls", "length": "length"}
_MAX_CHOICES = 128


def openai_error(refusal: Refusal) -> Json:
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    return {"error": {"message": str(refusal), "type": kind, "param": refusal.field, "code": refusal.code}}


def require_function(tool: Fields) -> None:
    if (kind := tool.get("type", str, "function")) != "function":
        raise Refusal(f"`{kind:.40}` is not supported, only functions that you run", tool.path_of("type"))


class ChatCompletion:
    def __init__(self, request: Fields, model_name: str) -> None:
        request.refuse(_REFUSED)
        if request.get("web_search_options", dict) is not None:
            raise Refusal("there are no hosted tools", "web_search_options")
        if request.get("modalities", list, ["text"]) != ["text"]:
            raise Refusal("only text is supported", "modalities")
        if request.inner("response_format").get("type", str, "text") != "text":
            raise Refusal(NOT_ENFORCED, "response_format")

        messages = [_read_message(message) for message in request.each("messages")]
        prefill = ""
        # This field is vLLM's and transformers' way to ask for a prefill.
        if request.get("continue_final_message", bool) and messages and messages[-1]["role"] == "assistant":
            prefill = messages.pop()["content"]
        tools, must_call = _read_tools(request)
        call = ModelCall(
            without_ids(messages, "messages"),
            tools,
            must_call,
            one_call=not request.get("parallel_tool_calls", bool, True),
            prefill=prefill,
            stop_strings=read_stop_strings(request, "stop"),
            max_tokens=request.number("max_completion_tokens", int, 1)
            or request.number("max_tokens", int, 1),
            temperature=request.number("temperature", int | float, 0, 2),
        )
        self.calls = [call] * (request.number("n", int, 1, _MAX_CHOICES) or 1)
        self.streams = request.get("stream", bool, False)
        self._streams_usage = request.inner("stream_options").get("include_usage", bool, False)
        self._model_name = model_name

    def body(self, results: Sequence[ModelResult]) -> Json:
        choices = [
            {
                "index": index,
                "message": _write_message(result),
                "finish_reason": _FINISH_REASONS[result.finish],
                "logprobs": None,
            }
            for index, result in enumerate(results)
        ]
        prompt_tokens = results[0].prompt_tokens
        completion_tokens = sum(result.completion_tokens for result in results)
        return {
            "id": f"chatcmpl-{results[0].id}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": self._model_name,
            "choices": choices,
            "usage": {
                "prompt_tokens": prompt_tokens,
                "completion_tokens": completion_tokens,
                "total_tokens": prompt_tokens + completion_tokens,
                "completion_tokens_details": {
                    "reasoning_tokens": sum(result.reasoning_tokens for result in results)
                },
            },
        }

    def events(self, body: Json) -> Iterator[tuple[str | None, Json | str]]:
        head = {key: body[key] for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
        if self._streams_usage:
            head["usage"] = None
        for choice in body["choices"]:
            message = choice["message"]
            deltas: list[Json] = [{"role": "assistant"}]
            deltas += [
                {key: message[key]}
                for key in ("reasoning_content", "content")
                if message.get(key) is not None
            ]
            deltas += [
                {"tool_calls": [{"index": index, **call}]}
                for index, call in enumerate(message.get("tool_calls", ()))
            ]
            for delta in [*deltas, {}]:
                finish_reason = None if delta else choice["finish_reason"]
                part = {"index": choice["index"], "delta": delta, "finish_reason": finish_reason}
                yield None, head | {"choices": [part]}
        if self._streams_usage:
            yield None, head | {"choices": [], "usage": body["usage"]}
        yield None, "[DONE]"


def _read_message(message: Fields) -> Message:
    role, text = message.required("role", str), read_text(message, "content")
    if role in ("system", "developer", "user"):
        return {"role": "user" if role == "user" else "system", "content": text}
    if role == "tool":
        return {"role": "tool", "content": text, "tool_call_id": message.get("tool_call_id", str, "")}
    if role != "assistant":
        raise Refusal(f"`{role:.40}` is not supported", message.path_of("role"))
    message.refuse({"audio": _REFUSED["audio"], "function_call": "use `tool_calls` instead"})
    calls = []
    for call in message.each("tool_calls"):
        require_function(call)
        calls.append(read_tool_call(call.inner("function"), call.get("id", str, ""), "arguments"))
    reasoning = message.get("reasoning_content", str) or message.get("reasoning", str, "")
    return assistant_message(text, reasoning, calls)


def _read_tools(request: Fields) -> tuple[list[Json], tuple[str, ...]]:
    tools = []
    for tool in request.each("tools"):
        require_function(tool)
        tools.append(read_tool(tool.inner("function"), "parameters"))
    if isinstance(mode := request.get("tool_choice", str | dict, "auto"), str):
        return choose_tools(tools, mode)
    choice = request.inner("tool_choice")
    if choice.get("type", str) == "allowed_tools":
        allowed = choice.inner("allowed_tools")
        names = [tool.inner("function").required("name", str) for tool in allowed.each("tools")]
        return choose_tools(tools, allowed.required("mode", str), names)
    require_function(choice)
    return choose_tools(tools, "required", [choice.inner("function").required("name", str)])


def _write_message(result: ModelResult) -> Json:
    message: Json = {"role": "assistant", "content": result.text, "refusal": None}
    if result.reasoning:
        message["reasoning_content"] = result.reasoning
    if result.tool_calls:
        message["content"] = result.text or None
        message["tool_calls"] = [
            call | {"function": {"name": call["function"]["name"], "arguments": arguments_as_text(call)}}
            for call in result.tool_calls
        ]
    return message


def arguments_as_text(call: Json) -> str:
    return json.dumps(call["function"]["arguments"], ensure_ascii=False)
