"""Reads one message, in OpenAI's or ShareGPT's form, into the form that chat templates take."""

import re
from collections.abc import Mapping
from typing import Any

from sapwood.data.columns import first_of, is_blank, normalise_name
from sapwood.data.nested import decode_nested, without_arrays
from sapwood.data.templates import as_text
from sapwood.episode import Message
from sapwood.errors import BadInput
from sapwood.settings import nearest

ROLES = ("system", "developer", "user", "assistant", "tool")
CALL_ROLES = ("function_call", "tool_call")  # The content of these roles is the assistant's tool calls.
_STANDARD_ROLES = {
    **{role: role for role in ROLES},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", *CALL_ROLES), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
_ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value")
_CALL_KEYS = ("tool_calls", "function_call")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_PART_TYPES = re.compile("text|image|audio|video")
_THINK_BLOCK = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)
_CALL_TAGS = re.compile(r"\A\s*<tool_call>|</tool_call>\s*(?:<tool_call>|\Z)")


def written_role(message: Any) -> str:
    """Returns a message's role as the data names it, such as "human", or "" if the value is no message."""
    if isinstance(message, dict):
        role = message.get("role")
        if isinstance(role, str) and role in ROLES:  # The common case skips the slower search below.
            return role
    if not isinstance(message, Mapping):
        return ""
    role = first_of(message, _ROLE_KEYS)[1]
    return role.strip().lower().replace("-", "_") if isinstance(role, str) else ""


def is_message(value: Any) -> bool:
    """Returns whether a value has a known role, and either content or tool calls."""
    return (
        written_role(value) in _STANDARD_ROLES
        and first_of(value, (*_CONTENT_KEYS, *_CALL_KEYS))[0] is not None
    )


def read_message(message: Any, where: str) -> Message:
    """Returns the message with a standard role, text as its content, and tool calls in OpenAI's form.

    Other keys are kept. Raises BadInput, with a text that starts with `where`, for a malformed message.
    """
    given_role = written_role(message)
    if not given_role:
        raise BadInput(
            f"{where} must be an object with `role` and `content`, or `from` and `value` "
            f"(got {message!r:.60})"
        )
    role = _STANDARD_ROLES.get(given_role)
    if role is None:
        hint = nearest(given_role, (*ROLES, "human", "gpt"))
        raise BadInput(f"{where} has the role `{given_role}`; {hint}")
    content_key, content = first_of(message, _CONTENT_KEYS)
    if len(message) == 2 and isinstance(content, str) and given_role not in CALL_ROLES:
        return {"role": role, "content": content}

    role_key = first_of(message, _ROLE_KEYS)[0]
    handled_keys = (role_key, content_key, *_CALL_KEYS)
    extras = {
        key: value
        for key, value in message.items()
        if value is not None and normalise_name(key) not in handled_keys
    }
    calls = []
    for key in _CALL_KEYS:
        calls += read_calls(first_of(message, (key,))[1], where)

    content = without_arrays(content)
    reasoning = ""
    if given_role in CALL_ROLES:
        reasoning, calls = _read_call_turn(content, where)
        content = ""
    elif role == "tool" and not isinstance(content, str | None) and not _is_content_parts(content):
        content = as_text(content)  # The tool's result was stored as an object.
    elif isinstance(content, list):
        reasoning, content = _join_content_parts(content, where)

    given_reasoning = extras.get("reasoning_content")
    if reasoning and reasoning != given_reasoning:
        extras["reasoning_content"] = f"{given_reasoning}\n\n{reasoning}" if given_reasoning else reasoning
    if is_blank(content) and (calls or any(extras.get(key) for key in _REASONING_KEYS)):
        content = ""
    if not isinstance(content, str):
        raise BadInput(f"{where} needs text as its `content`")
    if calls:
        extras["tool_calls"] = calls
    return {"role": role, "content": content, **extras}


def _is_content_parts(content: Any) -> bool:
    """Returns whether the content is a list of parts such as {"type": "text", "text": "..."}."""
    if not isinstance(content, list) or not content or not all(isinstance(part, Mapping) for part in content):
        return False
    return all(list(part) == ["text"] or _PART_TYPES.search(str(part.get("type"))) for part in content)


def _join_content_parts(parts: list[Any], where: str) -> tuple[str, str]:
    """Returns the reasoning and the text that a list of content parts holds."""
    reasonings: list[str] = []
    texts: list[str] = []
    for part in parts:
        is_reasoning = isinstance(part, Mapping) and part.get("type") in ("thinking", "reasoning")
        keys = (*_REASONING_KEYS, "text", "content", "summary") if is_reasoning else ("text",)
        text = first_of(part, keys)[1] if isinstance(part, Mapping) else None
        if is_reasoning and isinstance(text, list):  # Mistral and OpenAI nest parts inside the reasoning.
            text = "".join(_join_content_parts(text, where))
        if not isinstance(text, str):
            raise BadInput(f"{where} has content other than text, which is not supported")
        if is_reasoning:
            reasonings.append(text)
        else:
            texts.append(text)
    return "\n\n".join(reasonings), "".join(texts)


def _read_call_turn(content: Any, where: str) -> tuple[str, list[dict[str, Any]]]:
    """Returns the reasoning and the tool calls of a `function_call` turn, which may wrap either in tags."""
    reasoning = ""
    pieces = [content]
    if isinstance(content, str):
        if think_block := _THINK_BLOCK.match(content):
            reasoning = think_block[1].strip()
            content = content[think_block.end() :]
        pieces = _CALL_TAGS.split(content)
    calls = [call for piece in pieces for call in read_calls(piece, where)]
    if not calls:
        raise BadInput(f"{where} is a `function_call` that holds no call")
    return reasoning, calls


def read_calls(value: Any, where: str) -> list[dict[str, Any]]:
    """Reads one tool call or a list of them, either of which may be encoded as text."""
    value = decode_nested(value)
    if is_blank(value) or value == "null":
        return []
    calls = value if isinstance(value, list | tuple) else [value]
    return [_read_call(decode_nested(call), where) for call in calls]


def _is_arrow_map(value: Any) -> bool:
    """Returns whether the value is a list of (key, value) tuples, which is how Arrow hands over a map."""
    return isinstance(value, list) and all(isinstance(item, tuple) and len(item) == 2 for item in value)


def _read_call(call: Any, where: str) -> dict[str, Any]:
    """Returns one tool call in OpenAI's form, with its arguments as a dict."""
    function = decode_nested(call.get("function") or call) if isinstance(call, Mapping) else None
    if isinstance(function, Mapping) and isinstance(name := function.get("name"), str):
        arguments = decode_nested(first_of(function, ("arguments", "parameters", "args", "input"))[1])
        if is_blank(arguments) or arguments == "null":
            arguments = {}
        elif _is_arrow_map(arguments):
            arguments = dict(arguments)
        if isinstance(arguments, Mapping):
            id_field = {} if is_blank(call.get("id")) else {"id": call["id"]}
            return {**id_field, "type": "function", "function": {"name": name, "arguments": dict(arguments)}}
    place, _, message = where.rpartition(": ")
    raise BadInput(
        f"{place}: a tool call needs a name, and a JSON object of arguments ({message} has {call!r:.120})"
    )
