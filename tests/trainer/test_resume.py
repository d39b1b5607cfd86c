import json
import os
import random
import shutil
from collections import Counter

import pytest

import sapwood
from sapwood.runs.checkpoints import Checkpoints
from sapwood.trainer.runtime import StageRuntime
from support.runs import (
    assert_same_run,
    checkpoints,
    command,
    contents,
    episodes,
    interrupt_after,
    letters,
    lines,
    summary,
    write_recipe,
)


def short(completion):
    return -len(completion)


@pytest.mark.parametrize(
    "changes",
    [
        {"optimizer": {"schedule": "linear", "warmup_steps": 2, "weight_decay": 0.1}},
        {"optimizer": {"name": "muon", "schedule": "cosine"}, "algorithm": {"kl": 0.1}},
        {"lora": {"rank": 2}, "algorithm": {"kl": 0.1, "epochs": 2}},
        {"lora": {"rank": 2}, "optimizer": {"name": "muon"}, "precision": "bfloat16"},
    ],
    ids=["adamw", "muon with kl", "lora with kl", "lora with muon in bfloat16"],
)
def test_resuming_around_the_end_of_an_epoch_changes_nothing(settings_for, tmp_path, changes):
    settings, run = settings_for(steps=8, **changes), tmp_path / "run"
    for step in (3, 4, 5):
        interrupt_after(step, settings)
        assert (summary(run)["status"], checkpoints(run)) == ("interrupted", [step])
    sapwood.train(**settings)
    unbroken = sapwood.train(**settings | {"out": tmp_path / "unbroken"}).path
    assert_same_run(run, unbroken)
    assert episodes(run) == episodes(unbroken)
    assert all(line["optimizer_steps"] for line in lines(run))
    drawn = [episode["task"] for episode in episodes(run) if episode["attempt"] == 0]
    assert len(set(drawn[:8])) == len(set(drawn[8:])) == 8 and drawn[:8] != drawn[8:]
    if "precision" not in changes:  # the sampler has the learner's weights, after large steps and resumes
        assert max(line["logprob_gap"] for line in lines(run)) < 1e-4


def test_rewards_see_the_same_step_and_global_randomness_after_a_resume(settings_for, tmp_path):
    def noisy(completions, trainer_state, **_):
        return [random.random() + trainer_state.global_step for _ in completions]

    settings = settings_for(rewards=[noisy], rollout={"prompts": 1}, data={"eval": ["x"]}, eval={"every": 2})
    interrupt_after(2, settings)
    runs = [sapwood.train(**settings | {"out": tmp_path / name}).path for name in ("run", "unbroken")]
    assert_same_run(*runs)
    resumed, unbroken = ([line["mean"] for line in lines(run, "evals.jsonl")] for run in runs)
    assert resumed == unbroken and list(map(int, resumed)) == [0, 2, 4]


def test_raising_steps_extends_a_run_and_the_same_command_again_does_nothing(settings_for, tmp_path):
    run = sapwood.train(**settings_for(steps=2)).path
    before = contents(run)
    assert sapwood.train(**settings_for(steps=2)).status == "finished"
    with pytest.raises(sapwood.BadInput, match="has already done 2"):
        sapwood.train(**settings_for(steps=1))
    assert contents(run) == before
    assert sapwood.train(**settings_for(steps=5)).summary["steps"] == 5
    assert_same_run(run, sapwood.train(**settings_for(steps=5, out=tmp_path / "unbroken")).path)


def test_a_file_that_was_put_beside_the_export_is_never_removed(settings_for):
    run = sapwood.train(**settings_for(steps=1))
    for name in ("mine.gguf", ".DS_Store"):
        (run.model_path / name).touch()
    before = contents(run.path)
    assert sapwood.train(**settings_for(steps=1)).status == "finished"
    with pytest.raises(sapwood.BadInput, match=r"mine\.gguf: the next export would remove it"):
        sapwood.train(**settings_for(steps=2))
    assert contents(run.path) == before


def test_a_torn_last_line_is_dropped_from_every_log(settings_for, tmp_path):
    run = tmp_path / "run"
    interrupt_after(2, settings_for())
    for name in ("metrics", "evals", "warnings", "ledger"):
        with (run / f"{name}.jsonl").open("a") as file:
            file.write('{"step": 3, "rew')
    sapwood.train(**settings_for())
    assert_same_run(run, sapwood.train(**settings_for(out=tmp_path / "unbroken")).path)
    assert command("verify", run) == 0


@pytest.mark.parametrize(
    ("kind", "change", "named"),
    [
        ("model", lambda models: {"model": models(seed=1)}, "model: the files of"),
        ("data", lambda _: {"data": {"train": ["a", "b", "c"]}}, "data: `train` changed"),
        ("rewards", lambda _: {"rewards": [short]}, "rewards: `letters` is gone, `short` is new"),
        ("rewards", lambda _: {"rewards": {letters: 2.0}}, "rewards: `letters` changed"),
        ("optimizer", lambda _: {"optimizer": {"lr": 0.5}}, "optimizer: lr was 0.01 and is now 0.5"),
    ],
)
def test_a_change_is_named_and_needs_a_choice(settings_for, models, kind, change, named):
    run = sapwood.train(**settings_for(steps=1)).path
    before, changed = contents(run), settings_for(steps=2, **change(models))
    for accepted in ([], ["seed"]):
        with pytest.raises(sapwood.BadInput, match=f"(?s){named}.*accept_changes={kind}"):
            sapwood.train(**changed, accept_changes=accepted)
    assert contents(run) == before
    assert sapwood.train(**changed, accept_changes=kind).summary["steps"] == 2
    (record,) = json.loads((run / "manifest.json").read_text())["accepted_changes"]
    assert (record["step"], record["kind"]) == (1, kind)
    assert lines(run)[-1]["lr"] == changed["optimizer"]["lr"]


def test_an_edited_file_is_a_change_and_a_moved_one_is_not(models, tmp_path, capsys):
    first = tmp_path / "first"
    first.mkdir()
    assert command("train", write_recipe(first, models()), "steps=1") == 0
    moved = first.rename(tmp_path / "moved")
    model = shutil.copytree(models(), tmp_path / "model")
    assert command("train", moved / "recipe.toml", "steps=2", f"model={model}") == 0
    (moved / "mine.py").write_text((moved / "mine.py").read_text().replace("/ 6", "/ 7"))
    (moved / "tasks.jsonl").write_text((moved / "tasks.jsonl").read_text().replace("task", "job"))
    assert command("train", moved / "recipe.toml") == 2
    assert "accept_changes=data,rewards" in capsys.readouterr().err


@pytest.mark.parametrize("change", [{"lora": {"rank": 2}}, {"optimizer": {"name": "muon"}}])
def test_a_change_that_the_checkpoint_cannot_fit_cannot_be_accepted(settings_for, change):
    sapwood.train(**settings_for(steps=1))
    with pytest.raises(sapwood.BadInput, match="checkpoint cannot fit"):
        sapwood.train(**settings_for(**change), accept_changes=["lora", "optimizer"])


def test_a_setting_that_is_newer_than_the_run_is_no_change_at_its_default(settings_for):
    path = sapwood.train(**settings_for(steps=1)).path / "manifest.json"
    manifest = json.loads(path.read_text())
    del manifest["settings"]["rollout"]["refill"], manifest["settings"]["algorithm"]
    path.write_text(json.dumps(manifest))
    with pytest.raises(sapwood.BadInput, match="refill was 0 and is now 1"):
        sapwood.train(**settings_for(rollout={"refill": 1}))
    assert sapwood.train(**settings_for(steps=2)).status == "finished"


@pytest.mark.parametrize("change", [{"rewards": [short]}, {"data": {"eval": ["other", "tasks"]}}])
def test_scores_from_before_a_change_are_not_compared_with_later_ones(settings_for, capsys, change):
    sapwood.train(**settings_for(steps=2))
    run = sapwood.train(**settings_for(steps=2, **change), accept_changes="data,rewards")
    scores = lines(run.path, "evals.jsonl")
    assert [score["step"] for score in scores] == [0, 2, 2]
    assert run.summary["eval"]["after"] == scores[2]["mean"] and run.summary["eval"]["change"] is None
    assert "change: unknown" in capsys.readouterr().err


def peak_at_two(completions, trainer_state, **_):
    return [-abs(trainer_state.global_step - 2)] * len(completions)


def test_the_latest_and_the_best_are_kept(settings_for):
    settings = settings_for(steps=7, eval={"every": 1, "rewards": [peak_at_two]})
    run = sapwood.train(**settings, checkpoint={"every": 3, "keep": 2})
    assert run.summary["best_step"] == 2 and checkpoints(run.path) == [2, 6, 7]
    assert {path.suffix for path in contents(run.path / "checkpoints")} == {".safetensors", ".json"}


def test_the_old_checkpoint_goes_only_after_the_new_one_is_whole(settings_for, tmp_path, monkeypatch):
    present, save = [], Checkpoints.save

    def watched(self, *arguments):
        save(self, *arguments)
        present.append(checkpoints(tmp_path / "run"))

    monkeypatch.setattr(Checkpoints, "save", watched)
    for steps in (1, 2, 3):
        assert checkpoints(sapwood.train(**settings_for(steps=steps, data={"eval_fraction": 0})).path) == [
            steps
        ]
    assert present == [[1], [1, 2], [2, 3]]


@pytest.mark.parametrize("name", ["optimizer-0000.safetensors", "weights-0000.safetensors", "state.json"])
def test_a_damaged_checkpoint_is_passed_over_with_a_notice(settings_for, tmp_path, capsys, name):
    settings, run = settings_for(checkpoint={"every": 2, "keep": 2}), tmp_path / "run"
    interrupt_after(3, settings)
    damaged = run / "checkpoints/step-000003" / name
    damaged.unlink() if name.startswith("optimizer") else os.truncate(damaged, 100)
    sapwood.train(**settings)
    said = capsys.readouterr().err
    assert f"is damaged and is passed over: {name}" in said and "Resuming at step 2" in said
    assert_same_run(run, sapwood.train(**settings | {"out": tmp_path / "unbroken"}).path)


def test_a_run_without_a_whole_checkpoint_is_never_started_over(settings_for):
    run = sapwood.train(**settings_for(steps=1)).path
    (run / "checkpoints/step-000001/optimizer-0000.safetensors").unlink()
    with pytest.raises(sapwood.BadInput, match="no checkpoint is whole"):
        sapwood.train(**settings_for())
    shutil.rmtree(run / "checkpoints")
    before = contents(run)
    with pytest.raises(sapwood.BadInput, match="holds a trained model, and no checkpoint"):
        sapwood.train(**settings_for())
    assert contents(run) == before


def test_of_two_runs_that_start_together_one_gets_the_folder(settings_for, tmp_path, monkeypatch):
    start = StageRuntime.start

    def overtaken(machine, checkpoint):
        monkeypatch.setattr(StageRuntime, "start", start)
        sapwood.train(**settings_for(steps=1))
        start(machine)

    monkeypatch.setattr(StageRuntime, "start", overtaken)
    with pytest.raises(sapwood.BadInput, match="another process has started a run"):
        sapwood.train(**settings_for())
    assert len(lines(tmp_path / "run")) == 1


def test_tasks_that_were_sampled_ahead_but_not_trained_come_again(settings_for, tmp_path):
    settings = settings_for(rollout={"max_staleness": 1})
    interrupt_after(1, settings)
    reserved = [line for line in lines(tmp_path / "run", "ledger.jsonl") if line["event"] == "reserve"]
    assert [line["what"] for line in reserved].count("sampling") == 2
    run = sapwood.train(**settings).path
    assert list(Counter(episode["task"] for episode in episodes(run)).values()) == [4] * 8
