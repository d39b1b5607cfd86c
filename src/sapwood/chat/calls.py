"""A tool call as a message holds it, and whether it fits the tools that the model was shown."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

Call = dict[str, Any]
Schemas = Sequence[Mapping[str, Any]]

_SHAPE = 'a call is a JSON object with "name" and "arguments"'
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
    """Some models, such as granite, write the arguments as a string of JSON, as OpenAI's API does."""
    with contextlib.suppress(ValueError, RecursionError):
        while isinstance(arguments, str):
            arguments = json.loads(arguments.strip() or "{}", strict=False)
    if not isinstance(arguments, dict | None):
        return broken_call(f"the arguments of `{name}` must be a JSON object", name)
    return {"type": "function", "function": {"name": name, "arguments": arguments or {}}}


def broken_call(error: str, name: str = "") -> Call:
    """`error` is shown to the model in place of a result."""
    return {"type": "function", "function": {"name": name, "arguments": {}}, "error": error}


def call_from_json(value: Any) -> Call:
    if isinstance(value, dict) and isinstance(value.get("function"), dict):
        value = value["function"]
    name = value.get("name", value.get("tool_name")) if isinstance(value, dict) else None
    if not isinstance(name, str):
        return broken_call(_SHAPE)
    return make_call(
        name, next((value[key] for key in ("arguments", "parameters", "args") if key in value), {})
    )


def schema_of(name: str, tools: Schemas) -> Mapping[str, Any] | None:
    return next((tool for tool in tools if tool["function"]["name"] == name), None)


def parameters_of(schema: Mapping[str, Any] | None) -> Mapping[str, Any]:
    return ((schema["function"].get("parameters") or {}).get("properties") or {}) if schema else {}


def types_of(parameter: Any) -> set[str]:
    """The JSON types that a parameter's schema allows; none if it does not say."""
    if not isinstance(parameter, Mapping):
        return set()
    named = parameter.get("type")
    types = {named} if isinstance(named, str) else {*map(str, named or ())}
    types = types.union(*map(types_of, parameter.get("anyOf") or parameter.get("oneOf") or ()))
    return types | {"null"} if types and parameter.get("nullable") else types


def unknown_tool(name: str, tools: Schemas) -> str:
    return f"there is no tool `{name}`. The tools are: {', '.join(one['function']['name'] for one in tools)}"


def call_problem(call: Mapping[str, Any], tools: Schemas) -> str | None:
    """Why a call does not fit its tool's schema, for calls that no function of ours will check."""
    if "error" in call:
        return str(call["error"])
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    if (schema := schema_of(name, tools)) is None:
        return unknown_tool(name, tools)
    whole, parameters = schema["function"].get("parameters") or {}, parameters_of(schema)
    if missing := [key for key in whole.get("required") or () if key not in arguments]:
        return f"`{name}` needs the argument `{missing[0]}`"
    for key, value in arguments.items():
        if key not in parameters and "properties" in whole and not whole.get("additionalProperties"):
            return f"`{name}` has no argument `{key}`"
        if not has_type(value, types := types_of(parameters.get(key))):
            return f"the argument `{key}` of `{name}` must be of type {' or '.join(sorted(types))}"
    return None


def has_type(value: Any, types: set[str]) -> bool:
    if not types or not types <= _PYTHON_TYPES.keys():
        return True
    if isinstance(value, bool):
        return "boolean" in types
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    return any(isinstance(value, _PYTHON_TYPES[name]) for name in types)
