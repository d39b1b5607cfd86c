"""How a model acts on a server with a given action schema, and how it is shown the observations."""

import json
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

from sapwood.envs.schemas import Schema, fields

_MCP_FIELDS = {"type", "tool_name", "arguments"}
_MCP_TITLES = ("Action", "ListToolsAction")  # with these too, the package takes calls to tools


class ActionStyle(Enum):
    MESSAGES = auto()  # Sapwood's own server
    MCP = auto()
    TEXT = auto()
    CALL = auto()


def without_metadata(schema: Schema) -> Schema:
    """Every OpenEnv action has that field, which is not for the model."""
    own = {name: field for name, field in schema.get("properties", {}).items() if name != "metadata"}
    return {**schema, "properties": own}


def form_of(schema: Schema) -> ActionStyle:
    own = fields(schema)
    if set(own) == {"content", "tool_calls"}:
        return ActionStyle.MESSAGES
    if set(own) == _MCP_FIELDS or (set(own) < _MCP_FIELDS and schema.get("title") in _MCP_TITLES):
        return ActionStyle.MCP
    is_text = [field.get("type") == "string" and not {"enum", "const"} & set(field) for field in own.values()]
    return ActionStyle.TEXT if is_text == [True] else ActionStyle.CALL


def observation_text(observation: Mapping[str, Any]) -> str:
    """`metadata` may hold the answer, so it is shown only where there is no other field."""
    shown = {key: value for key, value in observation.items() if key != "metadata"}
    shown = shown or observation.get("metadata") or {}
    if len(shown) == 1 and isinstance(only := next(iter(shown.values())), str):
        return only
    return "\n".join(f"{key}: {_text(value)}" for key, value in shown.items() if value not in (None, ""))


def result_text(observation: Mapping[str, Any]) -> str:
    """Of a call to an MCP tool."""
    if error := observation.get("error"):
        return f"Error: {error['message']}"
    result = observation.get("result")
    if isinstance(result, dict) and isinstance(parts := result.get("content"), list):
        return "\n".join(part.get("text", f"({part.get('type')})") for part in parts)
    return _text(result) if "result" in observation else observation_text(observation)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
