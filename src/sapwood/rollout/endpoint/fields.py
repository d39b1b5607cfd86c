"""Reads the fields of a request's JSON, so that a refusal can name the exact field."""

from collections.abc import Iterator, Mapping
from typing import Any

CONTEXT_EXCEEDED = "context_length_exceeded"  # This is OpenAI's code, which frameworks know.

_JSON_NAMES = {str: "a string", list: "an array", dict: "an object", bool: "a boolean", int: "an integer"}


class Refusal(Exception):
    """A request gets an error and no reply. SDKs retry none of the statuses that are used."""

    def __init__(self, message: str, field: str | None = None, status: int = 400, code: str | None = None):
        super().__init__(f"{field}: {message}" if field else message)
        self.field, self.status, self.code = field, status, code


class Fields:
    """A JSON object, and its path within the request. A null counts as a field that is left out."""

    def __init__(self, values: Any, path: str = "") -> None:
        if not isinstance(values, dict):
            raise Refusal("must be a JSON object", path or "the body")
        self.values: dict[str, Any] = values
        self._path = path

    def path_of(self, key: str) -> str:
        return f"{self._path}.{key:.80}" if self._path else key

    def get(self, key: str, kind: Any, default: Any = None) -> Any:
        value = self.values.get(key)
        if value is None:
            return default
        if not isinstance(value, kind) or (isinstance(value, bool) and kind is not bool):
            names = [_JSON_NAMES.get(one, "a number") for one in getattr(kind, "__args__", [kind])]
            raise Refusal(f"must be {' or '.join(names)}", self.path_of(key))
        return value

    def required(self, key: str, kind: Any) -> Any:
        value = self.get(key, kind)
        if value is None:
            raise Refusal("is required", self.path_of(key))
        return value

    def number(self, key: str, kind: Any, lowest: float, highest: float = 2**31) -> Any:
        value = self.get(key, kind)
        if value is not None and not lowest <= value <= highest:
            raise Refusal(f"must be from {lowest} to {highest}", self.path_of(key))
        return value

    def inner(self, key: str) -> "Fields":
        return Fields(self.get(key, dict, {}), self.path_of(key))

    def each(self, key: str) -> Iterator["Fields"]:
        for index, value in enumerate(self.get(key, list, [])):
            yield Fields(value, f"{self.path_of(key)}[{index}]")

    def refuse(self, reasons: Mapping[str, str]) -> None:
        """Raises Refusal if one of these fields asks for something."""
        for key, reason in reasons.items():
            if self.values.get(key):
                raise Refusal(reason, self.path_of(key))
