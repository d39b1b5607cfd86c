"""Decides how a model acts on an OpenEnv server, and turns the server's observations into text."""

import json
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

from sapwood.envs.schemas import Schema, fields

_MCP_FIELDS = {"type", "tool_name", "arguments"}
# An OpenEnv server also accepts tool calls if its schema has one of these titles and only some of the fields.
_MCP_TITLES = ("Action", "ListToolsAction")


class ActionStyle(Enum):
    """How a model's reply becomes the server's action."""

    MESSAGES = auto()  # The action is the whole assistant message, as `sapwood serve` expects.
    MCP = auto()  # The server lists tools, and each tool call is an action.
    TEXT = auto()  # The action has a single free-text field, which takes the reply.
    CALL = auto()  # The model is given one tool, whose arguments are the action's fields.


def without_metadata(schema: Schema) -> Schema:
    """Returns the schema without `metadata`, a field of every OpenEnv action that is not for the model."""
    properties = {name: field for name, field in schema.get("properties", {}).items() if name != "metadata"}
    return {**schema, "properties": properties}


def style_of(schema: Schema) -> ActionStyle:
    """Returns the style that suits a server with this action schema."""
    action_fields = fields(schema)
    names = set(action_fields)
    if names == {"content", "tool_calls"}:
        return ActionStyle.MESSAGES
    if names == _MCP_FIELDS or (names < _MCP_FIELDS and schema.get("title") in _MCP_TITLES):
        return ActionStyle.MCP
    is_free_text = [_is_free_text(field) for field in action_fields.values()]
    if len(is_free_text) == 1 and is_free_text[0]:
        return ActionStyle.TEXT
    return ActionStyle.CALL


def _is_free_text(field: Schema) -> bool:
    return field.get("type") == "string" and "enum" not in field and "const" not in field


def observation_text(observation: Mapping[str, Any]) -> str:
    """Returns an observation as the text that the model sees.

    `metadata` may give away the answer, so it is shown only if there is no other field.
    """
    shown = {key: value for key, value in observation.items() if key != "metadata"}
    shown = shown or observation.get("metadata") or {}
    if len(shown) == 1:
        (value,) = shown.values()
        if isinstance(value, str):
            return value
    return "\n".join(f"{key}: {_text(value)}" for key, value in shown.items() if value not in (None, ""))


def result_text(observation: Mapping[str, Any]) -> str:
    """Returns the result of an MCP tool call as the text that the model sees."""
    if error := observation.get("error"):
        return f"Error: {error['message']}"
    result = observation.get("result")
    if isinstance(result, dict) and isinstance(parts := result.get("content"), list):
        return "\n".join(part.get("text", f"({part.get('type')})") for part in parts)
    return _text(result) if "result" in observation else observation_text(observation)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
