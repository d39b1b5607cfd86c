"""A run folder that was written in format 1 must open, verify and resume for good."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import sapwood
from sapwood.viewer.reader import open_runs
from support.runs import command, contents, episodes, exported, lines, summary

FIXTURE = Path(__file__).parents[1] / "fixtures/format_1"


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "copy") / "run"


def test_it_opens_verifies_evaluates_and_exports(run, tmp_path, capsys):
    overview = open_runs([run])[0].overview()
    assert (overview["status"], len(overview["metrics"]), overview["problems"]) == ("finished", 2, [])
    assert command("verify", run) == 0 and capsys.readouterr().out.count(": ok") == 9
    assert command("eval", run, "--json") == 0
    score = json.loads(capsys.readouterr().out)
    assert (score["mean"], score["basis"]) == (summary(run)["eval"]["after"], overview["evals"][-1]["basis"])
    assert command("export", run, tmp_path / "again") == 0
    again = load_file(tmp_path / "again/model.safetensors")
    assert all(weight.equal(again[name]) for name, weight in exported(run).items())


@pytest.mark.parametrize("recipe", ["recipe.toml", "run/recipe.toml"])
def test_it_resumes_with_the_tasks_that_it_had_not_reached(run, recipe):
    assert command("train", run.parent / recipe, "steps=4") == command("verify", run) == 0
    assert lines(run)[:2] == lines(FIXTURE / "run") and summary(run)["steps"] == 4
    assert len({episode["task"] for episode in episodes(run)}) == 8
    moments = load_file(run / "checkpoints/step-000004/optimizer-0000.safetensors")
    counts = {int(count) for name, count in moments.items() if name.endswith("/step")}
    assert counts == {sum(line["optimizer_steps"] for line in lines(run))} == {4}


@pytest.mark.parametrize("policy", ["memory", "diffusion", "control"])
def test_a_run_of_another_policy_acts_as_it_did_and_resumes(run, tmp_path, policy):
    run, name = run.with_name(policy), "episodes/eval-000002-held_out.jsonl"
    assert command("verify", run) == command("eval", run, "--out", tmp_path / "again") == 0
    (again,) = (tmp_path / "again/episodes").iterdir()
    for old, new in zip(lines(run, name), lines(again.parent, again.name), strict=True):
        assert new["reward"] == pytest.approx(old["reward"], abs=1e-3)
        for old_turn, new_turn in zip(old.get("turns", ()), new.get("turns", ()), strict=True):
            assert new_turn["logprobs"] == pytest.approx(old_turn["logprobs"], abs=1e-4)
    assert command("train", run.with_suffix(".toml"), "steps=3") == command("verify", run) == 0
    assert lines(run)[:2] == lines(FIXTURE / policy) and summary(run)["steps"] == 3


def test_the_exports_of_the_other_policies_give_what_the_first_release_gave():
    chat = sapwood.MemoryChat(FIXTURE / "memory/model")
    chat.tell("a is 3")
    assert chat.reply("a?") == "D'\ufffd\ufffd\x0f\ufffd"
    assert sapwood.DiffusionModel(FIXTURE / "diffusion/model").generate("task 1") == "n n n n n n"
    weights = torch.nn.Parameter(torch.ones(2))
    optimizer = sapwood.LearnedOptimizer([weights], FIXTURE / "control/model")
    weights.grad = torch.ones(2)
    optimizer.step(loss=1.0)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.42666, abs=1e-5)


def test_a_change_of_data_chat_is_noticed_though_format_1_did_not_record_it(run, capsys):
    assert command("train", run / "recipe.toml", "steps=3", "data.chat=false") == 2
    assert "data: chat was True and is now False" in capsys.readouterr().err


@pytest.mark.parametrize("staged", [False, True])
def test_an_old_run_without_the_chat_template_does_not_look_changed(settings_for, staged):
    def settings(steps, chat):
        if staged:
            return settings_for(steps=None, stages=[{"steps": steps, "data": {"chat": chat}}])
        return settings_for(steps=steps, data={"chat": chat})

    run = sapwood.train(**settings(1, False)).path
    manifest = json.loads((run / "manifest.json").read_text())
    del manifest["settings"]["data"], manifest["critics"]
    manifest["settings"]["stages"].pop("0.data.chat", None)
    (run / "manifest.json").write_text(json.dumps(manifest))
    assert command("verify", run) == 0
    with pytest.raises(sapwood.BadInput, match="chat was False and is now True"):
        sapwood.train(**settings(2, True))
    assert sapwood.train(**settings(2, False)).summary["steps"] == 2


def test_a_new_run_still_writes_every_key_of_format_1(settings_for):
    new, old = sapwood.train(**settings_for(steps=2)).path, FIXTURE / "run"
    logs = [
        "metrics",
        "evals",
        "warnings",
        "ledger",
        "episodes/train-000001",
        "episodes/eval-000000-held_out",
    ]
    for name in logs:
        assert set(lines(old, f"{name}.jsonl")[0]) <= set(lines(new, f"{name}.jsonl")[0]), name
    assert set(episodes(old)[0]["turns"][0]) <= set(episodes(new)[0]["turns"][0])
    for name in ("manifest.json", "summary.json", "checkpoints/step-000002/state.json"):
        assert set(json.loads((old / name).read_text())) <= set(json.loads((new / name).read_text())), name


def test_it_names_no_folder_of_the_machine_that_made_it():
    assert not [
        path for path, content in contents(FIXTURE).items() if b'"/tmp' in content or b"/home/" in content
    ]
