"""Runs with `[[mix]]`."""

import json
from collections import Counter
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

import sapwood
from sapwood.rollout.mix import turn_of
from support import runs
from support.mixed import REWARD_FLOORS, write_mix


@given(st.lists(st.sampled_from([0.01, 0.5, 1, 1, 2, 3, 40]), min_size=1, max_size=6), st.integers(0, 300))
def test_draws_are_the_entries_turns_in_order_of_time(weights, draw):
    turns = [
        ((turn + 0.5) / weight, entry, turn)
        for entry, weight in enumerate(weights)
        for turn in range(draw + 1)
    ]
    assert turn_of(draw, weights) == sorted(turns)[draw][1:]


@pytest.fixture(scope="module")
def mixed(models, tmp_path_factory):
    recipe = write_mix(tmp_path_factory.mktemp("mix"), models())
    return recipe, sapwood.train(recipe)


def test_each_step_has_the_proportions_and_each_task_its_entrys_settings(mixed):
    episodes = runs.episodes(mixed[1].path)
    for line in runs.lines(mixed[1].path):
        of_step = [one for one in episodes if one["step"] == line["step"]]
        assert Counter(one["source"] for one in of_step) == {"plain": 8, "shifted": 4, "game": 4, "agent": 4}
        for name, metrics in line["sources"].items():
            assert metrics["reward"] == pytest.approx(
                fmean(one["reward"] for one in of_step if one["source"] == name)
            )
        assert line["parts"]["game"] >= 100  # The other entries' episodes do not count as unpaid.
    for one in episodes:
        assert 0 <= one["reward"] - REWARD_FLOORS[one["source"]] <= 3
        is_shifted = one["source"] == "shifted"
        assert (one["turns"][0]["observation"][0]["role"] == "system") == is_shifted
        assert one["length"] <= (3 if is_shifted else 6)
    assert (
        len({one["task"] for one in episodes if one["source"] == "plain"}) == 8
    )  # None repeats in an epoch.


def test_each_entry_has_the_held_out_score_that_it_has_alone(mixed, capsys):
    recipe, run = mixed
    first = {line["set"]: line for line in runs.lines(run.path, "evals.jsonl") if line["step"] == 0}
    assert (
        first.keys() == {*REWARD_FLOORS, "held_out"}
        and run.summary["extra_eval"].keys() == REWARD_FLOORS.keys()
    )
    assert first["held_out"]["rewards"] == [
        value for name in REWARD_FLOORS for value in first[name]["rewards"]
    ]
    assert first["held_out"]["by"]["game"]["mean"] == first["game"]["mean"]
    assert runs.command("eval", recipe, "mix=none", "--json") == 0
    assert json.loads(capsys.readouterr().out)["rewards"] == first["plain"]["rewards"]


def test_the_commands_take_it(mixed, tmp_path, capsys):
    recipe, run = mixed
    assert runs.command("verify", run.path) == 0 == runs.command("export", run.path, tmp_path / "export")
    capsys.readouterr()
    assert runs.command("eval", run.path, "--json") == 0
    output = capsys.readouterr()
    assert json.loads(output.out)["mean"] == run.summary["eval"]["after"] and "warning" not in output.err
    assert runs.command("check", recipe, f"out={tmp_path / 'new'}") == 0
    output = capsys.readouterr().out
    assert output.count(" of 8 groups") == 4 and "(in mix.agent)" in output


def test_it_resumes_exactly_from_its_own_recipe_and_refuses_changes(mixed, tmp_path, capsys):
    recipe, whole = mixed
    runs.interrupt_after(2, {"recipe": recipe, "out": tmp_path / "run"})
    own = tmp_path / "run" / "recipe.toml"
    for override, message in [
        ("mix.plain.weight=3", "plain.weight was 2 and is now 3"),
        ("mix.shifted.rollout.max_tokens=4", "shifted.rollout.max_tokens was 3 and is now 4"),
        ("mix.shifted.data.system=Other", "`mix.shifted.train` changed"),
        ("mix.shifted.rewards.mine.py:shifted=2", "`mix.shifted.shifted` changed"),
    ]:
        assert runs.command("train", own, override) == 2
        assert message in capsys.readouterr().err
    assert runs.command("train", own) == 0
    runs.assert_same_run(whole.path, tmp_path / "run")


def test_in_stages_from_python_and_with_an_entry_that_is_only_evaluated(settings_for):
    def rows(name):
        return ({"prompt": f"{name} {number}", "completion": name} for number in range(8))

    mix = [{"name": name, "data": {"train": rows(name), "eval": [f"new {name}"]}} for name in ("a", "b")]
    stages = [
        {"steps": 2, "algorithm": {"name": "sft"}},
        {"steps": 2, "mix": [mix[0] | {"weight": 0}, mix[1]]},
        {"steps": 1, "mix": "none"},
    ]
    run = sapwood.train(**settings_for(mix=mix, stages=stages))
    sources = [
        {one.get("source") for one in runs.episodes(run.path) if one["step"] == step} for step in (1, 3, 5)
    ]
    assert sources == [{"a", "b"}, {"b"}, {None}]
    assert {line["set"] for line in runs.lines(run.path, "evals.jsonl") if line["stage"] == 1} == {
        "a",
        "b",
        "held_out",
    }


def test_adaptive_sampling_probes_in_the_stated_proportions(settings_for):
    mix = [{"name": "flat", "rewards": [lambda completion: 0.0]}, {"name": "live"}]
    run = sapwood.train(**settings_for(mix=mix, data={"sampling": "adaptive"}, rollout={"prompts": 6}))
    probes = Counter(one["source"] for one in runs.episodes(run.path) if one["attempt"] == 0)
    assert abs(probes["flat"] - probes["live"]) <= 4
    assert {one["source"] for one in runs.episodes(run.path) if one["attempt"] == 3} == {"live"}


@pytest.mark.parametrize(
    ("mix", "message"),
    [
        ([{}], "entry 0 needs a `name`"),
        ([{"name": "../a"}], "entry 0 needs a `name`"),
        ([{"name": "a"}, {"name": "A"}], "`A` is taken"),
        ([{"name": "held_out"}], "is taken"),
        ([{"name": "a", "weight": -1}], "a: `weight` must be a number"),
        ([{"name": "a", "weight": 0}], "nothing to train on"),
        ([{"name": "a", "reward": {}}], "did you mean `rewards`"),
        ([{"name": "a", "rollout": {"group_size": 2}}], r"cannot set `rollout\.group_size`"),
        ([{"name": "a", "data": {"train": "missing.jsonl"}}], r"mix\.a: .*missing\.jsonl"),
        ([{"name": "a", "data": {"train": ["long " * 400]}}], r"mix\.a: .*too long"),
        ([{"name": "a", "rewards": "none"}], r"mix\.a: \[rewards\] is empty"),
        ({"name": "a"}, r"write \[\[mix\]\]"),
    ],
)
def test_mistakes_name_their_entry(settings_for, mix, message):
    with pytest.raises(sapwood.BadInput, match=message):
        sapwood.train(**settings_for(mix=mix))
