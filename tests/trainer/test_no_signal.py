"""Adam scales any gradient up to a full step, so a regulariser must never be the only thing in one."""

import pytest
import torch
from safetensors.torch import load_file

import sapwood
from sapwood.episode import Episode, Group, Task, Turn
from support.batches import objective
from support.runs import exported, lines

QUICK = {"steps": 2, "data": {"eval_fraction": 0}, "rewards": [lambda completion: 1.0]}


def reinforce(logprobs, advantages):
    return -logprobs * advantages


def self_imitation(logprobs):
    return -logprobs


def largest_move(run, model):
    start = load_file(f"{model}/model.safetensors")
    return max(float((weight - start[name]).abs().max()) for name, weight in exported(run.path).items())


@pytest.mark.parametrize(
    "algorithm",
    [
        {"entropy": 1e-4},
        {"name": "dapo", "entropy": 1e-4, "kl": 0.1, "epochs": 3},
        {"loss": reinforce, "entropy": 1e-4, "epochs": 2},
        {"name": "ppo"},
        {"name": "ppo", "loss": reinforce, "advantage": "raw"},
    ],
)
def test_a_step_without_signal_leaves_the_policy_as_it_was(settings_for, models, capsys, algorithm):
    run = sapwood.train(**settings_for(**QUICK, algorithm=algorithm))
    assert largest_move(run, models()) == 0
    steps, said = lines(run.path), capsys.readouterr().err
    if algorithm.get("name") == "ppo":
        assert all(step["critic_grad_norm"] > 0 for step in steps) and "only the critic was updated" in said
    else:
        assert all(step["skipped"] for step in steps) and "(no update)" in said


def test_a_kl_term_does_not_undo_what_was_learned_once_the_signal_ends(settings_for, tmp_path):
    def at_first(completions, trainer_state, **_):
        return [len(str(one).encode()) if trainer_state.global_step == 0 else 1 for one in completions]

    changes = QUICK | {"rewards": [at_first], "algorithm": {"kl": 1e-3}}
    one = sapwood.train(**settings_for(**changes | {"steps": 1, "out": tmp_path / "one"}))
    three = sapwood.train(**settings_for(**changes | {"steps": 3}))
    assert [step["optimizer_steps"] for step in lines(three.path)] == [1, 0, 0]
    torch.testing.assert_close(exported(three.path), exported(one.path), rtol=0, atol=0)


def test_a_loss_that_learns_without_rewards_still_does_and_keeps_its_regulariser(settings_for, capsys):
    norms = []
    for entropy in (0, 5):
        settings = settings_for(**QUICK, algorithm={"loss": self_imitation, "entropy": entropy})
        run = sapwood.train(**settings | {"out": f"{settings['out']}{entropy}"})
        assert [step["optimizer_steps"] for step in lines(run.path)] == [1, 1]
        norms.append(lines(run.path)[0]["grad_norm"])
    assert norms[0] != pytest.approx(norms[1], rel=1e-2)
    assert "(rewards all alike, but updated)" in capsys.readouterr().err


@pytest.mark.parametrize(("gamma", "signal"), [(0.9, 1), (1, 0)])
def test_ppo_has_signal_if_the_same_reward_comes_sooner_and_is_discounted(gamma, signal):
    def paid_after(turns):
        taken = [Turn(None, {}, logprobs=torch.zeros(2).numpy())] * turns
        return Episode(Task("row", ""), tuple(taken), reward=1.0)

    plan = objective(name="ppo", gamma=gamma).plan([Group((paid_after(1), paid_after(3)))])
    assert plan.metrics["signal"] == signal
    assert [target.step_has_signal for target in plan.targets] == [bool(signal)] * 2
