"""A run that fails uses up no steps, keeps no bad weights, and never replaces a later model in silence."""

import shutil

import pytest
import torch

import sapwood
from sapwood.learner.local import LocalLearner
from support.runs import (
    assert_same_run,
    checkpoints,
    command,
    contents,
    letters,
    lines,
    summary,
    write_recipe,
)


def messages(run, kind):
    return [line["message"] for line in lines(run, "warnings.jsonl") if line["kind"] == kind]


@pytest.mark.parametrize("every", [1, 10])
@pytest.mark.parametrize("good_steps", [0, 2])
def test_retries_while_the_reward_is_down_use_up_no_steps(settings_for, tmp_path, good_steps, every):
    def settings(out):
        def reward(completions, trainer_state):
            if (tmp_path / "down").exists() and trainer_state.global_step >= good_steps:
                raise ConnectionError("the service is down")
            return list(map(letters, completions))

        small = {"rollout": {"prompts": 1}, "data": {"eval": None, "eval_fraction": 0}}
        return settings_for(
            steps=6, rewards=[reward], out=tmp_path / out, checkpoint={"every": every}, **small
        )

    (tmp_path / "down").touch()
    for _ in range(3):
        with pytest.raises(sapwood.RunFailed, match="the service is down"):
            sapwood.train(**settings("run"))
        assert max(checkpoints(tmp_path / "run"), default=0) == good_steps
    (tmp_path / "down").unlink()
    assert_same_run(sapwood.train(**settings("run")).path, sapwood.train(**settings("whole")).path)


def test_a_run_that_failed_before_its_first_checkpoint_may_be_mended(settings_for):
    no_eval = {"data": {"eval": None, "eval_fraction": 0}, "rollout": {"prompts": 1}}
    with pytest.raises(sapwood.RunFailed):
        sapwood.train(**settings_for(rewards=[lambda completion: 1 / 0], **no_eval))
    run = sapwood.train(**settings_for(**no_eval)).path
    assert [line["unscored"] for line in lines(run)] == [0] * 4


@pytest.mark.parametrize(
    ("steps", "every", "evaluates", "kept"),
    [(6, 1, False, [2]), (6, 2, True, [2]), (6, 10, False, []), (3, 1, True, [2]), (3, 1, False, [2])],
)
def test_diverged_weights_are_not_kept_and_the_advice_works(
    settings_for, monkeypatch, tmp_path, steps, every, evaluates, kept
):
    data = {} if evaluates else {"eval": None, "eval_fraction": 0}
    settings = settings_for(steps=steps, checkpoint={"every": every}, data=data)
    step, updates = LocalLearner.step, []

    def diverge_at_the_third(learner, *place):
        changed = step(learner, *place)
        updates.append(changed)
        if len(updates) == 3:
            for weight in learner.parameters.values():
                weight.data.mul_(torch.inf)
        return changed

    monkeypatch.setattr(LocalLearner, "step", diverge_at_the_third)
    with pytest.raises(sapwood.RunFailed, match=r"has diverged.*lower optimizer\.lr") as failure:
        sapwood.train(**settings)
    assert checkpoints(tmp_path / "run") == kept and not (tmp_path / "run/model").exists()
    accepted = ["optimizer"] if "accept_changes=optimizer" in str(failure.value) else []
    run = sapwood.train(**settings | {"optimizer": {"lr": 1e-3}, "accept_changes": accepted})
    assert run.status == "finished" and len(lines(run.path)) == steps and command("verify", run.path) == 0


@pytest.mark.parametrize("lr", [1e12, 1e30])
def test_a_learning_rate_that_overflows(settings_for, tmp_path, lr):
    settings = settings_for(steps=6, checkpoint={"every": 1})
    with pytest.raises(sapwood.RunFailed, match="has diverged"):
        sapwood.train(**settings | {"optimizer": {"lr": lr}})
    run = sapwood.train(**settings | {"accept_changes": ["optimizer"]}).path
    assert all(line["optimizer_steps"] for line in lines(run))


def test_skipped_steps_are_warned_of_at_the_end(settings_for, tmp_path):
    def fails_once(completions, trainer_state):
        return [1 / (trainer_state.global_step != 1) * letters(one) for one in completions]

    run = sapwood.train(**settings_for(rewards=[fails_once])).path
    assert messages(run, "skipped")[-1].startswith("1 of 4 steps were skipped")
    run = sapwood.train(**settings_for(rewards=[lambda completion: 1], out=tmp_path / "flat")).path
    assert messages(run, "skipped") == ["None of the 4 steps made an update, so the model is as it was."]


def test_a_lost_last_checkpoint_never_costs_the_model_in_silence(settings_for, tmp_path, capsys):
    settings = settings_for(checkpoint={"every": 2, "keep": 2})
    run = sapwood.train(**settings).path
    shutil.rmtree(run / "checkpoints/step-000004")
    before = contents(run)
    assert sapwood.train(**settings).summary["steps"] == 4
    assert "has already finished" in capsys.readouterr().err
    with pytest.raises(sapwood.BadInput, match="has already done 4"):
        sapwood.train(**settings | {"steps": 3})
    assert command("export", run, tmp_path / "export") == 0 and "is from step 4" in capsys.readouterr().err
    assert contents(run) == before

    sapwood.train(**settings | {"steps": 5})
    (warning,) = messages(run, "resume")
    assert "is from step 4, but the latest whole checkpoint is from step 2" in warning


def test_a_resume_says_which_free_settings_changed(settings_for, capsys):
    settings = settings_for(steps=1, optimizer={"schedule": "linear"})
    run = sapwood.train(**settings).path
    sapwood.train(**settings | {"steps": 2, "precision": "bfloat16", "sandbox": {"seconds": 1}})
    assert "precision was auto and is now bfloat16, sandbox.seconds was" in capsys.readouterr().err
    (warning,) = messages(run, "resume")
    assert (
        "linear schedule is stretched" in warning and "trained in float32, and goes on in bfloat16" in warning
    )


def test_the_recipe_of_a_moved_run_trains_where_the_run_now_is(models, tmp_path):
    assert command("train", write_recipe(tmp_path, models()), "steps=1") == 0
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    assert command("train", moved / "recipe.toml", "steps=2") == 0
    assert summary(moved)["steps"] == 2 and not (tmp_path / "run").exists()
