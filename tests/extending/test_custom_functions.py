"""`algorithm.loss` and `algorithm.advantage` as the user's own functions."""

import pytest
import torch

import sapwood
from sapwood.episode import Group
from sapwood.errors import BadInput, RunFailed
from sapwood.models.base import Scores
from support import runs
from support.batches import episode, objective, turn

MINE = """
import torch

def loss(logprobs, old_logprobs, advantages):
    ratio = (logprobs - old_logprobs).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)

def advantage(rewards):
    return rewards - rewards.mean()
"""


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    return {"loss": f"{tmp_path}/mine.py:loss", "advantage": f"{tmp_path}/mine.py:advantage"}


def test_functions_that_restate_grpo_give_its_run(settings_for, mine, tmp_path):
    ours = sapwood.train(**settings_for(algorithm=mine | {"epochs": 2})).path
    theirs = sapwood.train(
        **settings_for(algorithm={"advantage": "centred", "epochs": 2}, out=tmp_path / "b")
    ).path
    assert any(line["clip_share"] for line in runs.lines(theirs))
    for line, other in zip(runs.lines(ours), runs.lines(theirs), strict=True):
        assert line["reward"] == other["reward"]
        assert line["grad_norm"] == pytest.approx(other["grad_norm"], rel=1e-3)


def test_the_loss_gets_what_it_names_and_its_result_is_averaged_as_the_algorithm_does():
    seen = {}

    def loss(logprobs, advantages, episode_index, reference_logprobs, scale=2.0):
        seen.update(advantages=advantages, episode_index=episode_index, reference=reference_logprobs)
        return -scale * advantages * logprobs

    algorithm = objective(name="dapo", loss=loss, advantage=lambda rewards: rewards * 10)
    group = Group((episode(turn([1], [5, 5]), reward=0.5), episode(turn([1], [5]), reward=-1.0)))
    logprobs = torch.tensor([-1.0, -2.0, -4.0], requires_grad=True)
    scores = Scores(logprobs, reference=torch.tensor([-3.0, -3.0, -3.0]))
    algorithm.compute_loss(algorithm.plan([group]).targets, scores)[0].backward()
    assert algorithm.needs_reference
    assert {name: value.tolist() for name, value in seen.items()} == {
        "advantages": [5, 5, -10],
        "episode_index": [0, 0, 1],
        "reference": [-3, -3, -3],
    }
    assert logprobs.grad.tolist() == pytest.approx([-10 / 3, -10 / 3, 20 / 3])


def test_an_unscored_episode_is_never_shown_to_the_advantage():
    algorithm = objective(advantage=lambda rewards: rewards - rewards.min())
    episodes = [episode(turn([1], [5]), reward=reward) for reward in (3.0, None, 1.0)]
    assert list(algorithm.plan([Group(tuple(episodes))]).advantages.values()) == [2, 0, 0]


@pytest.mark.parametrize("staged", [False, True])
def test_a_resume_follows_a_moved_file_and_refuses_an_edited_one(settings_for, mine, tmp_path, staged):
    def settings(functions, steps):
        if staged:
            return settings_for(steps=None, stages=[{"steps": steps, "algorithm": functions}])
        return settings_for(steps=steps, algorithm=functions)

    sapwood.train(**settings(mine, 1))
    (tmp_path / "moved.py").write_text(MINE)
    moved = {key: name.replace("mine.py", "moved.py") for key, name in mine.items()}
    assert sapwood.train(**settings(moved, 2)).summary["steps"] == 2
    assert runs.command("verify", tmp_path / "run") == 0

    (tmp_path / "moved.py").write_text(MINE.replace("1.2", "1.3"))
    with pytest.raises(BadInput, match=r"loss was code with hash \w+ and is now code with hash"):
        sapwood.train(**settings(moved, 3))
    assert runs.command("verify", tmp_path / "run") == 1


def test_a_run_with_functions_from_python_can_be_resumed_verified_and_exported(settings_for, tmp_path):
    def settings(steps, factor):
        return settings_for(
            steps=steps, algorithm={"loss": lambda logprobs, advantages: factor * logprobs * advantages}
        )

    sapwood.train(**settings(1, -1))
    run = sapwood.train(**settings(2, -1)).path
    with pytest.raises(BadInput, match="algorithm: loss was"):
        sapwood.train(**settings(3, -2))
    assert runs.command("verify", run) == 0 and runs.command("export", run, tmp_path / "export") == 0


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        ({"loss": lambda logprobs: logprobs.mean()}, r"one value for each token, here of shape \(5,\)"),
        ({"loss": lambda logprobs: logprobs.detach()}, "no gradient"),
        ({"loss": lambda logprobs: logprobs.log()}, "for ordinary inputs"),
        ({"loss": lambda log_probs: log_probs}, "did you mean `logprobs`"),
        ({"loss": lambda logprobs: logprobs / 0 + None}, r"(?s)algorithm.loss: it failed.*TypeError"),
        ({"loss": "missing.py:loss"}, "missing.py"),
        ({"loss": "reinforce"}, 'give a function, as "file.py:function"'),
        ({"loss": lambda logprobs: logprobs, "clip_low": 0.1}, "clip there"),
        ({"loss": lambda logprobs: logprobs, "name": "sft"}, '`loss` has no effect with name = "sft"'),
        (
            {"advantage": lambda rewards: rewards / rewards.std()},
            r"it gave \[nan, nan, nan\] for the rewards",
        ),
        ({"advantage": lambda rewards: rewards.tolist()}, "must return a tensor"),
        ({"advantage": lambda rewards: rewards, "name": "ppo"}, '"std", "centred" or "raw"'),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(settings_for, tmp_path, algorithm, message):
    with pytest.raises(BadInput, match=message):
        sapwood.train(**settings_for(algorithm=algorithm))
    assert not (tmp_path / "run").exists()


def test_a_loss_that_fails_later_stops_the_run_with_its_traceback(settings_for):
    def loss(logprobs):
        assert len(logprobs) == 5, "only the trial has five tokens"
        return logprobs

    with pytest.raises(RunFailed, match=r"(?s)algorithm.loss: it failed.*only the trial"):
        sapwood.train(**settings_for(algorithm={"loss": loss}))
