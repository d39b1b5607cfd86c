"""A run folder or a checkpoint as `model`."""

import json
import shutil
from pathlib import Path

import pytest

import sapwood
from support import masked, remembering
from support.runs import command, contents, lines, write_recipe


@pytest.fixture(scope="module")
def trained(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    words = ["lora.rank=4", "checkpoint.every=1", "checkpoint.keep=2", "eval.every=1", "optimizer.lr=0.1"]
    assert command("train", write_recipe(folder, models()), "steps=2", *words) == 0
    return folder


@pytest.fixture
def scores(trained, tmp_path, monkeypatch):
    """Goes to a copy of that folder, and gives the log-probabilities of a held-out reply at each step."""
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    by_step = {step: first_reply("run", step) for step in range(3)}
    assert len({tuple(logprobs) for logprobs in by_step.values()}) == 3
    return {step: pytest.approx(logprobs, abs=1e-3) for step, logprobs in by_step.items()}


def first_reply(run, step=0):
    return lines(run, f"episodes/eval-{step:06d}-held_out.jsonl")[0]["turns"][0]["logprobs"]


@pytest.mark.parametrize(("model", "step"), [("run", 2), ("run/checkpoints/step-000001", 1)])
def test_train_check_and_eval_start_from_it_and_a_resume_outlives_it(scores, model, step):
    before, words = contents(Path("run")), ["recipe.toml", f"model={model}", "out=new", "lora.rank=2"]
    assert command("check", *words) == command("eval", *words, "--out", "kept") == 0
    assert first_reply("kept") == scores[step] and not Path("new").exists()
    assert command("train", *words, "steps=1") == 0
    assert first_reply("new") == scores[step] and contents(Path("run")) == before

    shutil.rmtree("run")
    assert command("train", *words, "steps=2") == command("train", "new/recipe.toml", "steps=3") == 0
    assert command("verify", "new") == command("eval", "new") == command("check", *words) == 0
    assert json.loads(Path("new/manifest.json").read_text())["accepted_changes"] == []
    Path("new").rename("moved")
    assert command("train", "moved/recipe.toml", "out=moved", "steps=4") == 0


def test_a_run_gives_its_latest_checkpoint_if_its_export_is_of_another_step(scores):
    manifest = json.loads(Path("run/manifest.json").read_text())
    shutil.rmtree("run/checkpoints/step-000002")
    assert manifest["export_step"] == 2
    assert command("eval", "recipe.toml", "model=run", "--out", "kept") == 0
    assert first_reply("kept") == scores[1]


def test_eval_takes_a_checkpoint_in_place_of_the_run(scores):
    assert command("eval", "run/checkpoints/step-000001", "--out", "kept") == 0
    assert first_reply("kept", 1) == scores[1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["train", "recipe.toml", "model=run"], "would write into"),
        (["train", "recipe.toml", "model=run", "out=run/inner"], "would write into"),
        (["train", "recipe.toml", "model=run", "out=new", "rollout.context=9999"], "rollout.context"),
        (["train", "recipe.toml", "model=run", "out=new", "policy=diffusion"], "Set policy=causal"),
        (["train", "recipe.toml", "model=stray", "out=new"], "a checkpoint outside its run folder"),
        (["eval", "run", "model=run"], "recipe.toml model="),
    ],
)
def test_what_is_refused_changes_nothing(scores, tmp_path, capsys, words, message):
    shutil.copytree("run/checkpoints/step-000001", "stray")
    before = contents(tmp_path)
    assert command(*words) == 2 and message in capsys.readouterr().err
    assert contents(tmp_path) == before and not Path("new").exists()


def test_another_checkpoint_on_a_resume_is_a_change_of_model(scores, capsys):
    assert command("train", "recipe.toml", "model=run", "out=new", "steps=1") == 0
    before = contents(Path("new"))
    assert command("train", "recipe.toml", "model=run/checkpoints/step-000001", "out=new") == 2
    assert "are not those of" in capsys.readouterr().err and contents(Path("new")) == before


@pytest.mark.parametrize("policy", ["control", "diffusion", "memory"])
def test_other_policies_go_on_from_a_checkpoint(models, tmp_path, policy):
    settings = {
        "control": lambda: {"recipe": "optimizer", "rollout": {"prompts": 2, "max_turns": 5}},
        "diffusion": lambda: masked.settings(masked.save_model(tmp_path / "masked"), None),
        "memory": lambda: remembering.settings(models(), None),
    }[policy]()
    settings |= {"steps": 1, "data": settings.get("data", {}) | {"eval_limit": 1}}
    source = sapwood.train(**settings | {"out": tmp_path / "source"}).path
    shutil.rmtree(source / "model")
    new = sapwood.train(**settings | {"out": tmp_path / "new", "model": source}).path

    def played(run, step):
        (episode,) = lines(run, f"episodes/eval-{step:06d}-held_out.jsonl")
        return episode["reward"], [turn["logprobs"] for turn in episode["turns"]], episode["parts"]

    assert played(new, 0) == played(source, 1) != played(source, 0)
