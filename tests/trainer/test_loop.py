"""Whole runs: what they learn, what they survive, and what they warn of."""

import itertools
import math
from statistics import fmean

import numpy as np
import pytest

import sapwood
from sapwood.algorithms.policy_gradient import PolicyGradient
from sapwood.engines.decoding import SequenceState
from sapwood.engines.local import LocalSampler
from support.runs import (
    ANY_CHARACTER,
    assert_same_run,
    contents,
    episodes,
    exported,
    letters,
    lines,
    quick_settings,
    summary,
)


def warned(run, capsys):
    """The kinds of warning in the folder, each of which must have been shown in the terminal too."""
    said, warnings = capsys.readouterr().err, lines(run.path, "warnings.jsonl")
    assert all(f"warning: {warning['message']}" in said for warning in warnings)
    return {warning["kind"] for warning in warnings}


def test_the_reward_rises_and_the_terminal_says_so(settings_for, capsys):
    run = sapwood.train(**settings_for(steps=20, rollout={"group_size": 8}))
    rewards, scores = [line["reward"] for line in lines(run.path)], run.summary["eval"]
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.3 and scores["after"] > scores["before"] + 0.3
    said = capsys.readouterr().err
    assert "step 20/20" in said and " left" in said and "sample reply" in said
    assert f"held_out after:  {scores['after']:.3f} (95% interval" in said
    assert f"{scores['after']:.3f}" in (run.model_path / "README.md").read_text()


def test_attempts_differ_and_the_seed_repeats_them(settings_for, tmp_path):
    one, again, other = (
        sapwood.train(**settings_for(steps=1, seed=seed, out=tmp_path / name, rollout={"group_size": 8})).path
        for name, seed in (("one", 0), ("again", 0), ("other", 1))
    )
    replies = [str(episode["turns"][0]["decisions"]) for run in (one, other) for episode in episodes(run)]
    assert len(set(replies)) == 32
    assert_same_run(one, again)


def test_refill_replaces_flat_groups_and_counts_what_it_discards(settings_for):
    def even_tasks_only(completion, prompt):
        return 0 if int(prompt[-1]) % 2 else sum(completion.encode())

    settings = settings_for(rewards=[even_tasks_only], rollout={"refill": 20}, data={"eval_fraction": 0})
    run = sapwood.train(**settings)
    played = episodes(run.path)
    for step in range(1, 5):
        assert len({one["group"] for one in played if one["step"] == step and one["trained"]}) == 2
    assert len(played) > 32 and not any(one["trained"] for one in played if not one["reward"])
    assert run.summary["spent"]["sampled_tokens"] == sum(one["length"] for one in played)
    assert lines(run.path)[0]["reward"] == pytest.approx(fmean(e["reward"] for e in played if e["step"] == 1))


def test_refill_gives_up(settings_for):
    run = sapwood.train(**settings_for(steps=1, rewards=[lambda completion: 1], rollout={"refill": 2}))
    assert (lines(run.path)[0]["episodes"], lines(run.path)[0]["optimizer_steps"]) == (24, 0)


def test_maths_and_code_rows_train_and_log_together(settings_for):
    rows = [
        {"prompt": "Two and two?", "answer": 4, "extra_info": {"level": 1}},
        {"prompt": "Write f.", "tests": ["assert f() == 1"], "extra_info": {"tags": ["easy"]}},
    ]
    data = {"train": rows, "eval_fraction": 0}
    run = sapwood.train(**settings_for(steps=1, data=data, rewards=["math", "unit_tests", letters]))
    graded = {frozenset(episode["parts"]) & {"math", "unit_tests"} for episode in episodes(run.path)}
    assert graded == {frozenset({"math"}), frozenset({"unit_tests"})}
    (step,) = lines(run.path)
    assert {"math", "unit_tests"} < set(step["parts"]) and (step["unscored"], step["optimizer_steps"]) == (
        0,
        1,
    )


def test_one_nan_from_the_sampler_is_counted_and_left_out(settings_for, monkeypatch, capsys):
    reply, count = SequenceState.reply, itertools.count()

    def spoiled(draft):
        answer = reply(draft)
        answer.logprobs[0] = np.nan if next(count) == 5 else answer.logprobs[0]
        return answer

    monkeypatch.setattr(SequenceState, "reply", spoiled)
    run = sapwood.train(**settings_for(steps=2))
    assert [(line["unscored"], line["optimizer_steps"]) for line in lines(run.path)] == [(1, 1), (0, 1)]
    assert all(weight.isfinite().all() for weight in exported(run.path).values())
    assert "unscored" in warned(run, capsys)


def test_repeated_nan_gradients_stop_the_run_and_touch_nothing(settings_for, monkeypatch, tmp_path):
    run = sapwood.train(**settings_for(steps=1, data={"eval_fraction": 0})).path
    loss, saved = PolicyGradient.compute_loss, contents(run / "checkpoints")
    monkeypatch.setattr(PolicyGradient, "compute_loss", lambda *given: (loss(*given)[0] * math.nan, {}))
    with pytest.raises(sapwood.RunFailed, match="not finite for 3 steps in a row"):
        sapwood.train(**settings_for(steps=9, data={"eval_fraction": 0}))
    assert summary(run)["status"] == "failed" and "not finite" in summary(run)["reason"]
    assert contents(run / "checkpoints") == saved  # A retry repeats the steps that were skipped.
    assert "skipped" in {line["kind"] for line in lines(run, "warnings.jsonl")}


def test_a_reward_that_always_raises_stops_the_run_with_its_traceback(settings_for, tmp_path):
    with pytest.raises(sapwood.RunFailed, match=r"(?s)Traceback.*ZeroDivisionError"):
        sapwood.train(**settings_for(rewards=[lambda completion: 1 / 0], data={"eval_fraction": 0}))
    assert summary(tmp_path / "run")["status"] == "failed"


def test_constant_rewards_warn_of_no_signal_and_mixed_ones_with_zero_loss_do_not(
    settings_for, tmp_path, capsys
):
    assert "no_signal" in warned(sapwood.train(**settings_for(rewards=[lambda completion: 0.2])), capsys)
    mixed = sapwood.train(**settings_for(out=tmp_path / "mixed", rollout={"stop": list("abcdefghijklmnop")}))
    assert all(abs(line["loss"]) < 1e-4 for line in lines(mixed.path))
    assert warned(mixed, capsys) <= {"cut_off"}


@pytest.mark.parametrize("stop", [[], ANY_CHARACTER])
def test_replies_that_are_cut_off_are_warned_of(settings_for, capsys, stop):
    run = sapwood.train(**settings_for(steps=1, rollout={"stop": stop}))
    assert warned(run, capsys) == (set() if stop else {"cut_off"})


@pytest.mark.parametrize("is_solved", [False, True])
def test_entropy_collapse_is_warned_of_unless_the_task_is_solved(settings_for, capsys, is_solved):
    def luck(completions, trainer_state, **_):
        """Pays the first step alone, which shows that a far higher reward is possible."""
        return [8 * (trainer_state.global_step == 0 and not is_solved)] * len(completions)

    rewards = [letters, luck]
    rollout = {"max_tokens": 2, "group_size": 8}
    run = sapwood.train(**settings_for(steps=25, optimizer={"lr": 0.1}, rollout=rollout, rewards=rewards))
    assert lines(run.path)[-1]["entropy"] < 0.05
    assert ("entropy_collapse" in warned(run, capsys)) != is_solved


def test_a_sampler_that_falls_behind_is_warned_of(settings_for, monkeypatch, capsys):
    load = LocalSampler.load

    def deaf_after_five(sampler, weights, version):
        load(sampler, weights if version < 5 else {}, version)

    monkeypatch.setattr(LocalSampler, "load", deaf_after_five)
    monkeypatch.setattr(
        "sapwood.engines.local.LocalSampler", lambda *given, **_: LocalSampler(*given[:2], True)
    )
    assert "logprob_gap" in warned(sapwood.train(**settings_for(steps=12)), capsys)


def test_a_held_out_score_that_falls_while_the_reward_rises_is_warned_of(settings_for, capsys):
    settings = settings_for(steps=15, rollout={"group_size": 8}, eval={"rewards": {letters: -1}})
    assert "overfitting" in warned(sapwood.train(**settings), capsys)


def test_notices_about_the_set_up_are_kept_with_the_warnings(settings_for, capsys):
    run = sapwood.train(**settings_for(steps=1, data={"eval": ["task 1"]}, budget={"dollars": 1}))
    assert {"setup_0", "setup_1"} <= warned(run, capsys)


PLAIN = {"steps": 2, "data": {"eval_fraction": 0}, "algorithm": {"epochs": 2}}


@pytest.fixture(scope="module")
def plain_weights(models, tmp_path_factory):
    return exported(sapwood.train(**quick_settings(models(), tmp_path_factory.mktemp("plain"), **PLAIN)).path)


@pytest.mark.parametrize(
    ("key", "value"),
    {
        "algorithm.name": "dr_grpo",
        "algorithm.advantage": "rank",
        "algorithm.clip_low": 0.9,
        "algorithm.clip_high": 9,
        "algorithm.kl": 0.5,
        "algorithm.entropy": 0.5,
        "algorithm.epochs": 1,
        "data.chat": False,
        "data.system": "Be brief.",
        "optimizer.name": "muon",
        "optimizer.betas": [0.5, 0.5],
        "optimizer.max_grad_norm": 1e-7,
        "optimizer.schedule": "linear",
        "optimizer.warmup_steps": 2,
        "optimizer.weight_decay": 0.5,
        "rollout.temperature": 0.5,
    }.items(),
)
def test_an_option_changes_what_is_learned(settings_for, plain_weights, key, value):
    settings, (section, name) = settings_for(**PLAIN), key.split(".")
    settings[section] = settings[section] | {name: value}
    weights = exported(sapwood.train(**settings).path)
    assert max((weight - plain_weights[name]).abs().max() for name, weight in weights.items()) > 1e-3
