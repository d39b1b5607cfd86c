"""Sampling that runs ahead of the update."""

import asyncio
import itertools
import random
import threading
import time

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sapwood
from sapwood.episode import Task
from sapwood.learner.local import LocalLearner
from sapwood.rollout.order import TaskOrder
from support import tiny
from support.runs import ANY_CHARACTER, command, episodes, has_a_step, interrupt_after, letters, lines


def ages(run):
    """For each step, how many updates old its oldest token was."""
    oldest = {}
    for episode in episodes(run):
        version = min(version for turn in episode["turns"] for version in turn["versions"])
        oldest[episode["step"]] = min(version, oldest.get(episode["step"], version))
    return [step - 1 - version for step, version in oldest.items()]


@pytest.mark.parametrize("bound", [0, 1, 3])
def test_the_bound_is_reached_and_never_passed_and_nothing_is_thrown_away(settings_for, bound):
    rng = random.Random(0)

    async def uneven(completions, **_):
        await asyncio.sleep(rng.choice([0, 0.01, 0.08]))
        return [letters(completion) for completion in completions]

    settings = settings_for(steps=10, rewards=[uneven], rollout={"max_staleness": bound}, eval={"every": 4})
    run = sapwood.train(**settings)
    assert max(ages(run.path)) == bound
    assert [line["staleness"] for line in lines(run.path)] == ages(run.path)
    evaluated = sum(line["length"] * line["count"] for line in lines(run.path, "evals.jsonl"))
    trained = sum(episode["length"] for episode in episodes(run.path))
    assert run.summary["spent"]["sampled_tokens"] == pytest.approx(trained + evaluated)


def test_the_next_batch_is_scored_while_this_one_trains_and_the_time_is_split(settings_for, monkeypatch):
    updating, scored, update = threading.Event(), itertools.count(), LocalLearner.update
    scored_meanwhile = threading.Event()

    def needs_an_update(completions, **_):
        if next(scored) and updating.wait(60):
            scored_meanwhile.set()
        time.sleep(0.05)
        return [letters(completion) for completion in completions]

    def needs_a_score(*given):
        updating.set()
        assert scored_meanwhile.wait(60)
        time.sleep(0.05)
        return update(*given)

    monkeypatch.setattr(LocalLearner, "update", needs_a_score)
    rollout, data = {"max_staleness": 1, "prompts": 1}, {"eval_fraction": 0}
    run = sapwood.train(**settings_for(steps=2, rewards=[needs_an_update], rollout=rollout, data=data))
    first = lines(run.path)[0]
    assert min(first[f"seconds_{part}"] for part in ("rewards", "idle", "update")) >= 0.05
    assert first["seconds"] >= first["seconds_idle"] + first["seconds_update"]
    assert first["seconds_sampling"] > 0 and first["seconds_tools"] > 0


def test_the_bound_holds_across_a_resume_at_step_100(settings_for):
    settings = settings_for(steps=104, rollout={"max_staleness": 1, "prompts": 1, "max_tokens": 1})
    interrupt_after(100, settings)
    run = sapwood.train(**settings).path
    assert len(ages(run)) == 104 and max(ages(run)) == 1 and ages(run)[100] == 0


def test_a_tokens_version_names_the_weights_that_sampled_it(settings_for, models, tmp_path):
    settings = settings_for(rollout={"max_staleness": 2}, checkpoint={"every": 1, "keep": 9}, steps=5)
    interrupt_after(2, settings)
    run, words = sapwood.train(**settings).path, tiny.tokenizer()
    policies = [tiny.plain_model(models())]
    for step in range(1, 5):
        assert command("export", run, tmp_path / str(step), "--checkpoint", step) == 0
        policies.append(tiny.plain_model(tmp_path / str(step)))
    for (turn,) in (episode["turns"] for episode in episodes(run)):
        context = words.apply_chat_template(turn["observation"], add_generation_prompt=True)["input_ids"]
        with torch.no_grad():
            by_version = {
                version: tiny.plain_logprobs(policies[version], context, turn["decisions"]).tolist()
                for version in set(turn["versions"])
            }
        expected = [by_version[version][index] for index, version in enumerate(turn["versions"])]
        np.testing.assert_allclose(turn["logprobs"], expected, atol=1e-4)


def test_after_an_update_in_mid_episode_the_older_version_counts(settings_for, tmp_path):
    made = itertools.count()

    class SecondBatchWaits(sapwood.Env):
        def __init__(self):
            self.is_second = next(made) >= 8

        async def step(self, action):
            while self.is_second and not has_a_step(tmp_path / "run"):
                await asyncio.sleep(0.01)
            return sapwood.Step("go on")

    rollout = {"max_staleness": 1, "max_turns": 2, "stop": ANY_CHARACTER}
    settings = settings_for(steps=2, env=SecondBatchWaits, rollout=rollout, data={"eval_fraction": 0})
    run = sapwood.train(**settings).path
    versions = [[set(turn["versions"]) for turn in one["turns"]] for one in episodes(run) if one["step"] == 2]
    assert [{0}, {1}] in versions
    assert [line["staleness"] for line in lines(run)] == [0, 1]


@given(st.lists(st.tuples(st.sampled_from(["draw", "train", "resume"]), st.integers(0, 9)), max_size=40))
def test_no_order_of_draws_updates_and_resumes_skips_or_repeats_a_task(actions):
    tasks = [Task(str(number), "") for number in range(5)]
    order, ahead, trained = TaskOrder(tasks, 0), [], []
    for action, number in [*actions, ("resume", 0)]:
        if action == "draw":
            ahead.append(order.draw(1 + number % 3))
        elif action == "train" and ahead:
            trained += (draws := ahead.pop(number % len(ahead)))
            order.finish(draws)
        elif action == "resume":
            order, ahead = TaskOrder(tasks, 0, order.state()), []
    trained += order.draw(150 - len(trained))
    assert sorted(order.task(draw).place for draw in trained) == sorted("01234" * 30)
    assert sorted(trained) == list(range(150))
