"""The examples for MBPP, GSM8K and HotpotQA, on rows in those data sets' formats."""

import json
import runpy
import shutil
import subprocess
import sys

import pytest

import sapwood
from support import runs
from support.pages import ROOT

MBPP, GSM8K, HOTPOTQA = ROOT / "examples/mbpp", ROOT / "examples/gsm8k", ROOT / "examples/hotpotqa"
SMALL = {"steps": 1, "rollout": {"prompts": 2, "max_tokens": 4}}


def run_script(script, rows, folder, *arguments):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    command = [sys.executable, script, "rows.jsonl", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, check=True, timeout=60).stdout


def test_mbpp_is_tested_on_ids_11_to_510_and_trained_on_none_of_them(models, tmp_path):
    ids = [1, 10, 11, 510, 511, 600, 601, 974]
    rows = [
        {
            "task_id": n,
            "text": f"Return {n}.",
            "code": f"def f(): \r\n\treturn {n}",
            "test_list": [f"assert f() == {n}"],
        }
        for n in ids
    ]
    run_script(MBPP / "split.py", rows, tmp_path)
    files = {name: tmp_path / f"mbpp_{name}.jsonl" for name in ("train", "validation", "test")}
    found = [
        [json.loads(line)["task_id"] for line in path.read_text().splitlines()] for path in files.values()
    ]
    assert found == [[1, 10, 601, 974], [511, 600], [11, 510]]
    data = {"train": files["train"], "eval": files["test"]}
    assert json.loads(files["test"].read_text().splitlines()[0])["reference"] == "def f():\n    return 11"
    stages = [{"algorithm": {"name": name}, "steps": 1} for name in ("sft", "dapo")]
    settings = {"data": data, "stages": stages, "rollout": {"max_tokens": 4}, "out": tmp_path / "run"}
    assert sapwood.train(MBPP / "recipe.toml", model=models(), **settings).summary["steps"] == 2


@pytest.mark.parametrize(
    ("reply", "reward"),
    [
        ("600*2=1200", 1),
        ("30*20=500\n500*2=1000", 1),  # The calculator corrects 500 to 600.
        ("30*20=500\n1500-300=1200", 1),  # 1500 is not that 500.
        ("1/3=0.33\n0.33*3600=1188", 1),
        ("600+2=1200", 0),
        ("600*2=1200\n1200+1=1201", 0),
        ("It is 1200.", 0),
        ("1/0=1200", 0),
        ("", 0),
    ],
)
def test_equations_are_graded_by_their_value_and_not_by_what_they_claim(reply, reward):
    calculated = runpy.run_path(str(GSM8K / "equations.py"))["calculated"]
    assert calculated(reply, "It is 600*2=<<600*2=1200>>1,200.\n#### 1,200") == reward


def test_gsm8k_trains_on_the_marked_steps_that_lead_to_the_answer(models, tmp_path):
    rows = [
        {"question": "Whole?", "answer": "Half is <<8/2=4>>4.\nIn all <<8+4=12>>12.\n#### 12"},
        {"question": "A step unmarked?", "answer": "Half is <<8/2=4>>4.\nIn all 12.\n#### 12"},
    ]
    printed = run_script(GSM8K / "equations.py", rows, tmp_path)
    assert json.loads(printed) == rows[0] | {"reference": "8/2=4\n8+4=12"}
    data = {"train": [json.loads(printed)] * 2, "eval": rows[1:]}
    model = models(max_position_embeddings=4096)
    run = sapwood.train(GSM8K / "recipe.toml", model=model, data=data, out=tmp_path / "run", **SMALL)
    assert run.summary["steps"] == 1


def test_a_spoilt_solution_fails_two_tests_and_a_problem_without_such_a_fault_is_left_out(tmp_path):
    tests = [f"assert f({n}) == {n + 1}" for n in range(3)]
    rows = [
        {"task_id": 1, "text": "Add one.", "code": "def f(n):\r\n\treturn n + 1", "test_list": tests},
        {"task_id": 2, "text": "No fault fits.", "code": "f = lambda n: -~n", "test_list": tests},
        {"task_id": 3, "text": "Wrong already.", "code": "f = lambda n: n + 5", "test_list": tests},
    ]
    spoilt = json.loads(run_script(MBPP / "spoil.py", rows, tmp_path))
    assert spoilt["files"]["solution.py"].removeprefix("def f(n):\n\treturn ") in ("n - 1", "n * 1", "n + 2")
    assert (spoilt["task_id"], spoilt["tests"]) == (1, tests) and tests[0] in spoilt["prompt"]


@pytest.fixture
def hotpot(tmp_path, monkeypatch):
    passages = {
        "Oak Hall (house)": "A manor in Lund that Berg designed.",
        "Berg": "A poet from Riga.",
        "Elm Mill": "A mill in Bern.",
    }
    corpus = [{"id": title[0], "title": title, "text": text} for title, text in passages.items()]
    (tmp_path / "corpus.jsonl").write_text("".join(json.dumps(row) + "\n" for row in corpus))
    questions = [
        ("Where is the maker of that manor in Lund from?", "Riga", "BO", "bridge", "train"),
        ("Is Elm Mill older than Oak Hall?", "no", "OE", "comparison", "train"),
        ("Which mill did the poet own?", "Elm Mill", "EB", "bridge", "train"),  # Neither names the other.
        ("What is Berg?", "A poet", "B", "bridge", "dev"),
        ("What is in Bern?", "A mill", "E", "bridge", "test"),
    ]
    rows = [
        {"question": question, "answers": [answer], "gold_ids": [*gold], "type": kind, "split": split}
        for question, answer, gold, kind, split in questions
    ]
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    run_script(HOTPOTQA / "prepare.py", rows, tmp_path, "corpus.jsonl")
    return tmp_path


def test_a_hotpotqa_demonstration_searches_only_for_names_that_it_has_read(hotpot):
    bridge, comparison = (row["demonstration"] for row in runs.lines(hotpot, "hotpot_demonstrations.jsonl"))
    assert bridge[0] == "<search>Where is the maker of that manor in Lund from?</search>"
    assert bridge[1:] == ["<search>Berg</search>", "<answer>Riga</answer>"]
    assert comparison == ["<search>Elm Mill</search>", "<search>Oak Hall</search>", "<answer>no</answer>"]
    sizes = [len(runs.lines(hotpot, f"hotpot_{name}.jsonl")) for name in ("train", "validation", "test")]
    assert sizes == [3, 1, 1]


def test_the_hotpotqa_teacher_names_only_what_the_agent_has_read(hotpot):
    next_title = runpy.run_path(str(shutil.copy(HOTPOTQA / "teacher.py", hotpot)))["next_title"]
    question = "Where is the maker of that manor in Lund from?"
    manor = {"query": "manor", "result": "<result>Oak Hall (house): A manor that Berg designed.</result>"}
    poet = {"query": "poet", "result": "<result>Berg: A poet from Riga.</result>"}
    assert next_title(question, [manor, manor]) == "Berg"
    assert next_title(question, [manor]) is None  # That round is the one to be replaced.
    assert next_title(question, [poet, poet]) is None


def test_the_hotpotqa_recipe_keeps_its_demonstrations_and_runs_its_three_stages(hotpot, models):
    for name in ("recipe.toml", "teacher.py"):
        shutil.copy(HOTPOTQA / name, hotpot)
    small = [f"stages.{n}.{key}" for n in range(3) for key in ("steps=1", "rollout.prompts=2")]
    model = models(max_position_embeddings=4096)
    assert runs.command("train", "recipe.toml", f"model={model}", "out=run", *small) == 0
    steps = runs.lines(hotpot / "run")
    assert [line["stage"] for line in steps] == [0, 1, 2] and steps[0]["kept"] == 1
