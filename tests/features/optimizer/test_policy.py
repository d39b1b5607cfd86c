"""The control policy in the one loop, its commands, and its controller as a torch optimizer."""

import asyncio
import copy
import json
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from torch import nn

import sapwood
from sapwood import BadInput, LearnedOptimizer, Task
from sapwood.config.reading import read_recipe
from sapwood.features.optimizer.baselines import pose
from sapwood.features.optimizer.controller import FILE
from sapwood.features.optimizer.controls import Controls
from sapwood.features.optimizer.env import OptimizerEnv
from sapwood.features.optimizer.tasks import numbered
from sapwood.trainer.task_sets import read_tasks
from sapwood.utils.seeds import keyed_seed
from support.runs import command, lines

SMALL = {"rollout": {"prompts": 8}, "data": {"eval_limit": 3}, "optimizer": {"schedule": "constant"}}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return sapwood.train("optimizer", out=tmp_path_factory.mktemp("control") / "run", steps=3, **SMALL)


def test_ppo_mends_a_controller_that_starts_with_too_low_a_rate(tmp_path):
    sinusoids = {"type": "sinusoid", "shaped": True}
    start = sapwood.train("optimizer", out=tmp_path / "start", steps=3, env_options=sinusoids, **SMALL)
    weights = load_file(start.model_path / FILE)
    weights["layers.2.bias"][0] = -5
    save_file(weights, tmp_path / FILE)
    changes = {"rollout": {"prompts": 16}, "data": {"eval_limit": 30}, "optimizer": {"lr": 0.01}}
    changes["env_options"] = sinusoids
    mended = sapwood.train("optimizer", model=tmp_path, out=tmp_path / "run", steps=16, **changes)
    assert mended.summary["eval"]["change_interval"][0] > 5


def test_the_sampler_and_the_learner_agree_and_measures_are_not_paid(run):
    for line in lines(run.path):
        assert line["logprob_gap"] < 1e-4 and line["reward"] == pytest.approx(line["parts"]["env"])
        assert line["tokens_sampled"] == 8 * line["length"] <= 8 * line["parts"]["steps_to_threshold"]
    assert (run.path / "episodes/train-000003.jsonl").stat().st_size < 100 * line["tokens_sampled"]


def test_a_resumed_run_ends_with_the_same_weights(run, tmp_path):
    for steps in (1, 3):
        resumed = sapwood.train("optimizer", out=tmp_path / "run", steps=steps, **SMALL)
    assert (resumed.model_path / FILE).read_bytes() == (run.model_path / FILE).read_bytes()


def test_the_commands_work_on_it(run, tmp_path, capsys):
    assert command("check", "optimizer", f"out={tmp_path / 'new'}", "rollout.prompts=4") == 0
    assert command("verify", run.path) == command("export", run.path, tmp_path / "export") == 0
    assert (tmp_path / "export" / FILE).read_bytes() == (run.model_path / FILE).read_bytes()
    shutil.copytree(run.path, tmp_path / "bare", ignore=shutil.ignore_patterns("checkpoints"))
    for folder in (run.path, tmp_path / "bare"):
        capsys.readouterr()
        assert command("eval", folder, "--json") == 0
        assert json.loads(capsys.readouterr().out)["mean"] == run.summary["eval"]["after"]


@pytest.mark.parametrize(
    "changes",
    [
        {"rollout": {"prompts": 4, "max_staleness": 1, "max_turns": 5, "temperature": 0.5}},
        {"stages": [{"freeze": ["policy"]}, {"algorithm": {"kl": 0.1}}], "rollout": {"prompts": 4}},
    ],
)
def test_it_takes_the_loops_other_settings(changes, tmp_path):
    run = sapwood.train("optimizer", out=tmp_path / "run", steps=2, data={"eval_limit": 1}, **changes)
    assert all(line["optimizer_steps"] and not line["unscored"] for line in lines(run.path))


def test_a_language_model_trains_on_the_same_environment(models, tmp_path):
    rollout = {"prompts": 2, "group_size": 2, "max_turns": 2, "max_tokens": 4}
    settings = {"env": "optimizer", "steps": 1, "rollout": rollout, "data": {"eval_limit": 1}}
    (line,) = lines(sapwood.train(model=models(), out=tmp_path / "run", **settings).path)
    # A random model calls no tool: its one reply, which is cut off, is a mistake, and it times out.
    assert (line["turns"], line["reward"], line["parts"]["steps_to_threshold"]) == (1, -102, 100)


def test_the_recipe_trains_on_both_families_and_holds_out_each_apart():
    def families(tasks):
        return Counter(task.columns.get("type", "unnamed") for task in tasks)

    both = read_tasks(read_recipe("optimizer"))
    assert families(both.train) == {"unnamed": 250, "slm": 50}
    assert [*map(families, both.held_out.values())] == [{"unnamed": 100}, {"slm": 10}]
    assert max(task.columns["task_id"] for task in both.train) < 50
    assert min(task.columns["task_id"] for tasks in both.held_out.values() for task in tasks) == 50
    one = read_tasks(read_recipe("optimizer", ["env_options.type=slm"]))
    assert (families(one.train), [*one.held_out]) == ({"unnamed": 50}, ["held_out"])


def test_a_changed_text_stops_a_resume(tmp_path):
    (text := tmp_path / "text.txt").write_text("one two three ")
    rows = [{"task_spec": {"type": "slm", "width": 8, "context": 2, "threshold": 0.01}}]
    settings = {"env_options": {"text": text}, "data": {"train": rows, "eval_fraction": 0}, "steps": 1}
    settings |= {"out": tmp_path / "run", "rollout": {"prompts": 2, "max_turns": 2}}
    run = sapwood.train("optimizer", **settings)
    assert lines(run.path)[0]["parts"]["perplexity"] > 1
    text.write_text("four five six ")
    with pytest.raises(BadInput, match="`text` changed"):
        sapwood.train("optimizer", **settings)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"cluster": {"learners": 1}}, r"one process.*leave out \[cluster\]"),
        ({"lora": {"rank": 2}}, "`lora` is for a language model"),
        ({"rewards": ["math"]}, "`rewards` is for a language model"),
        ({"env": "mine.py:Env"}, 'needs env = "optimizer"'),
        ({"env_options": {"type": "cnn"}}, "env_options.type: unknown kind"),
        ({"data": {"train": [{"task_id": 999}], "eval_fraction": 0}}, "1: task_id: unknown task 999"),
        ({"model": "nowhere"}, "holds no trained controller"),
    ],
)
def test_what_it_cannot_do_is_refused_before_anything_is_written(changes, words, tmp_path):
    with pytest.raises(BadInput, match=words):
        sapwood.train("optimizer", out=tmp_path / "run", **changes)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("output", [-1e9, 0, 1e9])
def test_every_output_is_a_valid_action(output):
    async def step():
        env = OptimizerEnv()
        await env.reset(Task("", ""))
        return await env.step(Controls().act([output] * 4))

    assert asyncio.run(step()).observation["step_count"] == 1


def network(problem):
    width = problem.spec.hidden
    model = nn.Sequential(nn.Linear(1, width), nn.ReLU(), nn.Linear(width, 1))
    start = np.concatenate([*problem.start[:-1].reshape(3, -1)[:, :width], problem.start[-1:]])
    nn.utils.vector_to_parameters(torch.tensor(start), model.parameters())
    return model


def fit(model, optimizer, problem, steps):
    def loss(points):
        return nn.functional.mse_loss(model(torch.tensor(points[:, :1])), torch.tensor(points[:, 2:]))

    seen = []
    for step in steps:
        optimizer.zero_grad()
        loss(problem.batches[step]).backward()
        seen.append((optimizer.step(loss=loss(problem.validation)).item(), optimizer.param_groups[0]["lr"]))
    return seen


def test_as_a_torch_optimizer_it_repeats_its_evaluation_also_across_a_save(run, tmp_path):
    index, record = max(
        enumerate(lines(run.path, "episodes/eval-000003-held_out.jsonl")), key=lambda one: one[1]["length"]
    )
    problem = pose(numbered("sinusoid", 50 + index), keyed_seed("eval", "held_out", index))
    model = network(problem)
    optimizer = LearnedOptimizer(model.parameters(), run.path)
    seen = fit(model, optimizer, problem, range(4))
    torch.save(optimizer.state_dict(), tmp_path / "state.pt")
    optimizer = LearnedOptimizer(model.parameters(), run.model_path)
    optimizer.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    losses, rates = zip(*seen + fit(model, optimizer, problem, range(4, 8)), strict=True)
    assert losses == pytest.approx(record["trace"]["loss"][:8], rel=2e-3)
    assert rates == pytest.approx(record["trace"]["actions"]["lr_scale"][:8], rel=2e-3)
    assert len(set(record["trace"]["actions"]["lr_scale"][:8])) == 8


def test_the_torch_optimizer_takes_a_closure_and_refuses_a_bad_loss(run):
    weight = nn.Parameter(torch.ones(3))
    optimizer = copy.deepcopy(LearnedOptimizer([weight], run.path))
    (weight,) = optimizer.param_groups[0]["params"]
    weight.grad = torch.ones(3)
    for given, words in (
        ({}, "needs the loss"),
        ({"loss": float("nan")}, "finite"),
        ({"loss": -1}, "negative"),
    ):
        with pytest.raises(BadInput, match=words):
            optimizer.step(**given)
    assert weight.tolist() == [1, 1, 1]
    assert optimizer.step(lambda: weight.square().sum()) == 3 and (weight < 1).all()
