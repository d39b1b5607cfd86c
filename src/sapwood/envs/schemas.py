"""Presents the JSON schema of an environment's typed action to a language model, as a tool."""

from collections.abc import Mapping
from typing import Any

Schema = Mapping[str, Any]

ACT = "act"  # The name of the tool by which a model takes a typed action.


def fields(schema: Schema) -> dict[str, dict[str, Any]]:
    """Returns the schema's properties, with each reference to an enum or a model replaced by its target."""
    definitions = schema.get("$defs", {})

    def resolved(field: Schema) -> dict[str, Any]:
        choices = [choice for choice in field.get("anyOf", ()) if choice.get("type") != "null"]
        field = {**field, **choices[0]} if len(choices) == 1 else field
        whole = {**definitions.get(field.get("$ref", "").rpartition("/")[2], {}), **field}
        return {key: value for key, value in whole.items() if key not in ("$ref", "title")}

    return {name: resolved(field) for name, field in schema.get("properties", {}).items()}


def tool_schema(name: str, description: str, parameters: Schema) -> dict[str, Any]:
    """Returns a tool in the form that chat templates take."""
    properties = {}
    for key, field in fields(parameters).items():
        # Calls written as tags show only descriptions, and some chat templates need one and a type.
        choices = f"One of: {', '.join(map(str, field['enum']))}." if "enum" in field else ""
        about = f"{field.get('description', '')} {choices}".strip()
        properties[key] = {"type": field.get("anyOf", [{}])[0].get("type", "string")} | field
        properties[key]["description"] = about
    if len(properties) == 1:
        description = f"{description} {about}"
    kept = {key: parameters[key] for key in ("required", "$defs") if key in parameters}
    function = {
        "name": name,
        "description": " ".join(description.split()),
        "parameters": {"type": "object", "properties": properties, **kept},
    }
    return {"type": "function", "function": function}
