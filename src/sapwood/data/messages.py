"""Reads one message, in OpenAI's or ShareGPT's form, into the form that chat templates take."""

import re
from collections.abc import Mapping
from typing import Any

from sapwood.data.columns import first_of, fold, is_blank
from sapwood.data.nested import restored, without_arrays
from sapwood.data.templates import as_text
from sapwood.episode import Message
from sapwood.errors import BadInput
from sapwood.settings import nearest

ROLES = ("system", "developer", "user", "assistant", "tool")
CALLERS = ("function_call", "tool_call")  # roles whose text is the assistant's calls
_SPEAKERS = {
    **{role: role for role in ROLES},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", *CALLERS), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
_ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value")
_CALL_KEYS = ("tool_calls", "function_call")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_PART_TYPES = re.compile("text|image|audio|video")
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)
_CALL_TAGS = re.compile(r"\A\s*<tool_call>|</tool_call>\s*(?:<tool_call>|\Z)")


def speaker(message: Any) -> str:
    """The role as it is written, or "" for what is no message."""
    if isinstance(message, dict) and isinstance(role := message.get("role"), str) and role in ROLES:
        return role
    role = first_of(message, _ROLE_KEYS)[1] if isinstance(message, dict | Mapping) else None
    return role.strip().lower().replace("-", "_") if isinstance(role, str) else ""


def is_message(value: Any) -> bool:
    return speaker(value) in _SPEAKERS and first_of(value, (*_CONTENT_KEYS, *_CALL_KEYS))[0] is not None


def read_message(message: Any, where: str) -> Message:
    if not (written := speaker(message)):
        raise BadInput(
            f"{where} must be an object with `role` and `content`, or `from` and `value` "
            f"(got {message!r:.60})"
        )
    if (role := _SPEAKERS.get(written)) is None:
        raise BadInput(f"{where} has the role `{written}`; {nearest(written, (*ROLES, 'human', 'gpt'))}")
    content_key, content = first_of(message, _CONTENT_KEYS)
    if len(message) == 2 and isinstance(content, str) and written not in CALLERS:
        return {"role": role, "content": content}
    read = (first_of(message, _ROLE_KEYS)[0], content_key, *_CALL_KEYS)
    others = {key: one for key, one in message.items() if one is not None and fold(key) not in read}
    calls = [call for key in _CALL_KEYS for call in _calls(first_of(message, (key,))[1], where)]
    content, reasoning = without_arrays(content), ""
    if written in CALLERS:
        reasoning, calls = _written_calls(content, where)
        content = ""
    elif role == "tool" and not isinstance(content, str | None) and not _is_parts(content):
        content = as_text(content)  # a result that was stored as an object
    elif isinstance(content, list):
        reasoning, content = _joined_parts(content, where)
    if reasoning and reasoning != (given := others.get("reasoning_content")):
        others["reasoning_content"] = f"{given}\n\n{reasoning}" if given else reasoning
    if is_blank(content) and (calls or any(others.get(key) for key in _REASONING_KEYS)):
        content = ""
    if not isinstance(content, str):
        raise BadInput(f"{where} needs text as its `content`")
    return {"role": role, "content": content, **others, **({"tool_calls": calls} if calls else {})}


def _is_parts(content: Any) -> bool:
    if not isinstance(content, list) or not content or not all(isinstance(one, Mapping) for one in content):
        return False
    return all(list(part) == ["text"] or _PART_TYPES.search(str(part.get("type"))) for part in content)


def _joined_parts(parts: list[Any], where: str) -> tuple[str, str]:
    """The reasoning and the text of a list of content parts."""
    thoughts: list[str] = []
    texts: list[str] = []
    for part in parts:
        is_thought = isinstance(part, Mapping) and part.get("type") in ("thinking", "reasoning")
        keys = (*_REASONING_KEYS, "text", "content", "summary") if is_thought else ("text",)
        text = first_of(part, keys)[1] if isinstance(part, Mapping) else None
        if is_thought and isinstance(text, list):  # Mistral's and OpenAI's thoughts have parts of their own
            text = "".join(_joined_parts(text, where))
        if not isinstance(text, str):
            raise BadInput(f"{where} has content other than text, which is not supported")
        (thoughts if is_thought else texts).append(text)
    return "\n\n".join(thoughts), "".join(texts)


def _written_calls(content: Any, where: str) -> tuple[str, list[dict[str, Any]]]:
    """The reasoning and the calls of a `function_call` turn, which may wrap either in tags."""
    reasoning, pieces = "", [content]
    if isinstance(content, str):
        if thought := _THOUGHT.match(content):
            reasoning, content = thought[1].strip(), content[thought.end() :]
        pieces = _CALL_TAGS.split(content)
    if not (calls := [call for piece in pieces for call in _calls(piece, where)]):
        raise BadInput(f"{where} is a `function_call` that holds no call")
    return reasoning, calls


def _calls(given: Any, where: str) -> list[dict[str, Any]]:
    if is_blank(given := restored(given)) or given == "null":
        return []
    return [_call(restored(one), where) for one in (given if isinstance(given, list | tuple) else [given])]


def _call(call: Any, where: str) -> dict[str, Any]:
    function = restored(call.get("function") or call) if isinstance(call, Mapping) else None
    if isinstance(function, Mapping) and isinstance(name := function.get("name"), str):
        arguments = restored(first_of(function, ("arguments", "parameters", "args", "input"))[1])
        if is_blank(arguments) or arguments == "null":
            arguments = {}
        elif isinstance(arguments, list) and all(
            isinstance(one, tuple) and len(one) == 2 for one in arguments
        ):
            arguments = dict(arguments)  # Arrow's map type
        if isinstance(arguments, Mapping):
            named = {} if is_blank(call.get("id")) else {"id": call["id"]}
            return {**named, "type": "function", "function": {"name": name, "arguments": dict(arguments)}}
    place, _, message = where.rpartition(": ")
    raise BadInput(
        f"{place}: a tool call needs a name, and a JSON object of arguments ({message} has {call!r:.120})"
    )
