"""Turns plain Python functions into tools: builds their JSON schemas, and validates a model's arguments."""

import inspect
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import docstring_parser
import pydantic

from sapwood.chat.syntaxes import typed_value
from sapwood.errors import BadInput

Function = Callable[..., Any]


@dataclass(frozen=True)
class Tool:
    """A function that the model can call, with the schema that it is shown and a validator of arguments."""

    function: Function
    schema: dict[str, Any]  # This is in the form that chat templates take.
    arguments: type[pydantic.BaseModel]

    @classmethod
    def of(cls, function: Function) -> "Tool":
        """Makes a tool from a function's signature and docstring. Raises BadInput if that is impossible."""
        if not callable(function) or inspect.isclass(function):
            raise BadInput(f"tools: a tool is a function (got {function!r:.60})")
        # A method is described by its plain function, so that every instance shares one cache entry.
        unbound = getattr(function, "__func__", function)
        schema, arguments = _describe(unbound, inspect.ismethod(function))
        return cls(function, schema, arguments)

    @property
    def name(self) -> str:
        return self.schema["function"]["name"]

    def bind(self, arguments: Mapping[str, Any]) -> Function:
        """Returns the function with the model's arguments validated and filled in, ready to be called.

        Raises ValueError, with a message meant for the model, if the arguments do not fit the type hints.
        """
        try:
            validated = self._validate(arguments)
        except pydantic.ValidationError as error:
            problems = [f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}" for detail in error.errors()]
            raise ValueError("; ".join(problems)) from None
        fields = self.arguments.model_fields
        keywords = {str(fields[key].alias): getattr(validated, key) for key in validated.model_fields_set}
        return partial(self.function, **keywords)

    def _validate(self, arguments: Mapping[str, Any]) -> pydantic.BaseModel:
        try:
            return self.arguments.model_validate(arguments)
        except pydantic.ValidationError as error:
            # Models often write a list or an object as a string of JSON, so refused strings are decoded.
            refused = {detail["loc"][0] for detail in error.errors() if detail["loc"]}
            decoded = {
                key: typed_value(value, None)
                for key, value in arguments.items()
                if key in refused and isinstance(value, str)
            }
            return self.arguments.model_validate({**arguments, **decoded})


@lru_cache(maxsize=256)
def _describe(function: Function, is_method: bool) -> tuple[dict[str, Any], type[pydantic.BaseModel]]:
    """Returns a function's tool schema, and a pydantic model that validates its arguments."""
    original = getattr(function, "func", function)  # A partial has no name or docstring of its own.
    name = getattr(original, "__name__", type(original).__name__)
    if not name.isidentifier():
        raise BadInput("tools: a tool needs a name, so define it with `def`")
    docstring = _parse_docstring(inspect.getdoc(original) or "")
    try:
        model = _arguments_model(name, function, is_method, docstring)
        parameters = model.model_json_schema()
    except (TypeError, ValueError, NameError, pydantic.PydanticUserError) as error:
        raise BadInput(f"tools: `{name}` has no schema: {str(error).splitlines()[0]}") from None
    schema = _transformers_schema(function) or _fallback_schema(name, docstring, parameters)
    return schema, model


def _parse_docstring(text: str) -> docstring_parser.Docstring:
    """Parses a Google, Sphinx, NumPy or Epydoc docstring. Any other text is taken as the description."""
    try:
        # The parser dedents all but the first line, which would flatten a section that starts the text.
        return docstring_parser.parse("\n" + text)
    except (docstring_parser.ParseError, IndexError):  # It raises IndexError for a line such as "::".
        docstring = docstring_parser.Docstring()
        docstring.short_description = text
        return docstring


def _on_one_line(text: str | None) -> str:
    return " ".join((text or "").split())


def _arguments_model(
    name: str, function: Function, is_method: bool, docstring: docstring_parser.Docstring
) -> type[pydantic.BaseModel]:
    """Returns a pydantic model with a field for each parameter that a tool call can set."""
    parameters = list(inspect.signature(function, eval_str=True).parameters.values())
    if is_method:
        parameters = parameters[1:]
    set_by_partial = getattr(function, "keywords", ())
    descriptions = {entry.arg_name: _on_one_line(entry.description) for entry in docstring.params}
    fields: dict[str, Any] = {}
    for number, parameter in enumerate(parameters):
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
            raise TypeError(f"`{parameter.name}` cannot be passed by name")
        if parameter.kind is parameter.VAR_KEYWORD or parameter.name in set_by_partial:
            continue
        hint = Any if parameter.annotation is parameter.empty else parameter.annotation
        default: Any = ... if parameter.default is parameter.empty else parameter.default
        description = descriptions.get(parameter.name) or None
        # The real name is only an alias, because pydantic reserves names such as `json` and `schema`.
        field = pydantic.Field(default, alias=parameter.name, description=description)
        fields[f"field{number}"] = (hint, field)
    settings = pydantic.ConfigDict(extra="forbid", coerce_numbers_to_str=True)
    return pydantic.create_model(name, __config__=settings, **fields)


def _transformers_schema(function: Function) -> dict[str, Any] | None:
    """Returns the schema that `apply_chat_template(tools=[function])` shows, or None if it would fail.

    This schema is preferred, so that the model sees the same prompt in training and in deployment.
    """
    from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

    try:
        return get_json_schema(function) if inspect.isfunction(function) else None
    except (DocstringParsingException, TypeHintParsingException, ValueError):
        return None


def _fallback_schema(
    name: str, docstring: docstring_parser.Docstring, parameters: dict[str, Any]
) -> dict[str, Any]:
    """Builds a tool schema from pydantic's schema of the parameters, which it edits in place.

    This serves functions that transformers refuses, such as one with a Sphinx docstring or a missing hint.
    """
    parameters.pop("title", None)
    del parameters["additionalProperties"]
    for parameter in parameters["properties"].values():
        parameter.pop("title", None)
        # Some chat templates need both a description and a type.
        parameter.setdefault("description", "")
        first_alternative = parameter.get("anyOf", [{}])[0]
        parameter.setdefault("type", first_alternative.get("type", "string"))
    function = {"name": name, "description": _on_one_line(docstring.description), "parameters": parameters}
    return {"type": "function", "function": function}


def as_text(result: Any) -> str:
    """Returns a tool's result as the text that the model sees: JSON for a dict or a list, or else `str`."""
    if isinstance(result, dict | list | tuple):
        try:
            return json.dumps(result, ensure_ascii=False, default=str)
        except (TypeError, ValueError):
            pass
    return str(result)
