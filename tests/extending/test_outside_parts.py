"""A policy and an algorithm from a file outside the package go through the same loop as the built-in ones."""

import math
import shutil
from statistics import fmean

import pytest

import sapwood
from sapwood.errors import BadInput
from support import bandit, runs


@pytest.fixture
def settings(tmp_path):
    file = shutil.copy(bandit.__file__, tmp_path / "mine.py")
    return {
        "policy": f"{file}:BanditSpec",
        "env": f"{file}:Arms",
        "algorithm": {"name": f"{file}:Reinforce", "baseline": 0.25},
        "optimizer": {"lr": 0.3},
        "out": tmp_path / "run",
        "steps": 8,
    }


def test_they_learn_and_the_run_verifies_and_evaluates(settings, capsys):
    run = sapwood.train(**settings)
    assert (run.summary["eval"]["before"], run.summary["eval"]["after"]) == (0, 1)
    assert runs.exported(run.path)["logits"].softmax(0)[bandit.BEST_ARM] > 0.9
    assert "8 steps of `Reinforce`" in (run.model_path / "README.md").read_text()
    for command in ("verify", "eval"):
        assert runs.command(command, run.path) == 0
    capsys.readouterr()
    assert runs.command("check", run.path / "recipe.toml") == 0
    assert "«arm 2»" in capsys.readouterr().out


def test_the_first_loss_is_the_one_worked_by_hand(settings):
    run = sapwood.train(**settings | {"steps": 1}).path
    episodes = runs.episodes(run)
    # From equal logits, the loss of an episode is its advantage times log 4.
    advantages = [episode["reward"] - 0.25 for episode in episodes]
    assert [episode["advantage"] for episode in episodes] == advantages
    assert runs.lines(run)[0]["loss"] == pytest.approx(fmean(advantages) * math.log(4), abs=1e-6)


def test_a_resume_is_exact_and_guards_the_new_settings_and_the_code(settings, tmp_path):
    whole = sapwood.train(**settings | {"out": tmp_path / "whole"})
    runs.interrupt_after(3, settings)
    with pytest.raises(BadInput, match=r"algorithm: baseline was 0.25 and is now 0.5"):
        sapwood.train(**settings | {"algorithm": settings["algorithm"] | {"baseline": 0.5}})
    resumed = sapwood.train(**settings | {"algorithm": settings["algorithm"] | {"label": "free to change"}})
    runs.assert_same_run(resumed.path, whole.path)

    file = tmp_path / "mine.py"
    file.write_text(file.read_text().replace("ARMS, BEST_ARM = 4, 2", "ARMS, BEST_ARM = 4, 3"))
    with pytest.raises(
        BadInput, match=r"(?s)model: the code of the policy BanditSpec changed.*algorithm: name"
    ):
        sapwood.train(**settings | {"steps": 9})


def test_the_toy_algorithm_trains_a_language_model(settings_for, tmp_path):
    per_token = tmp_path / "tokens.py"
    per_token.write_text(
        "from support.bandit import Reinforce\n"
        "class PerToken(Reinforce):\n"
        "    def compute_loss(self, targets, scores):\n"
        "        parts = scores.logprobs.split([target.episode.length for target in targets])\n"
        "        return -sum(t.advantage * t.weight * own.sum() for t, own in zip(targets, parts)), {}\n"
    )
    run = sapwood.train(**settings_for(steps=1, algorithm={"name": f"{per_token}:PerToken"})).path
    expected = [
        -episode["reward"] * sum(episode["turns"][0]["logprobs"]) / 8 for episode in runs.episodes(run)
    ]
    assert runs.lines(run)[0]["loss"] == pytest.approx(sum(expected), rel=1e-4) and sum(expected) > 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"algorithm": {"name": "{file}:Arms"}}, "must be a subclass of sapwood.algorithms.base.Algorithm"),
        ({"policy": "{file}:Arms"}, "must be a subclass of sapwood.policies.base.PolicySpec"),
        ({"algorithm": {"name": "{file}:Reinforce", "baselin": 1}}, "did you mean `baseline`"),
        ({"cluster": {"learners": 2}}, r"\[cluster\] needs a language model"),
    ],
)
def test_mistakes_are_named(settings, tmp_path, change, message):
    def filled(value):
        if isinstance(value, dict):
            return {key: filled(member) for key, member in value.items()}
        return value.format(file=tmp_path / "mine.py") if isinstance(value, str) else value

    with pytest.raises(BadInput, match=message):
        sapwood.train(**settings | filled(change))
