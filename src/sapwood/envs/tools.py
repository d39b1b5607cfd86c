"""Plain functions as tools: their schemas, and calls whose every mistake becomes an observation."""

import inspect
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import pydantic

from sapwood.chat.syntaxes import typed_value
from sapwood.errors import BadInput

Function = Callable[..., Any]

_SECTION = re.compile(
    r"^\s*(?:Args|Arguments|Parameters|Returns|Raises|Examples?):?\s*$|^\s*:(?:param|return)", re.M
)


@dataclass(frozen=True)
class Tool:
    function: Function
    schema: dict[str, Any]  # in the form that chat templates take
    arguments: type[pydantic.BaseModel]

    @classmethod
    def of(cls, function: Function) -> "Tool":
        if not callable(function) or inspect.isclass(function):
            raise BadInput(f"tools: a tool is a function (got {function!r:.60})")
        bound = inspect.ismethod(function)
        return cls(function, *_describe(getattr(function, "__func__", function), bound))

    @property
    def name(self) -> str:
        return self.schema["function"]["name"]

    def bind(self, arguments: Mapping[str, Any]) -> Function:
        """Raises ValueError, in words for the model, where the arguments do not fit the hints."""
        try:
            checked = self._validate(arguments)
        except pydantic.ValidationError as error:
            problems = [f"{'.'.join(map(str, one['loc']))}: {one['msg']}" for one in error.errors()]
            raise ValueError("; ".join(problems)) from None
        fields = self.arguments.model_fields
        return partial(
            self.function,
            **{str(fields[key].alias): getattr(checked, key) for key in checked.model_fields_set},
        )

    def _validate(self, arguments: Mapping[str, Any]) -> pydantic.BaseModel:
        try:
            return self.arguments.model_validate(arguments)
        except pydantic.ValidationError as error:
            # Models also write a list or an object as a string of JSON.
            refused = {one["loc"][0] for one in error.errors() if one["loc"]}
            texts = {key: text for key, text in arguments.items() if key in refused and isinstance(text, str)}
            decoded = {key: typed_value(text, None) for key, text in texts.items()}
            return self.arguments.model_validate({**arguments, **decoded})


@lru_cache(maxsize=256)
def _describe(function: Function, bound: bool) -> tuple[dict[str, Any], type[pydantic.BaseModel]]:
    named = getattr(function, "func", function)  # a partial
    name = getattr(named, "__name__", type(named).__name__)
    if not name.isidentifier():
        raise BadInput("tools: a tool needs a name, so define it with `def`")
    text = inspect.getdoc(named) or ""
    try:
        parameters = list(inspect.signature(function, eval_str=True).parameters.values())[bound:]
        fields: dict[str, Any] = {}
        for number, parameter in enumerate(parameters):
            if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
                raise TypeError(f"`{parameter.name}` cannot be passed by name")
            if parameter.kind is not parameter.VAR_KEYWORD and parameter.name not in getattr(
                function, "keywords", ()
            ):
                hint = Any if parameter.annotation is parameter.empty else parameter.annotation
                default: Any = ... if parameter.default is parameter.empty else parameter.default
                about = _about(parameter.name, text)
                # Under an alias, since names such as `json` and `schema` are pydantic's own.
                fields[f"field{number}"] = (
                    hint,
                    pydantic.Field(default, alias=parameter.name, description=about),
                )
        settings = pydantic.ConfigDict(extra="forbid", coerce_numbers_to_str=True)
        model = pydantic.create_model(name, __config__=settings, **fields)
        schema = model.model_json_schema()
    except (TypeError, ValueError, NameError, pydantic.PydanticUserError) as error:
        raise BadInput(f"tools: `{name}` has no schema: {str(error).splitlines()[0]}") from None
    return _standard_schema(function) or _own_schema(name, text, schema), model


def _standard_schema(function: Function) -> dict[str, Any] | None:
    """The schema that `apply_chat_template(tools=[function])` shows, so that deployment sees the same."""
    from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

    try:
        return get_json_schema(function) if inspect.isfunction(function) else None
    except (DocstringParsingException, TypeHintParsingException, ValueError):
        return None


def _own_schema(name: str, docstring: str, schema: dict[str, Any]) -> dict[str, Any]:
    """For a function that transformers refuses, such as one with a Sphinx docstring or a missing hint."""
    for described in (schema, *schema["properties"].values()):
        described.pop("title", None)
    del schema["additionalProperties"]
    for described in schema["properties"].values():  # some chat templates need both
        described.setdefault("description", "")
        described.setdefault("type", described.get("anyOf", [{}])[0].get("type", "string"))
    summary = " ".join(_SECTION.split(docstring)[0].split())
    return {"type": "function", "function": {"name": name, "description": summary, "parameters": schema}}


def _about(name: str, docstring: str) -> str | None:
    """A parameter's line in a Google or Sphinx docstring, with the lines that continue it."""
    found = re.search(rf"^( *)(?::param )?{name}(?: \(.*?\))?: *(.+(?:\n\1 +.+)*)", docstring, re.M)
    return " ".join(found[2].split()) if found else None


def as_text(result: Any) -> str:
    if isinstance(result, dict | list | tuple):
        try:
            return json.dumps(result, ensure_ascii=False, default=str)
        except (TypeError, ValueError):
            pass
    return str(result)
