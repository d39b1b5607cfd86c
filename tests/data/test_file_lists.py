"""A list of files as a source, beside a list of prompts."""

import json
import tomllib
from pathlib import Path

import pytest

import sapwood
from sapwood.config.reading import read_recipe
from sapwood.config.record import to_toml
from sapwood.data.files import read_rows
from sapwood.data.tasks import DataConfig, load_tasks
from sapwood.errors import BadInput
from sapwood.settings import PYTHON_OBJECT
from sapwood.trainer.verify import verify_run
from support.runs import write_recipe


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("one", "two"):
        Path(folder).mkdir()
        Path(folder, "a.jsonl").write_text(json.dumps({"prompt": f"from {folder}"}))
    Path("one/my b.csv").write_text("question\nfrom a table\n")
    Path("one/make.py").write_text("def rows():\n    return ['from code']\n")
    Path("empty.jsonl").touch()


def test_files_are_read_in_turn_and_named_apart():
    rows = list(read_rows(["two/a.jsonl", Path("one/a.jsonl"), "one/my b.csv", "one/make.py:rows"]))
    assert rows == [
        ("two/a.jsonl line 1", {"prompt": "from two"}),
        ("one/a.jsonl line 1", {"prompt": "from one"}),
        ("one/my b.csv line 2", {"question": "from a table"}),
        ("make.py:rows row 1", {"prompt": "from code"}),
    ]


def test_paths_are_relative_to_the_recipe_and_are_recorded(tmp_path):
    Path("one/r.toml").write_text(
        '[data]\ntrain = ["a.jsonl", "../two/a.jsonl"]\neval = ["my b.csv"]\n'
        'extra_eval.more = ["make.py:rows"]\n[[stages]]\n[[stages]]\ndata.train = ["a.jsonl"]\n'
    )
    recorded = tomllib.loads(to_toml(read_recipe("one/r.toml")))
    assert recorded["data"]["train"] == [f"{tmp_path}/one/a.jsonl", f"{tmp_path}/two/a.jsonl"]
    assert recorded["data"]["eval"] == [f"{tmp_path}/one/my b.csv"]
    assert recorded["data"]["extra_eval"] == {"more": [f"{tmp_path}/one/make.py:rows"]}
    assert recorded["stages"][1]["data"]["train"] == [f"{tmp_path}/one/a.jsonl"]
    from_python = tomllib.loads(to_toml(read_recipe(None, data=[Path("two/a.jsonl")])))
    assert from_python["data"]["train"] == [f"{tmp_path}/two/a.jsonl"]


def test_a_list_of_prompts_stays_one():
    prompts = [
        "Summarise sales.csv",
        "one",
        "3/4",
        "note:this",
        "See https://example.org",
        "a " * 999 + ".json",
    ]
    recipe = read_recipe(None, data={"train": prompts, "eval_fraction": 0})
    sets = load_tasks(recipe.data)
    assert ([task.prompt for task in sets.train], sets.warnings) == (prompts, [])
    assert tomllib.loads(to_toml(recipe))["data"]["train"] == PYTHON_OBJECT
    (warning,) = load_tasks(DataConfig(train=["my a.csv", "my b.csv"], eval_fraction=0)).warnings
    assert "is read as prompts" in warning


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (["one/a.jsonl", "two/b.jsonl"], r"two/b.jsonl: no such file; did you mean `a.jsonl`"),
        (["x.jsonl", "y.jsonl"], "x.jsonl: no such file"),
        (["one/a.jsonl", "my c.csv"], "my c.csv: no such file"),
        ([Path("one")], "one: is a folder"),
        (["notes.txt"], "notes.txt: no such file"),
        (
            ["one/a.jsonl", "What is 2 + 2?"],
            r"data.train: the list names a file .* entry 2 is none \('What is",
        ),
        ([{"prompt": "a"}, "one/a.jsonl"], "entry 1 is none"),
        (["one/a.jsonl", "empty.jsonl"], "empty.jsonl holds no rows"),
        ("[a.jsonl,b.jsonl]", "written as a list"),
    ],
)
def test_bad_lists(source, message):
    with pytest.raises(BadInput, match=message):
        load_tasks(read_recipe(None, data=source).data)


def test_a_change_to_any_file_is_seen_by_verify_and_by_a_resume(models, tmp_path):
    recipe, data = write_recipe(tmp_path, models()), {"train": ["tasks.jsonl", "two/a.jsonl"]}
    run = sapwood.train(recipe, steps=1, data=data)
    assert dict(verify_run(run.path))["data"] == []
    Path("two/a.jsonl").write_text('{"prompt": "from two", "more": 1}')
    assert "changed" in dict(verify_run(run.path))["data"][0]
    with pytest.raises(BadInput, match=r"data: .* changed"):
        sapwood.train(recipe, steps=2, data=data)
