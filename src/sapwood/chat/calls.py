"""Builds tool calls in the form that messages hold, and checks them against the tools' schemas."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

Call = dict[str, Any]
Schemas = Sequence[Mapping[str, Any]]

_SHAPE_ERROR = 'a call is a JSON object with "name" and "arguments"'
_PYTHON_TYPES: dict[str, Any] = {
    "string": str,
    "integer": int,
    "number": int | float,
    "boolean": bool,
    "array": list,
    "object": dict,
    "null": type(None),
}


def make_call(name: str, arguments: Any) -> Call:
    """Returns a tool call in OpenAI's form, or a broken call if the arguments are not an object."""
    # Some models, such as Granite, write the arguments as a string of JSON, as OpenAI's API does.
    with contextlib.suppress(ValueError, RecursionError):
        while isinstance(arguments, str):
            arguments = json.loads(arguments.strip() or "{}", strict=False)
    if not isinstance(arguments, dict | None):
        return broken_call(f"the arguments of `{name}` must be a JSON object", name)
    return {"type": "function", "function": {"name": name, "arguments": arguments or {}}}


def broken_call(error: str, name: str = "") -> Call:
    """Returns a call that cannot be run. The model is shown `error` in place of the tool's result."""
    return {"type": "function", "function": {"name": name, "arguments": {}}, "error": error}


def call_from_json(value: Any) -> Call:
    """Reads a call from decoded JSON, under any of the keys that models use for its name and arguments."""
    if isinstance(value, dict) and isinstance(value.get("function"), dict):
        value = value["function"]
    name = value.get("name", value.get("tool_name")) if isinstance(value, dict) else None
    if not isinstance(name, str):
        return broken_call(_SHAPE_ERROR)
    arguments: Any = next((value[key] for key in ("arguments", "parameters", "args") if key in value), {})
    return make_call(name, arguments)


def schema_of(name: str, tools: Schemas) -> Mapping[str, Any] | None:
    """Returns the schema of the tool called `name`, or None if there is no such tool."""
    return next((tool for tool in tools if tool["function"]["name"] == name), None)


def required_parameters(schema: Mapping[str, Any] | None) -> Sequence[str]:
    """Returns the names of the parameters that every call of the tool must have."""
    return ((schema["function"].get("parameters") or {}).get("required") or ()) if schema else ()


def parameters_of(schema: Mapping[str, Any] | None) -> Mapping[str, Any]:
    """Returns the schema of each of a tool's parameters, by name."""
    if not schema:
        return {}
    parameters = schema["function"].get("parameters") or {}
    return parameters.get("properties") or {}


def types_of(parameter: Any) -> set[str]:
    """Returns the JSON types that a parameter's schema allows, or an empty set if it does not say."""
    if not isinstance(parameter, Mapping):
        return set()
    declared = parameter.get("type")
    types = {declared} if isinstance(declared, str) else set(map(str, declared or ()))
    for alternative in parameter.get("anyOf") or parameter.get("oneOf") or ():
        types |= types_of(alternative)
    if types and parameter.get("nullable"):
        types.add("null")
    return types


def unknown_tool(name: str, tools: Schemas) -> str:
    """Returns the error that the model is shown when it calls a tool that does not exist."""
    names = ", ".join(tool["function"]["name"] for tool in tools)
    return f"there is no tool `{name}`. The tools are: {names}"


def call_problem(call: Mapping[str, Any], tools: Schemas) -> str | None:
    """Returns why a call does not fit its tool's schema, or None if it fits.

    This is for tools that are known only by their schema. A Python function validates its own arguments.
    """
    if "error" in call:
        return str(call["error"])
    name = call["function"]["name"]
    arguments = call["function"]["arguments"]
    schema = schema_of(name, tools)
    if schema is None:
        return unknown_tool(name, tools)
    for key in required_parameters(schema):
        if key not in arguments:
            return f"`{name}` needs the argument `{key}`"
    parameters = parameters_of(schema)
    arguments_schema = schema["function"].get("parameters") or {}
    refuses_others = "properties" in arguments_schema and not arguments_schema.get("additionalProperties")
    for key, value in arguments.items():
        if key not in parameters and refuses_others:
            return f"`{name}` has no argument `{key}`"
        types = types_of(parameters.get(key))
        if not has_type(value, types):
            return f"the argument `{key}` of `{name}` must be of type {' or '.join(sorted(types))}"
    return None


def has_type(value: Any, types: set[str]) -> bool:
    """Returns whether a value has one of these JSON types. Missing or unknown types allow any value."""
    if not types or not types <= _PYTHON_TYPES.keys():
        return True
    if isinstance(value, bool):
        return "boolean" in types
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return any(isinstance(value, _PYTHON_TYPES[name]) for name in types)
