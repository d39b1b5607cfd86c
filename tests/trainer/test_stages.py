"""Whole runs of several stages, with PPO and callbacks, on a tiny model."""

import itertools
import json

import pytest
import torch
from safetensors.torch import load_file

import sapwood
from sapwood.config.reading import read_recipe
from sapwood.config.recipe import EvalConfig
from sapwood.trainer.position import early_stop
from support import runs, tiny
from support.runs import command, lines

ROWS = [{"prompt": f"task {number}", "completion": "aaaaab"} for number in range(8)]
STAGES = [
    {
        "name": "warm",
        "steps": 2,
        "algorithm": {"name": "sft"},
        "data": {"train": ROWS},
        "optimizer": {"lr": 0.04},
    },
    {
        "steps": 3,
        "algorithm": {"name": "ppo", "kl": 0.1},
        "rollout": {"group_size": 1, "prompts": 4},
        "freeze": ["layers.0"],
    },
    {"steps": 2, "optimizer": {"name": "muon", "schedule": "linear"}, "rewards": {runs.letters: -1.0}},
]
STAGES_TOML = """
[[stages]]
name = "warm"
steps = 2
rewards = "none"
algorithm.name = "sft"
data.train = "shown.jsonl"

[[stages]]
steps = 2
algorithm.name = "ppo"
callbacks = ["mine.py:Note"]
"""


@pytest.fixture(scope="module")
def unbroken(models, tmp_path_factory):
    return sapwood.train(
        **runs.quick_settings(models(), tmp_path_factory.mktemp("stages") / "run", stages=STAGES)
    )


def weights(run, step):
    return load_file(run / f"checkpoints/step-{step:06d}/weights-0000.safetensors")


def test_each_stage_has_its_own_objective_rate_and_evaluation(unbroken):
    metrics, stages = lines(unbroken.path), unbroken.summary["stages"]
    assert [(line["step"], line["stage"]) for line in metrics] == list(enumerate([0, 0, 1, 1, 1, 2, 2], 1))
    assert [line["lr"] for line in metrics] == [0.04] * 2 + [0.01] * 4 + [0.005]
    assert ["value_loss" in line for line in metrics] == [False] * 2 + [True] * 3 + [False] * 2
    assert [(one["name"], one["steps"], one["stopped_by"]) for one in stages] == [
        ("warm", 2, "steps"),
        (None, 3, "steps"),
        (None, 2, "steps"),
    ]
    # The next stage gets the weights, in its sampler too, and its KL is to where it began.
    assert stages[1]["eval"]["before"] == stages[0]["eval"]["after"] > stages[0]["eval"]["before"]
    assert stages[2]["eval"]["before"] == -stages[1]["eval"]["after"]
    assert max(metrics[2]["logprob_gap"], metrics[5]["logprob_gap"]) < 1e-4
    assert (metrics[0]["tokens_sampled"], metrics[0]["unscored"], unbroken.summary["steps"]) == (0, 0, 7)
    assert any(one["advantage"] for one in lines(unbroken.path, "episodes/train-000003.jsonl"))


@pytest.mark.parametrize("step", range(1, 7))
def test_a_resume_inside_any_stage_equals_the_unbroken_run(unbroken, settings_for, step):
    runs.interrupt_after(step, settings := settings_for(stages=STAGES))
    run = sapwood.train(**settings)
    runs.assert_same_run(run.path, unbroken.path)
    assert run.summary["stages"] == unbroken.summary["stages"]


def test_a_stage_starts_from_the_last_and_changes_only_what_is_not_frozen(settings_for, models):
    ppo = STAGES[1] | {"steps": 1, "algorithm": {"name": "ppo", "kl": 0.1, "epochs": 1}}
    stages = [STAGES[0], ppo, ppo | {"freeze": ["policy"]}, ppo | {"freeze": ["critic"]}]
    run = sapwood.train(**settings_for(stages=stages, checkpoint={"keep": 9})).path
    assert lines(run)[2]["kl"] < 1e-9
    saved = [weights(run, step) for step in (2, 3, 4, 5)]
    moved = [
        {name for name in after if not torch.equal(after[name], before.get(name, 0 * after[name]))}
        for before, after in itertools.pairwise(saved)
    ]
    critic, policy = {"critic.weight", "critic.bias"}, set(saved[0])
    assert moved == [critic | {name for name in policy if ".layers.0." not in name}, critic, policy]
    name = "model.layers.0.mlp.up_proj.weight"
    assert not torch.equal(saved[1][f"model.{name}"], tiny.plain_model(models()).state_dict()[name])


def test_a_checkpoint_that_lacks_the_critics_state_is_refused(settings_for):
    grpo = sapwood.train(**settings_for(steps=1))
    with pytest.raises(sapwood.BadInput, match="cannot fit: algorithm"):
        sapwood.train(**settings_for(out=grpo.path, algorithm={"name": "ppo"}, accept_changes="algorithm"))


def test_a_finished_run_takes_more_steps_and_a_further_stage(unbroken, settings_for):
    sapwood.train(**settings_for(stages=[STAGES[0], STAGES[1] | {"steps": 1}]))
    with pytest.raises(sapwood.BadInput, match="accept_changes=data,rewards,stages"):
        sapwood.train(**settings_for(stages=STAGES))
    run = sapwood.train(**settings_for(stages=STAGES, accept_changes="data,rewards,stages"))
    runs.assert_same_run(run.path, unbroken.path)


@pytest.mark.parametrize(
    ("options", "means", "reason"),
    [
        ({"stop_at": 0.9}, [0.1, 0.89], None),
        ({"stop_at": 0.9}, [0.1, 0.9], "threshold"),
        ({"patience": 2}, [0.5, 0.4], None),
        ({"patience": 2}, [0.5, 0.4, 0.5], "plateau"),
        ({"patience": 2}, [0.5, 0.4, 0.51], None),
        ({"patience": 2, "min_gain": 0.05}, [0.5, 0.4, 0.51], "plateau"),
    ],
)
def test_early_stops_by_hand(options, means, reason):
    scores = [{"step": 3 + 2 * number, "mean": mean} for number, mean in enumerate(means)]
    at_a_cap = {"step": 4, "mean": -1}
    assert early_stop(EvalConfig(every=2, **options), [scores[0], at_a_cap, *scores[1:]], 3) == reason


def test_stages_stop_early_and_a_finished_run_stays_finished(settings_for, capsys):
    stages = [
        {"eval": {"every": 1, "stop_at": -1}},
        STAGES[0] | {"steps": 50, "eval": {"every": 1, "stop_at": 0.5}},
        {"steps": 50, "eval": {"every": 2, "patience": 2}, "optimizer": {"lr": 0}},
    ]
    run = sapwood.train(**settings_for(stages=stages))
    found = [(stage["steps"], stage["stopped_by"]) for stage in run.summary["stages"]]
    assert found == [(0, "threshold"), (found[1][0], "threshold"), (4, "plateau")] and 0 < found[1][0] < 50
    assert sapwood.train(**settings_for(stages=stages)).summary == run.summary
    assert "already finished" in capsys.readouterr().err


def test_one_budget_covers_all_stages(settings_for):
    run = sapwood.train(**settings_for(stages=[{"steps": 2}, {"steps": 50}], budget={"sampled_tokens": 300}))
    assert [stage["status"] for stage in run.summary["stages"]] == ["finished", "budget"]
    assert run.summary["spent"]["sampled_tokens"] <= 300 and run.model_path.is_dir()


class Pays(sapwood.Env):
    def __init__(self, pay):
        self.pay = pay

    async def step(self, action):
        return sapwood.Step(reward=self.pay, done=True)


def test_scores_from_different_environments_are_not_compared(settings_for):
    stages = [{"steps": 1, "env_options": {"pay": pay}} for pay in (5, 1)]
    summary = sapwood.train(**settings_for(env=Pays, rewards={}, stages=stages)).summary
    assert (summary["eval"]["before"], summary["eval"]["change"], summary["best_step"]) == (5, None, 2)


def test_a_critic_carries_over_only_if_it_is_the_same(settings_for, models):
    critics = [models(seed=1), models(seed=2)]
    stages = [
        {"steps": 1, "algorithm": {"name": "ppo"}, "critic": {"model": one, "lr": 0}} for one in critics
    ]
    saved = weights(sapwood.train(**settings_for(stages=stages)).path, 2)
    expected = tiny.plain_model(critics[1]).model.embed_tokens.weight
    assert torch.equal(saved["critic.body.model.model.embed_tokens.weight"], expected)


def test_rewards_see_their_stages_own_steps_and_a_past_stage_cannot_grow(settings_for):
    seen = []

    def watch(completions, trainer_state, **_):
        seen.append((trainer_state.global_step, trainer_state.max_steps))
        return [0.0] * len(completions)

    settings = settings_for(rewards=[watch], eval={"rewards": [runs.letters]}, rollout={"prompts": 1})
    sapwood.train(**settings, stages=[{"steps": 3}, {"steps": 2}])
    assert seen == [(0, 3), (1, 3), (2, 3), (0, 2), (1, 2)]
    with pytest.raises(sapwood.BadInput, match=r"stages\.0\.steps: that stage .* is over"):
        sapwood.train(**settings, stages=[{"steps": 9}, {"steps": 2}], accept_changes="rewards")


class Recorder:
    def __init__(self, stop=None):
        self.events, self.stop = [], stop

    def __dir__(self):
        return [name for name in vars(sapwood.Callback) if name.startswith("on_")]

    def __getattr__(self, hook):
        if not hook.startswith("on_"):
            raise AttributeError(hook)

        def record(event):
            self.events.append((hook[3:], event))
            if (hook[3:], event.step) == self.stop:
                event.stop_stage()

        return record


def test_callbacks_hear_everything_in_order(settings_for):
    heard = Recorder()
    rollout = {"prompts": 1, "group_size": 2}
    rewards = [lambda completion: sum(completion.encode()) / 1000]  # It differs, so the policy is updated.
    run = sapwood.train(
        **settings_for(
            steps=1, callbacks=[heard], algorithm={"name": "ppo"}, rollout=rollout, rewards=rewards
        )
    )
    epoch = ["epoch_start", "policy_update", "critic_update", "epoch_end"]
    step = ["step_start", *["episode", "reward"] * 2, *epoch * 2, "step_end"]
    assert [name for name, _ in heard.events] == [
        "stage_start",
        "evaluation",
        *step,
        "evaluation",
        "stage_end",
        "train_end",
    ]
    last = dict(heard.events)
    assert (last["epoch_end"].epoch, last["epoch_end"].step, last["stage_start"].step) == (1, 1, 0)
    assert last["step_end"].metrics == lines(run.path)[0] and last["train_end"].metrics == run.summary
    written = runs.episodes(run.path)[-1]
    assert (
        last["episode"].episode["turns"] == written["turns"]
        and last["reward"].metrics["reward"] == written["reward"]
    )


@pytest.mark.parametrize(
    ("stop", "steps"), [(("stage_start", 0), 0), (("epoch_start", 2), 2), (("step_end", 3), 3)]
)
def test_a_callback_stops_its_stage_only(settings_for, stop, steps):
    stages = [{"callbacks": [Recorder(stop)]}, {"steps": 1}]
    found = sapwood.train(**settings_for(stages=stages)).summary["stages"]
    assert [(stage["steps"], stage["stopped_by"]) for stage in found] == [(steps, "callback"), (1, "steps")]


def test_a_callbacks_stop_survives_an_interrupt(settings_for):
    runs.interrupt_after(2, settings_for(callbacks=[Recorder(("step_start", 2))]))
    assert sapwood.train(**settings_for()).summary["steps"] == 2


def test_a_callback_that_raises_stops_the_run_and_loses_nothing(settings_for):
    class Broken(sapwood.Callback):
        def on_step_end(self, event):
            event.metrics["parts"].clear()
            return 1 / (2 - event.step)

    with pytest.raises(sapwood.RunFailed, match=r"(?s)on_step_end, at step 2.*ZeroDivisionError"):
        sapwood.train(**(settings := settings_for(callbacks=[Broken])))
    assert runs.checkpoints(settings["out"]) == [2]


class Misspelt:
    def on_step_ended(self, event): ...


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stages": [{}, {"lora": {}}]}, "stages.1: `lora` holds for the whole run"),
        ({"stages": [{"step": 1}]}, "stages.0: unknown key `step`; did you mean `steps`"),
        ({"stages": [{}, {"rollout": {"promts": 1}}]}, "stages.1: rollout: unknown key `promts`"),
        ({"stages": [{}, {"data": "lost.jsonl"}]}, r"stages.1: .*lost\.jsonl"),
        ({"stages": [{}, {"algorithm": {"name": "sft"}}]}, "stages.1: .* needs a reply"),
        ({"stages": [{}], "critic": {"lr": 1}}, "needs a stage with"),
        ({"critic": {"lr": 1}}, "there is no critic"),
        ({"algorithm": {"gamma": 0.5}}, "`gamma` has no effect"),
        ({"algorithm": {"name": "sft", "kl": 1}}, "`kl` has no effect"),
        ({"algorithm": {"target_kl": 1}}, "needs `epochs` above 1"),
        ({"eval": {"stop_at": 1}}, "need eval.every"),
        ({"freeze": ["layers.7"]}, "`layers.7` is no part of the name"),
        ({"stages": [{}, {"freeze": ["layers.7"]}]}, "stages.1: freeze: `layers.7` is no part of the name"),
        ({"freeze": ["policy"]}, "nothing to train"),
        ({"callbacks": [Misspelt]}, "would never be called; did you mean `on_step_end`"),
        ({"stages": [{}, {"freeze": ["policy"]}]}, "stages.1: freeze: it leaves nothing"),
        ({"stages": [{"algorithm": {"name": "ppo"}}], "algorithm": {"kl": 1}}, "every stage names another"),
        ({"stages": [{"name": "a"}, {"name": "a"}]}, "the same name"),
        ({"callbacks": [sapwood.Callback]}, "not a class or an object with any of"),
        ({"callbacks": [type("Short", (), {"on_train_end": lambda self: 0})]}, "must take one argument"),
        ({"callbacks": [print]}, "not a class or an object with any of"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(settings_for, settings, message):
    with pytest.raises(sapwood.BadInput, match=message):
        sapwood.train(**(settings := settings_for(**settings)))
    assert not settings["out"].exists()


def test_the_commands_on_a_recipe_with_stages(models, tmp_path, capsys):
    recipe, run = runs.write_recipe(tmp_path, models()), tmp_path / "run"
    recipe.write_text(recipe.read_text() + STAGES_TOML)
    (tmp_path / "shown.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    with (tmp_path / "mine.py").open("a") as file:
        file.write("class Note:\n    def on_train_end(self, event):\n        (event.path / 'note').touch()\n")
    assert command("train", recipe, "steps=9") == 2 and "set stages.0.steps" in capsys.readouterr().err
    assert read_recipe(recipe, ["stages.warm.optimizer.lr=2"]).each_stage()[0].optimizer.lr == 2
    assert command("check", recipe) == 0 and "«aaaaab<|end|>»" in capsys.readouterr().out
    assert command("train", recipe, "stages.1.steps=1") == 0 and (run / "note").exists()
    assert read_recipe(run / "recipe.toml").each_stage()[1].algorithm.entropy == 0.01
    assert command("verify", run) == 0
    stages = runs.summary(run)["stages"]
    for step, stage in zip((2, 3), stages, strict=True):  # the first is judged by its likelihood
        capsys.readouterr()
        assert command("eval", run, "--json", "--checkpoint", step) == 0
        assert json.loads(capsys.readouterr().out)["mean"] == pytest.approx(stage["eval"]["after"])
    assert command("eval", run, "--json", "--checkpoint", 2, "rewards.length=1") == 0
    assert list(json.loads(capsys.readouterr().out)["parts"]) == ["length"]
    assert "log-probability of a token" in (run / "model/README.md").read_text()
    assert stages[0]["eval"]["before"] < stages[0]["eval"]["after"] < 0
    assert command("export", run, tmp_path / "out") == 0
    exported = load_file(tmp_path / "out/model.safetensors")
    assert all(torch.equal(exported[name], weight) for name, weight in runs.exported(run).items())
    (tmp_path / "tasks.jsonl").write_text("".join(f'{{"prompt": "new {n}"}}\n' for n in range(12)))
    assert command("verify", run) == 1 and "`stages.1.train` changed" in capsys.readouterr().out
