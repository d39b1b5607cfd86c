"""Reads the tool calls that a row expects, in OpenAI's, xLAM's or BFCL's form."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sapwood.chat.calls import Call, Schemas, make_call, required_parameters, schema_of
from sapwood.chat.reading import json_calls_in_text
from sapwood.data.columns import first_of, is_blank, prompt_column
from sapwood.data.messages import is_message, read_calls, read_message, written_role
from sapwood.data.nested import decode_nested
from sapwood.episode import Task
from sapwood.errors import BadInput

OPTIONAL = ""  # Among BFCL's accepted values, this means that the argument may be left out.

_CALL_COLUMNS = ("tool_calls", "completion")


@dataclass(frozen=True)
class ExpectedCall:
    """One call that a reply should make."""

    name: str
    arguments: Mapping[str, Any]
    has_choices: bool = False  # As in BFCL, each argument is a list of the values that are accepted.

    def example(self, tools: Schemas) -> Call:
        """Returns a call that meets this expectation, without the arguments that may be left out."""
        if not self.has_choices:
            return make_call(self.name, self.arguments)
        required = required_parameters(schema_of(self.name, tools))
        needed = {
            key: choices
            for key, choices in self.arguments.items()
            if key in required or OPTIONAL not in choices
        }
        return make_call(self.name, _first_choices(needed))


def is_choices(value: Any) -> bool:
    """Whether a value is an object as BFCL writes them, with a list of accepted values for each key."""
    return isinstance(value, Mapping) and all(isinstance(choices, list) for choices in value.values())


def _first_choices(value: Any) -> Any:
    if isinstance(value, list):
        return [_first_choices(item) for item in value]
    if not is_choices(value):
        return value
    given = {key: [one for one in choices if one != OPTIONAL] for key, choices in value.items()}
    return {key: _first_choices(choices[0]) for key, choices in given.items() if choices}


def expected_calls(task: Task) -> list[ExpectedCall] | None:
    """Returns the calls that the row expects, which may be none, or None if the row does not say.

    They are in the row's answer, in the assistant's message that ends its conversation, or in its
    `tool_calls` or `completion`. Raises BadInput if what is there looks like calls and cannot be read.
    """
    where = f"{task.place}: the expected reply"
    conversation = prompt_column(task.columns)[1]
    if isinstance(conversation, list) and conversation and is_message(conversation[-1]):
        last = read_message(conversation[-1], where)
        if last["role"] == "assistant" and task.answer == last["content"]:
            return _from_message(last, where)
    column, value = (None, task.answer) if task.answer is not None else first_of(task.columns, _CALL_COLUMNS)
    value = decode_nested(value)
    if isinstance(value, list) and value and is_message(value[0]):
        value = value[0]  # Any later messages answer this one's calls.
    if is_message(value) and written_role(value) != "user":
        return _from_message(read_message(value, where), where)
    if isinstance(value, str):
        if value.lstrip().startswith(("[{", '{"', "{'")):
            raise BadInput(f"{where} cannot be read as JSON (got {value!r:.60})")
        # Text without a call is a whole reply in `completion`. In an answer, it is for another reward.
        return _from_message({"content": value}, where) or ([] if column == "completion" else None)
    calls = [value] if isinstance(value, Mapping) else value
    if not isinstance(calls, list | tuple):
        return None
    calls = [decode_nested(call) for call in calls]
    if not all(isinstance(call, Mapping) for call in calls):
        return None
    return [expected for call in calls for expected in _from_object(call, where)]


def _from_message(message: Mapping[str, Any], where: str) -> list[ExpectedCall]:
    calls = message.get("tool_calls") or json_calls_in_text(message["content"])
    for call in calls:
        if "error" in call:
            raise BadInput(f"{where} has a call that cannot be read: {call['error']}")
    return [ExpectedCall(call["function"]["name"], call["function"]["arguments"]) for call in calls]


def _from_object(call: Mapping[str, Any], where: str) -> list[ExpectedCall]:
    fields = _without_padding(call)
    if len(fields) == 1:
        [(name, arguments)] = fields.items()
        if isinstance(arguments, Mapping) and is_choices(arguments := _without_padding(arguments)):
            return [ExpectedCall(str(name), arguments, has_choices=True)]
    if is_blank(fields):
        raise BadInput(f"{where} has an empty call. Write [] where no call is expected")
    return _from_message({"tool_calls": read_calls(fields, where)}, where)


def _without_padding(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Arrow gives each object the fields of all the others in its column, as nulls."""
    return {key: value for key, value in fields.items() if value is not None}
