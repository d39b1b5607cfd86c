"""Reads the tools that a row offers the model."""

from typing import Any

from sapwood.episode import Task
from sapwood.errors import BadInput


def row_tools(task: Task) -> list[dict[str, Any]]:
    """Returns the schemas in a row's `tools` column, each wrapped as OpenAI's API wraps a function."""
    listed = task.columns.get("tools") or []
    if not isinstance(listed, list) or not all(isinstance(tool, dict) for tool in listed):
        raise BadInput(f"{task.place}: `tools` must be a list of JSON schemas (got {listed!r:.60})")
    schemas = [tool if "function" in tool else {"type": "function", "function": tool} for tool in listed]
    if not all(isinstance(tool["function"], dict) and "name" in tool["function"] for tool in schemas):
        raise BadInput(f"{task.place}: a schema in `tools` has no name")
    return schemas
