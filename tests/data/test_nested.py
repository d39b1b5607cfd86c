"""Nested values, in the forms in which writers leave them."""

import csv
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sapwood.data.nested import parse
from sapwood.data.tasks import DataConfig, load_tasks, to_task
from sapwood.errors import BadInput


def call(name, **arguments):
    return {"id": f"to {name}", "type": "function", "function": {"name": name, "arguments": arguments}}


def tool(name, parameter):
    parameters = {"type": "object", "properties": {parameter: {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


USER = {"role": "user", "content": 'It\'s "late"\nhere'}
ROW = {
    "messages": [
        USER,
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [call("time", city="Oslo"), call("add", terms=[1, -2])],
        },
        {"role": "tool", "content": '{"hour": 23}'},
    ],
    "tools": [tool("time", "city"), tool("add", "terms")],
    "reward_model": {"ground_truth": ["23", "11"]},
    "extra_info": {"index": 7},
}


def as_arrays(value):
    """As pandas reads Parquet."""
    if isinstance(value, dict):
        return {key: as_arrays(one) for key, one in value.items()}
    if not isinstance(value, list):
        return value
    return np.array([as_arrays(one) for one in value], dtype=None if isinstance(value[0], int) else object)


def padded(row):
    return pyarrow.Table.from_pylist([row]).to_pylist()[0]


def each_column(write):
    return lambda row: {name: write(value) for name, value in row.items()}


def inner_text(row):
    user, reply, result = json.loads(json.dumps(row["messages"]))
    for one in reply["tool_calls"]:
        one["function"]["arguments"] = json.dumps(json.dumps(one["function"]["arguments"]))
    reply |= {"content": None, "tool_calls": json.dumps(reply["tool_calls"])}
    tools = json.loads(json.dumps(row["tools"]))
    tools[0]["function"]["parameters"] = json.dumps(tools[0]["function"]["parameters"])
    messages = [json.dumps(user), reply, result | {"tool_calls": None}]
    return row | {"messages": messages, "tools": [json.dumps(one) for one in tools]}


TEXTS = {
    "json": each_column(json.dumps),
    "json twice": each_column(lambda value: json.dumps(json.dumps(value))),
    "repr": each_column(repr),
    "printed arrays": lambda row: each_column(str)(as_arrays(padded(row))),
}
OBJECTS = {"padded": padded, "arrays": lambda row: as_arrays(padded(row)), "inner text": inner_text}


def saved(folder, suffix, row):
    path = folder / f"rows.{suffix}"
    if suffix == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), path)
    elif suffix == "jsonl":
        path.write_text(json.dumps(row))
    else:
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([row, row.values()])
    return path


def assert_restored(source):
    (task,) = load_tasks(DataConfig(train=source, eval_fraction=0)).train
    assert (task.prompt, task.answer) == (ROW["messages"], ["23", "11"])
    assert (task.columns["tools"], task.columns["extra_info"]) == (ROW["tools"], {"index": 7})


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("form", TEXTS)
def test_values_that_were_written_as_text(tmp_path, form, suffix):
    assert_restored(saved(tmp_path, suffix, TEXTS[form](ROW)))


@pytest.mark.parametrize("form", [*TEXTS, *OBJECTS])
def test_rows_from_python_are_restored_and_left_unchanged(form):
    before = repr(row := (TEXTS | OBJECTS)[form](ROW))
    assert_restored([row])
    assert repr(row) == before


def test_arrow_structs(tmp_path):
    assert_restored(saved(tmp_path, "parquet", ROW))
    assert_restored(pyarrow.Table.from_pylist([ROW]))


@pytest.mark.parametrize(
    "text",
    [
        '{"a": 1}',
        "[1, 2]",
        '[{"role": "admin"}]',
        '[{"role": "user", "content": "a"}] Is it valid?',
        '"a"',
        "[{'",
    ],
)
def test_text_that_only_looks_like_json_stays_text(text):
    row = {"prompt": text, "answer": text, "completion": text, "chosen": text, "tests": text, "mine": text}
    task = to_task("row", row, DataConfig())
    assert (task.prompt, task.answer, task.columns) == (text, text, row)


def test_nulls_that_are_meant_and_numeric_arrays_are_kept():
    schema = {"name": "f", "parameters": {"properties": {"x": {"default": None}}}}
    reply = {"role": "assistant", "content": None, "tool_calls": [call("f", x=None)]}
    row = {"messages": [USER, reply, USER], "tools": json.dumps([schema]), "grid": np.eye(2)}
    task = to_task("row", row, DataConfig())
    assert task.prompt[1]["tool_calls"] == [call("f", x=None)] and task.columns["tools"] == [schema]
    assert task.columns["grid"] is row["grid"]


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ({"content": "4", "thinking": "Hm", "name": None}, {"thinking": "Hm"}),
        ({"content": "4", "reasoning": "Hm", "tool_calls": []}, {"reasoning": "Hm"}),
        ({"content": [{"type": "thinking", "thinking": "Hm"}, {"text": "4"}]}, {"reasoning_content": "Hm"}),
        ({"content": [{"type": "reasoning", "text": "Hm"}, {"text": "4"}]}, {"reasoning_content": "Hm"}),
        (
            {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}, {"text": "4"}]},
            {"reasoning_content": "Hm"},
        ),
        (
            {"content": "4", "function_call": {"name": "f", "arguments": ""}},
            {"tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {}}}]},
        ),
    ],
)
def test_reasoning_and_calls_of_a_reply(given, kept):
    task = to_task("row", {"messages": [USER, {"role": "assistant", **given}, USER]}, DataConfig())
    assert task.prompt[1] == {"role": "assistant", "content": "4", **kept}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (
            {"messages": '[{"role": "user", "content": "cut'},
            "`messages` cannot be read as JSON: Unterminated",
        ),
        ({"prompt": "a", "tools": '[{"name": '}, "`tools` cannot be read"),
        ({"prompt": "a", "extra_info": "{'a': open('f')}"}, "`extra_info` cannot be read"),
        (
            {"messages": [USER, {"role": "assistant", "tool_calls": [{"name": "f", "arguments": "[1]"}]}]},
            "a tool call needs .*message 2",
        ),
    ],
)
def test_a_broken_value_is_refused(row, message):
    with pytest.raises(BadInput, match=f"row 3: {message}"):
        to_task("row 3", row, DataConfig())


def test_printed_arrays_are_neither_joined_nor_cut_short():
    assert parse("['a' 'b c'\n 'd']") == ["a", "b c", "d"]
    assert parse("[[ 1. -2.]\n [ 3.  4.]]") == [[1, -2], [3, 4]]
    for text in (str(np.arange(2000)), "[1], [2]", "{'a': 1, 'a': 2}"):
        with pytest.raises(ValueError, match="line 1"):
            parse(text)


_WORDS = st.text("a'\" \\\n[{,é")


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.dictionaries(_WORDS, st.one_of(_WORDS, st.none(), st.booleans(), st.lists(st.integers()))))
)
def test_any_repr_is_read_back(value):
    assert parse(repr(value)) == value
