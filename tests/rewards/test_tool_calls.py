import itertools
import json
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sapwood.chat.calls import make_call
from sapwood.data.expected_calls import ExpectedCall
from sapwood.data.tasks import DataConfig, load_tasks, to_task
from sapwood.episode import Stop
from sapwood.errors import BadInput
from sapwood.rewards.tool_calls.matching import mismatch
from sapwood.trainer.score import with_tool_calls
from support.runs import command
from support.scoring import attempt, make_scorer, scoring

PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer", "default": 1}}
TOOLS = [
    {"name": "weather", "parameters": {"type": "object", "properties": PROPERTIES, "required": ["city"]}}
]
ASK = [{"role": "user", "content": "Rome for 2 days, and Oslo?"}]
CALLS = [
    {"name": "weather", "arguments": {"city": "Rome", "days": 2}},
    {"name": "weather", "arguments": {"city": "Oslo"}},
]
OPENAI = [
    {"id": "a", "type": "function", "function": call | {"arguments": json.dumps(call["arguments"])}}
    for call in CALLS
]
BFCL = [{"weather": {"city": ["Rome"], "days": [2]}}, {"weather": {"city": ["Oslo"], "days": ["", 1]}}]


def written(*calls):
    return "".join(f"<tool_call>{json.dumps(call)}</tool_call>" for call in calls)


def weather(**arguments):
    return {"name": "weather", "arguments": arguments}


def task_of(**row):
    return to_task("rows line 1", {"tools": TOOLS, **row}, DataConfig())


def graded(task, *replies, **fields):
    with scoring({"tool_calls": 1}) as score:
        return score([with_tool_calls(attempt(reply, task, **fields)) for reply in replies])[0]


def rewards(task, *replies, **fields):
    return [episode.reward for episode in graded(task, *replies, **fields)]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [*ASK, {"role": "assistant", "content": None, "tool_calls": OPENAI}]},
        {"messages": [*ASK, {"role": "assistant", "content": written(*CALLS)}]},
        {"prompt": ASK, "completion": [{"role": "assistant", "tool_calls": OPENAI}]},
        {"messages": ASK, "tool_calls": OPENAI},
        {"messages": ASK, "answer": {"role": "assistant", "tool_calls": OPENAI}},
        {"query": "Q", "answers": json.dumps(CALLS)},
        {"messages": ASK, "ground_truth": BFCL},
        {"messages": ASK, "Ground Truth": json.dumps(BFCL)},
        {"messages": ASK, "ground_truth": repr(BFCL)},
        {"prompt": ASK, "reward_model": {"ground_truth": written(*CALLS)}},
        {
            "conversations": [
                {"from": "human", "value": "Q"},
                {"from": "function_call", "value": json.dumps(CALLS)},
            ]
        },
    ],
)
def test_every_form_expects_the_same_calls_in_any_order(row):
    task, (rome, oslo) = task_of(**row), CALLS
    right = [written(rome, oslo), f"Sure. {written(oslo, rome)}", written(rome, weather(city="Oslo", days=1))]
    wrong = [
        "No.",
        written(rome),
        written(rome, rome),
        written(rome, oslo, oslo),
        written(rome, weather(city="Oslo", days=3)),
        written(rome, weather(city="Oslo", unit="C")),
        written(weather(city="Rome"), oslo),
        written(rome, oslo | {"name": "forecast"}),
        written(rome, oslo) + "<tool_call>{</tool_call>",
    ]
    assert rewards(task, *right, *wrong) == [1] * len(right) + [0] * len(wrong)
    reference = make_scorer({"tool_calls": 1}).rewards["tool_calls"].reference_reply(task)
    assert graded(task, reference)[0].parts == {"tool_calls": 1, "tool_calls/calling": 1}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": ASK, "ground_truth": []},
        {"messages": ASK, "ground_truth": "[]"},
        {"query": "Q", "answers": "[]"},
        {"messages": [*ASK, {"role": "assistant", "content": "I cannot."}]},
        {"messages": [*ASK, {"role": "assistant", "content": "[1] I cannot."}], "ground_truth": []},
        {"prompt": "Q", "completion": "I cannot."},
    ],
)
def test_where_no_call_is_expected_only_a_finished_reply_without_one_is_right(row):
    task = task_of(**row)
    assert rewards(task, "Sorry.", written(CALLS[0]), "<tool_call>{</tool_call>") == [1, 0, 0]
    for stop in (Stop.LENGTH, Stop.CONTEXT):
        (episode,) = graded(task, "Sorry, but", stop=stop)
        assert episode.parts == {"tool_calls": 0, "tool_calls/declining": 0}
        assert episode.notes == {"tool_calls": "the reply was cut off"}


def test_right_calls_that_were_cut_off_are_wrong_but_a_limit_on_turns_is_no_fault():
    task = task_of(messages=ASK, ground_truth=BFCL)
    assert [rewards(task, written(*CALLS), stop=stop) for stop in (Stop.LENGTH, Stop.MAX_TURNS)] == [[0], [1]]


@pytest.mark.parametrize(
    ("accepted", "value", "is_right"),
    [
        (["New York, NY", "NYC"], "new york ny", True),
        (["NYC"], "Boston", False),
        ([2.0], 2, True),
        ([2], "2", False),
        ([1], True, False),
        ([True], 1, False),
        (["", 5], "", False),
        (["", "all"], "", True),
        ([[1, 2]], [2, 1], False),
        ([["A b"], ["c"]], ["a-b"], True),
        ([{"size": ["L"], "ice": ["", True]}], {"size": "l"}, True),
        ([{"size": ["L"], "ice": [True]}], {"size": "L"}, False),
        ([{"size": ["L"]}], {"size": "L", "ice": True}, False),
        ([[{"id": [1]}, {"id": [2]}]], [{"id": 1}, {"id": 2}], True),
        ([None, ""], None, True),
        ([3, ""], None, False),
    ],
)
def test_accepted_values_follow_bfcl(accepted, value, is_right):
    task = task_of(messages=ASK, tools=[], ground_truth=[{"f": {"x": accepted}}])
    assert rewards(task, written({"name": "f", "arguments": {"x": value}})) == [is_right]


def test_other_forms_compare_text_exactly_and_bfcl_needs_what_the_schema_requires():
    exact = task_of(query="Q", answers=[weather(city="Rome", days=2)])
    assert rewards(exact, written(weather(city="rome", days=2)), written(weather(days=2.0, city="Rome"))) == [
        0,
        1,
    ]
    (episode,) = graded(
        task_of(query="Q", ground_truth=[{"weather": {"city": ["", "Rome"]}}]), written(weather())
    )
    assert (episode.reward, episode.notes) == (0, {"tool_calls": "`weather` lacks the argument `city`"})


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 3), st.sets(st.integers(0, 3), min_size=1)), min_size=1, max_size=5))
def test_calls_match_if_any_order_of_them_does(pairs):
    values, choices = zip(*pairs, strict=True)
    calls = [make_call("f", {"x": value}) for value in values]
    expected = [ExpectedCall("f", {"x": sorted(one)}, has_choices=True) for one in choices]
    fits = any(all(map(set.__contains__, choices, order)) for order in itertools.permutations(values))
    assert (mismatch(calls, expected, ()) is None) == fits


@pytest.mark.parametrize("truth", [[[{"f": {"a": [1]}}], [{"g": {"b": [2]}}], []], "xLAM"])
def test_the_nulls_with_which_parquet_pads_calls_are_not_expected(truth, tmp_path):
    calls = [{"name": "f", "arguments": {"a": 1}}, {"name": "g", "arguments": {"b": 2}}]
    truth = [calls[:1], calls[1:], []] if truth == "xLAM" else truth
    pq.write_table(pa.table({"query": ["1", "2", "3"], "ground_truth": truth}), tmp_path / "rows.parquet")
    tasks = load_tasks(DataConfig(train=str(tmp_path / "rows.parquet"), eval_fraction=0)).train
    replies = [*map(written, calls), "No."]
    assert [rewards(task, *replies) for task in tasks] == [[1, 0, 0], [0, 1, 0], [0, 0, 1]]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({}, "has no answer"),
        ({"ground_truth": ""}, "has the answer ''"),
        ({"answer": "42"}, "has the answer '42'"),
        ({"answer": ["f(1)"]}, "needs a list of expected calls"),
        ({"ground_truth": '[{"f": {"a": [1]}'}, "cannot be read as JSON"),
        ({"ground_truth": [{"f": {"a": 1}}]}, "needs a name"),
        ({"ground_truth": [{}]}, "an empty call"),
        ({"answer": "<tool_call>{</tool_call>"}, "a call that cannot be read"),
    ],
)
def test_a_row_that_does_not_say_what_it_expects_is_refused(row, message):
    with pytest.raises(BadInput, match=f"rows line 1: .*{message}"):
        make_scorer({"tool_calls": 1}).check_tasks([task_of(query="Q", **row)])


def test_partial_credit_is_for_the_right_tools_alone_and_is_not_logged_as_right():
    task, (rome, oslo) = task_of(messages=ASK, ground_truth=BFCL), CALLS
    replies = [
        written(rome, oslo),
        written(rome, rome),
        written(rome),
        written(rome, oslo | {"name": "f"}),
        "No.",
    ]
    episodes = [with_tool_calls(attempt(reply, task)) for reply in replies]
    with scoring({"tool_calls": {"partial_credit": 0.25}}) as score:
        (scored,) = score([*episodes, replace(episodes[1], stop=Stop.LENGTH)])
    assert [episode.reward for episode in scored] == [1, 0.25, 0, 0, 0, 0]
    assert scored[1].parts["tool_calls/calling"] == 0


def test_the_calls_of_every_turn_count():
    task = task_of(messages=ASK, ground_truth=BFCL)
    first, second = (with_tool_calls(attempt(written(call), task)) for call in CALLS)
    with scoring({"tool_calls": 1}) as score:
        assert score([replace(first, turns=first.turns + second.turns)])[0][0].reward == 1


def test_score_grades_written_replies_and_never_a_reply_against_itself(tmp_path, capsys):
    row = {"messages": ASK, "tools": TOOLS, "ground_truth": BFCL}
    path = tmp_path / "rows.jsonl"
    path.write_text("\n".join(json.dumps(row | {"completion": one}) for one in (written(*CALLS), "No.")))
    assert command("score", "functions", path) == 0
    assert [json.loads(line)["reward"] for line in capsys.readouterr().out.splitlines()] == [1, 0]
    path.write_text(json.dumps({"messages": [*ASK, {"role": "assistant", "tool_calls": OPENAI}]}))
    assert command("score", "functions", path) == 2
    assert "needs a list of expected calls" in capsys.readouterr().err
