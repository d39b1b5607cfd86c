"""The recipe `functions`, its balanced sampling, and the example that makes its rows."""

import json
import runpy
from collections import Counter
from pathlib import Path

import pytest

import sapwood
from sapwood.data.tasks import DataConfig, load_tasks
from sapwood.errors import BadInput
from sapwood.rollout.balanced import BalancedOrder, balance_warnings
from support import runs

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples/bfcl.py"))


def rows(count, calls, tools=1):
    return [
        {
            "kind": f"{'calls' if calls else 'none'} of {tools}",
            "messages": [{"role": "user", "content": f"{number} {calls} {tools}"}],
            "tools": [{"name": f"f{number}_{one}", "description": "d"} for one in range(tools)],
            "ground_truth": [{f"f{number}_0": {}}] if calls else [],
        }
        for number in range(count)
    ]


def tasks_of(some_rows):
    return load_tasks(DataConfig(train=some_rows, eval_fraction=0)).train


def drawn(tasks, count):
    order = BalancedOrder(tasks, 0, None)
    return [order.task(draw) for draw in order.draw(count)]


def test_each_pair_of_draws_has_both_sides_with_the_same_offer_and_every_row_gets_its_turn():
    tasks = tasks_of(rows(6, True) + rows(30, False) + rows(10, True, 3) + rows(2, False, 3))
    draws = drawn(tasks, 80)
    kinds = [task.columns["kind"] for task in draws]
    pairs = Counter(zip(kinds[::2], kinds[1::2], strict=True))
    assert pairs == {("calls of 1", "none of 1"): 30, ("calls of 3", "none of 3"): 10}
    assert {task.place for task in draws} == {task.place for task in tasks}
    assert not list(balance_warnings(tasks))


def test_call_share_holds_within_each_offer():
    order = BalancedOrder(
        tasks_of(rows(3, True) + rows(30, False) + rows(9, True, 3) + rows(3, False, 3)), 0, None, 0.75
    )
    kinds = Counter(order.task(draw).columns["kind"] for draw in order.draw(80))
    assert kinds == {"calls of 1": 30, "none of 1": 10, "calls of 3": 30, "none of 3": 10}


def test_rows_whose_number_of_tools_gives_their_answer_away_are_left_out_with_a_warning():
    tasks = tasks_of(rows(3, True) + rows(3, False) + rows(9, False, 2))
    assert {task.columns["kind"] for task in drawn(tasks, 40)} == {"calls of 1", "none of 1"}
    (warning,) = balance_warnings(tasks)
    assert "several tools, 0 expect calls and 9 do not, so balanced sampling never draws" in warning


def test_with_one_side_alone_every_row_is_drawn_and_a_row_with_no_side_is_refused():
    tasks = tasks_of(rows(5, True))
    assert len({task.place for task in drawn(tasks, 5)}) == 5
    assert "cannot be balanced" in next(balance_warnings(tasks))
    with pytest.raises(BadInput, match=r"row 1.*needs the calls that each row expects"):
        drawn(tasks_of([{"prompt": "Q", "answer": "4"}]), 1)


@pytest.fixture
def settings(models, tmp_path):
    return lambda out: {
        "model": models(),
        "out": tmp_path / out,
        "steps": 3,
        "algorithm": {"name": "dapo"},
        "data": {"train": rows(6, True) + rows(24, False), "eval_fraction": 0.2, "call_share": 0.5},
        "rewards": {"tool_calls": 1.0, runs.letters: 1.0},
        "rollout": {"prompts": 2, "group_size": 3, "max_tokens": 4},
    }


def test_it_trains_on_both_sides_and_resumes_exactly(settings):
    whole = sapwood.train("functions", **settings("whole")).path
    for line in runs.lines(whole):
        assert {"tool_calls/calling", "tool_calls/declining"} <= line["parts"].keys()
    assert "none of 1" in runs.lines(whole, "evals.jsonl")[-1]["by"]
    with pytest.MonkeyPatch.context() as patch:
        train = sapwood.train
        patch.setattr(sapwood, "train", lambda **given: train("functions", **given))
        runs.interrupt_after(1, settings("parts"))
    runs.assert_same_run(whole, sapwood.train("functions", **settings("parts")).path)


def test_by_default_it_learns_the_expected_calls_and_its_own_sentence_for_the_other_rows(models, tmp_path):
    data = {"train": rows(1, True) + rows(1, False), "eval_fraction": 0, "call_share": 0.5}
    run = sapwood.train("functions", model=models(), out=tmp_path, steps=1, data=data, rollout={"prompts": 2})
    calling, declining = (
        one["turns"][0]["action"] for one in runs.lines(run.path, "episodes/train-000001.jsonl")
    )
    assert [call["function"] for call in calling["tool_calls"]] == [{"name": "f0_0", "arguments": {}}]
    assert declining["content"].startswith("I cannot do that") and not declining.get("tool_calls")


def test_check_tries_the_reward_on_rows_that_expect_calls(models, tmp_path, capsys):
    path = tmp_path / "rows.jsonl"
    path.write_text("\n".join(map(json.dumps, rows(6, True) + rows(24, False))))
    overrides = [f"model={models()}", f"data.train={path}", "algorithm.name=dapo", "rollout.max_tokens=4"]
    runs.command("check", "functions", *overrides)
    printed = " ".join(capsys.readouterr().out.split())
    assert "the reference gets 1, an empty reply gets 0, a copy of the prompt gets 0" in printed


def test_one_question_with_other_tools_is_no_leak():
    (row,) = rows(1, True)
    held_out = [row, row | {"tools": [{"name": "other"}]}]
    (warning,) = load_tasks(DataConfig(train=[row], eval=held_out)).warnings
    assert "(1 of 2)" in warning


def test_the_example_converts_the_benchmarks_files_and_keeps_tools_apart(tmp_path):
    (tmp_path / "possible_answer").mkdir()
    parameters = {"type": "dict", "properties": {"type": {"type": "tuple", "items": {"type": "float"}}}}
    for kind in (*EXAMPLE["TRAINED_KINDS"], *EXAMPLE["OTHER_KINDS"]):
        questions, answers = [], []
        for number in range(60):
            names = [f"f{number}", *([f"f{number ^ 1}"] if kind == "live_irrelevance" else [])]
            functions = [{"name": name, "parameters": parameters} for name in names]
            messages = [{"role": "user", "content": "Q"}]
            questions.append({"id": f"{kind}_{number}", "question": [messages], "function": functions})
            answers.append({"id": f"{kind}_{number}", "ground_truth": [{names[0]: {"type": [[1.0]]}}]})
        (tmp_path / f"BFCL_v4_{kind}.json").write_text("\n".join(map(json.dumps, questions)))
        (tmp_path / f"possible_answer/BFCL_v4_{kind}.json").write_text(
            "\n".join(map(json.dumps, answers[::-1]))
        )
    EXAMPLE["main"](tmp_path, tmp_path / "out")
    files = {path.stem: runs.lines(path.parent, path.name) for path in (tmp_path / "out").iterdir()}
    names = {
        name: {one for row in found for one in EXAMPLE["tool_names"](row)} for name, found in files.items()
    }
    assert not names["train"] & (names["validation"] | names["test"] | names["other_kinds"])
    assert not names["validation"] & names["test"]
    assert 2 * sum(not row["ground_truth"] for row in files["test"]) == len(files["test"])
    row = next(row for row in files["train"] if row["kind"] == "live_simple")
    assert list(row["ground_truth"][0]) == EXAMPLE["tool_names"](row)
    assert row["tools"][0]["function"]["parameters"] == {
        "type": "object",
        "properties": {"type": {"type": "array", "items": {"type": "number"}}},
    }
