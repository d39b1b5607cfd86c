"""The optimizer environment, against models and optimizers written with torch's own layers."""

import asyncio
import json
import math

import numpy as np
import pytest
import torch
from torch import nn

from sapwood import BadInput, Task
from sapwood.features.optimizer import env, inner
from sapwood.features.optimizer.baselines import SETTINGS, pose, run_baseline
from sapwood.features.optimizer.env import OptimizerEnv
from sapwood.features.optimizer.tasks import HELD_OUT, PASSAGE, TRAINING, LanguageSpec, SinusoidSpec, numbered
from support.scripts import play as play_script

GOOD = {"lr_scale": 0.1, "momentum_coef": 0.9, "grad_clip_threshold": 1.0, "weight_decay_this_step": 0.0}
WILD = {"lr_scale": 1.0, "momentum_coef": 0.99, "weight_decay_this_step": 1e300}
SMALL_LANGUAGE = {"type": "slm", "width": 8, "context": 4, "threshold": 0.01}


def task(seed=0, **columns):
    return Task("row 1", "", columns=columns, seed=seed)


async def play(given, actions, **options):
    playing = OptimizerEnv(**options)
    seen = [await playing.reset(given)]
    for action in actions:
        step = await playing.step(action)
        assert (step.reward, step.done) == (step.observation["reward"], step.observation["done"])
        seen.append(step.observation)
        if step.done:
            break
    return seen


def varied(seed, count=100):
    draws = np.random.default_rng(seed).uniform([0.02, 0, -1, 0], [0.1, 0.9, 2, 0.01], (count, 4))
    return [dict(zip(GOOD, row, strict=True)) for row in draws.clip(0).tolist()]


class InTorch:
    def __init__(self, problem):
        width, self.problem = problem.spec.hidden, problem
        self.model = nn.Sequential(nn.Linear(1, width), nn.ReLU(), nn.Linear(width, 1))
        starts = [*problem.start[:-1].reshape(3, -1)[:, :width], problem.start[-1:]]
        for parameter, start in zip(self.model.parameters(), starts, strict=True):
            parameter.data = torch.tensor(start).view_as(parameter)

    def loss(self, points=None):
        points = torch.tensor(self.problem.validation if points is None else points)
        return nn.functional.mse_loss(self.model(points[:, :1]), points[:, 2:])

    def backward(self, step):
        self.model.zero_grad()
        self.loss(self.problem.batches[step]).backward()


def test_a_step_clips_then_adds_momentum_then_decays():
    actions = varied(0, 15)
    seen = asyncio.run(play(task(3, task_id=7), actions))
    assert len(seen) == 16
    reference = InTorch(pose(numbered("sinusoid", 7), 3))
    parameters = list(reference.model.parameters())
    velocity = previous = torch.zeros(sum(p.numel() for p in parameters))
    for step, (action, observation) in enumerate(zip(actions, seen, strict=False)):
        rate, momentum, clip, decay = action.values()
        reference.backward(step)
        weights, gradient = map(nn.utils.parameters_to_vector, (parameters, [p.grad for p in parameters]))
        expected = {
            "loss": reference.loss().item(),
            "grad_norm": nn.utils.clip_grad_norm_(parameters, clip or math.inf).item(),
            "weight_norm": weights.norm().item(),
            "velocity_norm": velocity.norm().item(),
            "velocity_cosine": torch.cosine_similarity(gradient, velocity, 0).item(),
            "gradient_cosine": torch.cosine_similarity(gradient, previous, 0).item(),
        }
        found = observation | observation["metadata"]
        assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-4)
        velocity = momentum * velocity + nn.utils.parameters_to_vector([p.grad for p in parameters])
        nn.utils.vector_to_parameters((1 - decay) * (weights - rate * velocity), parameters)
        previous = gradient


@pytest.mark.parametrize("name", SETTINGS["sinusoid"])
def test_the_baselines_are_torchs(name):
    problem, (rate, first, second, decay) = pose(SinusoidSpec(threshold=1e-9), 1), SETTINGS["sinusoid"][name]
    reference = InTorch(problem)
    parameters = reference.model.parameters()
    optimizer = (
        torch.optim.AdamW(parameters, rate, (first, second), weight_decay=decay)
        if "Adam" in name
        else torch.optim.SGD(parameters, rate, first)
    )
    losses = run_baseline(name, [problem], 8)[0].losses
    assert len(losses) == 1 + 8
    for step, loss in enumerate(losses):
        assert loss == pytest.approx(reference.loss().item(), rel=2e-3)
        reference.backward(step)
        optimizer.step()


def test_concurrent_episodes_are_one_batch_and_equal_those_played_alone(monkeypatch):
    games = [(task(n, task_id=n), varied(n, 30)) for n in range(70)]
    games += [(task(task_id=1), [WILD]), (task(task_spec=SMALL_LANGUAGE), varied(0, 3))]
    alone = [asyncio.run(play(*game)) for game in games]
    sizes = []
    monkeypatch.setattr(env, "advance", lambda *given: sizes.append(len(given[0])) or inner.advance(*given))

    async def together():
        return await asyncio.gather(*(play(*game) for game in games))

    assert asyncio.run(together()) == alone
    assert max(sizes) == 71 and len(sizes) == 30 + 3


def test_the_end_of_an_episode_reports_its_trajectory():
    seen = asyncio.run(play(task(task_spec={"frequency": 0.8}), [GOOD] * 100))
    losses, last, steps = [one["loss"] for one in seen], seen[-1], len(seen) - 1
    assert all(OptimizerEnv.Observation(**one).model_dump() == one for one in seen)
    assert steps > 10 and min(losses[:-1]) >= 0.1 > losses[-1]
    assert [one["steps_to_threshold"] for one in seen] == [None] * steps + [steps]
    assert last["metadata"]["action_log"] == [GOOD] * steps
    assert last["metadata"]["measures"] == pytest.approx(
        {
            "steps_to_threshold": steps,
            "success": 1,
            "diverged": 0,
            "final_loss": losses[-1],
            "mean_last_10": np.mean(losses[-10:]),
            "area_under_curve": torch.trapezoid(torch.tensor(losses)).item(),
        }
    )
    assert sum(one["reward"] for one in seen) == pytest.approx(0.2 * (losses[0] - losses[-1]) - steps)


@pytest.mark.parametrize(
    ("spec", "options", "offset"),
    [
        (SMALL_LANGUAGE | {"threshold": 2.0}, {"irreducible": 0.9}, 1.8),
        (SMALL_LANGUAGE | {"threshold": 2.0}, {}, 0),
        ({"threshold": 0.1}, {"irreducible": 0.9}, 0),
    ],
)
def test_the_shaped_reward_pays_for_the_reducible_part_of_a_language_loss(spec, options, offset):
    seen = asyncio.run(play(task(task_spec=spec), [GOOD] * 3, shaped=True, **options))
    progress = math.log((seen[0]["loss"] - offset) / (seen[3]["loss"] - offset))
    assert sum(one["reward"] for one in seen) == pytest.approx(20 * progress - 3)
    with pytest.raises(BadInput, match="irreducible: must be from 0 to below 1"):
        OptimizerEnv(irreducible=1)


@pytest.mark.parametrize("shaped", [False, True])
@pytest.mark.parametrize("wild", [WILD, {"lr_scale": 1, "momentum_coef": 0.99}])
def test_diverging_ends_the_episode_and_never_beats_timing_out(shaped, wild):
    hard = task(task_spec={"frequency": 6, "amplitude": 2, "hidden": 64})
    diverged = asyncio.run(play(hard, [wild] * 100, shaped=shaped))
    idle = asyncio.run(play(hard, [{"lr_scale": 1e-4, "momentum_coef": 0}] * 200, shaped=shaped))
    assert len(diverged) < 10 and len(idle) == 101 and diverged[-1]["done"] and idle[-1]["done"]
    measures = diverged[-1]["metadata"]["measures"]
    assert (measures["diverged"], measures["success"], measures["steps_to_threshold"]) == (1, 0, 100)
    json.dumps(diverged, allow_nan=False)
    assert sum(one["reward"] for one in diverged) < sum(one["reward"] for one in idle)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"lr_scale": 1.5}, "lr_scale: .*less than or equal to 1"),
        ({"lr_scale": 0}, "lr_scale: .*greater than"),
        ({"lr_scale": math.nan}, "lr_scale: .*finite"),
        ({"lr_scale": "0.1"}, "lr_scale: .*number"),
        ({"momentum_coef": 1}, "momentum_coef: .*less than 1"),
        ({"grad_clip_threshold": math.inf}, "grad_clip_threshold: .*finite"),
        ({"weight_decay_this_step": -1}, "weight_decay_this_step: .*greater than"),
        ({"rate": 0.1}, "rate: Extra"),
    ],
)
def test_a_bad_action_is_refused_and_changes_nothing(change, words):
    async def scene():
        playing = OptimizerEnv()
        await playing.reset(task())
        with pytest.raises(ValueError, match=words):
            await playing.step(GOOD | change)
        assert (await playing.step(GOOD)).observation == (await play(task(), [GOOD]))[1]

    asyncio.run(scene())


def test_a_step_outside_an_episode_is_refused():
    async def scene():
        playing = OptimizerEnv()
        with pytest.raises(ValueError, match="no episode yet"):
            await playing.step(GOOD)
        await playing.reset(task())
        first, second = await asyncio.gather(playing.step(WILD), playing.step(GOOD), return_exceptions=True)
        assert first.done and "not been answered" in str(second)
        with pytest.raises(ValueError, match="has ended"):
            await playing.step(GOOD)

    asyncio.run(scene())


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"task_id": 150}, "unknown task 150"),
        ({"task_id": "3"}, "unknown task '3'"),
        ({"type": "cnn"}, "unknown kind of task 'cnn'"),
        ({"task_spec": {"hidden": 10**9}}, "hidden: .*64"),
        ({"task_spec": {"type": "slm", "width": 4096}}, "width: .*128"),
        ({"task_spec": {"type": "slm", "context": 65}}, "context: .*64"),
        ({"task_spec": {"type": "slm", "text": "other.txt"}}, "text: Extra"),
        ({"task_spec": [1]}, "task_spec: .*dictionary"),
        ({"task_spec": {}, "task_id": 1}, "not both"),
        ({"seed": -1}, "seed: must be"),
    ],
)
def test_an_unknown_or_oversized_task_is_refused(columns, words):
    with pytest.raises(ValueError, match=words):
        asyncio.run(OptimizerEnv().reset(task(**columns)))


def test_held_out_tasks_differ_by_more_than_their_seed():
    for family in ("sinusoid", "slm"):
        assert len({numbered(family, number) for number in (*TRAINING, *HELD_OUT)}) == 150
    last_read = max(numbered("slm", number).start for number in TRAINING) + PASSAGE
    assert last_read <= min(numbered("slm", number).start for number in HELD_OUT)


def test_a_language_task_on_any_text_takes_adamw_about_sixty_steps(tmp_path):
    words = np.random.default_rng(0).choice(["été", "hiver", "春", "autumn", "лето", "frost"], 3000)
    (text := tmp_path / "text.txt").write_text(" ".join(words), encoding="utf-8")
    problem = pose(LanguageSpec(width=8, context=4), 0, str(text))
    (trajectory,) = run_baseline("AdamW", [problem])
    assert trajectory.solved and 30 < trajectory.steps < 100
    assert trajectory.measures()["perplexity"] == pytest.approx(math.exp(trajectory.losses[-1]))
    # The next character of a new word is a toss of a die. A model that saw ahead would get it free.
    assert trajectory.losses[-1] > 0.5 * math.log(6) / 4.7


@pytest.mark.parametrize(
    ("content", "words"), [(None, "No such"), (b"\xff\xfe", "UTF-8"), (b"aaa", "two diff")]
)
def test_a_text_that_cannot_serve_is_refused(tmp_path, content, words):
    if content:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(BadInput, match=words):
        OptimizerEnv(text=str(tmp_path / "text"))


def test_a_language_model_plays_the_same_episode_through_calls():
    call, wrong = (f"<act>{json.dumps(action)}</act>" for action in (GOOD, GOOD | {"lr_scale": 7}))
    episode = play_script([call, wrong, "Hm.", call], task(5, task_id=2), env="optimizer", max_turns=4)
    direct = asyncio.run(play(task(5, task_id=2), [GOOD] * 2))
    answers = [message["content"] for message in episode.completion if message["role"] != "assistant"]
    assert [answer[:6] for answer in answers] == ["step 1", "Error:", "Error:", "step 2"]
    assert f"loss {direct[2]['loss']:.4g}" in answers[3] and "lr_scale" in answers[1]
    assert episode.trace["loss"] == pytest.approx([one["loss"] for one in direct], rel=1e-3)
    # Two mistakes, and the cap counts as timing out.
    assert episode.reward == pytest.approx(sum(one["reward"] for one in direct) - 2 * 2 - 100)
