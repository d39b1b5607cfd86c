"""Each mistake is named with its place, before the weights load, and changes no file."""

import json

import pytest

from sapwood import BadInput
from sapwood.algorithms.grpo import Grpo
from sapwood.config.reading import read_recipe
from sapwood.config.recipe import Recipe
from support.runs import command, contents, write_recipe


@pytest.fixture
def here(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_recipe(tmp_path, models())
    return tmp_path


@pytest.fixture
def refused(here, monkeypatch, capsys):
    def check(words, *expected):
        before, folders = contents(here), set(here.rglob("*"))
        capsys.readouterr()
        with monkeypatch.context() as patch:
            patch.setattr("sapwood.models.policy.load_model", lambda *_: pytest.fail("weights loaded"))
            assert command(*words) == 2
        said = capsys.readouterr().err
        assert all(part in said for part in expected) and "Traceback" not in said, said
        assert contents(here) == before and set(here.rglob("*")) == folders
        return said

    return check


@pytest.mark.parametrize("verb", ["train", "check"])
@pytest.mark.parametrize(
    ("override", "expected"),
    [
        (
            "rollout.group_sise=4",
            "recipe.toml: rollout: unknown key `group_sise`; did you mean `group_size`?",
        ),
        ("rollout.group_size=1", "rollout.group_size: must be at least 2"),
        ("rollout.min_p=0.1", "`min_p` is not offered"),
        ("rollout.max_turns=3", "needs `tools` or an `env`"),
        ("rollout.context=5000", "rollout.context: the model's own context is only 1024"),
        ("optimizer.adamw_lr=1", 'is for name = "muon"'),
        ("optimizer.lr=nan", "optimizer.lr: Input should be a finite number"),
        ("steps=many", "steps: Input should be a valid integer"),
        ("steps", "an override is KEY=VALUE"),
        ("steps.each=1", "`steps` is a value, not a section"),
        ("accept_changes=reward", "did you mean `rewards`?"),
        ("data.prompt=question", "tasks.jsonl line 1: no column `question` (data.prompt)"),
        ("data.train=task.jsonl", "task.jsonl: no such file; did you mean `tasks.jsonl`?"),
        (
            "data.train=https://me:secret@127.0.0.1/tasks.jsonl",
            "https://***@127.0.0.1/tasks.jsonl: addresses",
        ),
        ('data.extra_eval={"a/b"="tasks.jsonl"}', "data.extra_eval: `a/b`"),
        ("eval.rewards={}", "eval.rewards is empty"),
        ("rewards.maths=1", "did you mean `math`?"),
        ("rewards.exact=1", "tasks.jsonl line"),
        ("rewards.mine.py:leters=1", "mine.py has no `leters`; did you mean `letters`?"),
        ("rewards={}", "[rewards] is empty"),
        ("tools=pyhton", "did you mean `python`?"),
        ("model=nobody/nothing", "model: `nobody/nothing` is not a folder, and the hub did not give it"),
        ("model=./missing", "missing is not a folder"),
        ("model=.", "has no config.json"),
        ("model=none", "model is missing"),
        ("device=abacus", "device"),
        ("out=.", "holds files that are not a run"),
        ("out=mine.py", "is a file, not a folder"),
        ("out=mine.py/run", "out: cannot write to"),
    ],
)
def test_a_bad_setting(refused, verb, override, expected):
    refused([verb, "recipe.toml", override], expected)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ('{"prompt": "cut', "tasks.jsonl line 900"),
        ('{"text_of_task": "a"}', "tasks.jsonl line 900: no prompt"),
        (json.dumps({"prompt": "a" * 2000}), "tasks.jsonl line 900 (2019 tokens): the prompt is too long"),
    ],
    ids=["broken", "without its column", "too long"],
)
def test_a_bad_row(refused, here, row, expected):
    rows = [json.dumps({"prompt": f"task {number}"}) for number in range(1000)]
    rows[899] = row
    (here / "tasks.jsonl").write_text("\n".join(rows))
    refused(["train", "recipe.toml"], expected)


def test_a_bad_recipe_file(refused, here):
    (here / "broken.toml").write_text("steps = 1\n[data\n")
    refused(["train", "broken.toml"], "broken.toml: not a TOML recipe", "line 2")
    refused(["train", "quikstart"], "did you mean `quickstart`?")


def test_a_folder_that_holds_another_run(refused, here):
    assert command("train", "recipe.toml", "steps=1") == 0
    for verb in ("train", "check"):
        refused(
            [verb, "recipe.toml", "seed=1"], "run holds a run that differs", "seed: it was 0 and is now 1"
        )
    refused(["export", "run", "run/model"], "already exists")
    refused(["export", "run", "new", "--adapter"], "has no adapter")
    refused(["export", "run", "new", "--checkpoint", "7"], "has no checkpoint `7`", "[1]")
    refused(["eval", "recipe.toml", "--checkpoint", "best"], "--checkpoint needs a run folder")
    refused(["eval", "run", "data.eval_fraction=0"], "there are no held-out tasks")
    manifest = json.loads((here / "run/manifest.json").read_text())
    for damage, expected in [
        ({**manifest, "format": 2}, "upgrade Sapwood"),
        ({"format": 1}, "manifest.json"),
    ]:
        (here / "run/manifest.json").write_text(json.dumps(damage))
        for words in (["train", "recipe.toml"], ["eval", "run"], ["export", "run", "new"], ["verify", "run"]):
            refused(words, expected)


@pytest.mark.parametrize("words", ["eval .", "export . new", "verify .", "view ."])
def test_a_folder_that_holds_no_run(refused, words):
    refused(words.split(), "not a run folder")


def test_a_misspelling_of_any_key_names_the_key():
    tried = set()
    for section in Recipe.known_keys():
        section_class = Grpo if section == "algorithm" else Recipe.section_class(section)
        names = section_class.model_fields if section_class else ()
        for key in [section, *(f"{section}.{name}" for name in names)]:
            with pytest.raises(BadInput, match=f"did you mean `{key.rpartition('.')[2]}`"):
                read_recipe(None, [f"{key}{key[-1]}=1"])
            tried.add(key)
    assert {
        "steps",
        "rollout.group_size",
        "lora.rank",
        "cluster.learners",
        "memory.slots",
        "algorithm.kl",
    } <= tried
