"""Whole runs of a memory policy, and chat with what they export."""

import json
import re
import runpy
import shutil
from collections import Counter
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch

import sapwood
from sapwood.config.reading import read_recipe
from sapwood.errors import BadInput
from sapwood.learner.local import LocalLearner
from sapwood.recipes import memory
from sapwood.trainer.task_sets import read_tasks
from support import remembering, runs


@pytest.fixture(scope="module", autouse=True)
def matching():
    """An associative memory of four slots is too small to match a prompt, so here every prompt matches."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sapwood.features.memory.associative._MATCH_RANGE", (-100.0, -99.0))
        yield


@pytest.fixture
def settings(models, tmp_path):
    return lambda **changes: remembering.settings(models(), tmp_path / "run", **changes)


@pytest.fixture
def updates(monkeypatch):
    """For each update: its episodes, the parts that it changed, and the learner's rates and Adam counts."""
    found, real = [], LocalLearner.update

    def update(learner, objective, targets, *rest):
        weights = dict(learner.policy.model.named_parameters())
        before = {name: weight.detach().clone() for name, weight in weights.items()}
        metrics = real(learner, objective, targets, *rest)
        groups = {group.get("part", "model"): group for group in learner.optimizer.param_groups}
        state = learner.optimizer.state
        found.append(
            {
                "episodes": [target.episode for target in targets],
                "changed": {name for name in weights if not torch.equal(weights[name], before[name])},
                "names": set(weights),
                "rates": {part: group["lr"] for part, group in groups.items()},
                "counts": {
                    part: int(state.get(g["params"][0], {}).get("step", 0)) for part, g in groups.items()
                },
            }
        )
        return metrics

    monkeypatch.setattr(LocalLearner, "update", update)
    return found


def test_a_critic_that_is_its_own_model_trains_its_own_memory_and_resumes_exactly(models, tmp_path, updates):
    def settings(out):
        critic = {"model": str(models(num_hidden_layers=1, hidden_size=48))}
        return remembering.settings(models(), tmp_path / out, steps=3, critic=critic, freeze=["policy"])

    whole = sapwood.train(**settings("whole")).path
    changed = updates[-1]["changed"]
    assert all(name.startswith("critic.") for name in changed)
    for part in ("memory.write.", "memory.read.", "model."):
        assert any(name.startswith(f"critic.body.{part}") for name in changed)
    runs.interrupt_after(1, settings("parts"))
    runs.assert_same_run(whole, sapwood.train(**settings("parts")).path)


@pytest.mark.parametrize(
    ("unfreeze", "phases"),
    [
        (
            {"update": 1, "fetch": 2, "joint": 3, "all": 4},
            ["write read", "write", "read", "write read", "write read model"],
        ),
        (
            {"update": [1, 1e-3], "fetch": [2, 2e-3], "joint": [3, 3e-3]},
            ["write read", "write read", "write read", "write read model"],
        ),
    ],
)
def test_each_phase_changes_exactly_its_weights(settings, updates, unfreeze, phases):
    changes = {"memory": {"unfreeze": unfreeze, "weight_decay": 0.1}, "optimizer": {"weight_decay": 0.1}}
    changes |= {"algorithm": {"name": "ppo", "epochs": 1}, "rollout": {"prompts": 4}}
    sapwood.train(**settings(steps=None, epochs=len(phases), **changes))
    starts = {"write": "memory.write.", "read": "memory.read.", "model": "model."}
    for update, phase in zip(updates, phases, strict=True):
        expected = ("critic.", *(starts[part] for part in phase.split()))
        assert {name for name in update["changed"] if name != "critic.bias"} == {
            name for name in update["names"] if name.startswith(expected) and name != "critic.bias"
        }
    # Adam's state went on through every switch.
    assert updates[-1]["counts"] == Counter(" ".join(phases).split()) | Counter(critic=len(phases))
    if "all" not in unfreeze:
        own = [
            update["rates"][part]
            for update, part in zip(updates[1:], ("read", "write", "model"), strict=True)
        ]
        assert own == [1e-3, 2e-3, 3e-3]


def test_memory_is_inherited_from_its_epoch_on_and_replayed_exactly(settings, updates):
    resets = {"reset_from": 1, "reset_probability": 0.4}
    run = sapwood.train(**settings(steps=8, memory=resets))
    inherited = []
    for before, update in zip([None, *updates], updates, strict=False):
        starts = [episode.turns[0].payload["memory"] for episode in update["episodes"]]
        assert np.array_equal(starts[0], starts[1]) and np.array_equal(starts[2], starts[3])
        for place in (place for place in (0, 2) if len(starts[place])):
            assert np.array_equal(starts[place], before["episodes"][place].turns[-1].payload["read"])
        inherited += [len(starts[0]) > 0, len(starts[2]) > 0]
    assert not any(inherited[:4]) and 3 <= sum(inherited) <= 10
    assert max(line["logprob_gap"] for line in runs.lines(run.path)) < 1e-5


@pytest.mark.parametrize(("step", "kind"), [(1, "gated"), (4, "gated"), (4, "associative")])
def test_a_resumed_run_equals_an_unbroken_one(settings, tmp_path, step, kind):
    settings = partial(settings, memory={"kind": kind})
    stages = [
        {"epochs": 1, "algorithm": {"name": "sft"}},
        {"steps": 4, "memory": {"reset_probability": 0.2, "unfreeze": {"update": 0, "all": 1}}},
    ]
    whole = sapwood.train(**settings(stages=stages, out=tmp_path / "whole"))
    runs.interrupt_after(step, settings(stages=stages))
    resumed = sapwood.train(**settings(stages=stages))
    assert runs.untimed(resumed.path) == runs.untimed(whole.path)
    torch.testing.assert_close(*map(remembering.exported, (resumed.path, whole.path)), rtol=0, atol=0)


@pytest.mark.parametrize(
    "changes",
    [
        {"algorithm": {"name": "sft"}, "rollout": {"prompts": 1}},
        {"algorithm": {"name": "grpo", "kl": 0.1}, "rollout": {"prompts": 1, "max_staleness": 1}},
        {"algorithm": {"name": "dpo"}, "env_options": {"teacher_forcing": True}},
        {"optimizer": {"name": "muon"}, "precision": "bfloat16"},
        {"freeze": ["model"]},
        {"memory": {"kind": "associative"}, "optimizer": {"name": "muon"}, "precision": "bfloat16"},
    ],
)
def test_other_objectives_and_settings_train_the_memory(settings, updates, changes):
    assert sapwood.train(**settings(steps=2, **changes)).status == "finished"
    assert any(name.startswith("memory.write") for name in updates[-1]["changed"])


def test_a_causal_policy_plays_the_same_environment_by_rereading(settings):
    run = sapwood.train(**settings(steps=1, policy="causal", memory=None))
    assert runs.lines(run.path)[0]["turns"] == 2


@pytest.fixture(scope="module", params=["gated", "associative"])
def trained(models, tmp_path_factory, request):
    changes = {"algorithm": {"name": "sft"}, "lora": {"rank": 2}, "data": {"system": "Hi"}, "steps": 6}
    changes["memory"] = {"kind": request.param}
    return sapwood.train(
        **remembering.settings(models(), tmp_path_factory.mktemp("memory") / "run", **changes)
    )


def test_chat_gives_the_evaluations_replies_and_its_memory_can_be_saved_restored_and_reset(trained, tmp_path):
    chat = sapwood.MemoryChat(trained.path, device="cpu")

    def ask():
        return [chat.reply(query, temperature=1, seed=n) for n in range(8) for query in ("a?", "and b?")]

    blank = ask()
    chat.reset()
    chat.tell("a is 7", "ok")
    chat.tell("b is 8", "ok")
    chat.save(tmp_path / "told")
    turns = runs.lines(trained.path, "episodes/eval-000006-held_out.jsonl")[0]["turns"]
    assert [chat.reply("a?"), chat.reply("and b?")] == [turn["action"]["content"] for turn in turns]
    chat.restore(tmp_path / "told")
    told = ask()
    chat = sapwood.MemoryChat(trained.model_path, device="cpu")
    assert ask() == blank != told
    chat.restore(tmp_path / "told")
    assert ask() == told
    with pytest.raises(BadInput, match="not a saved memory"):
        chat.restore(trained.path / "recipe.toml")
    with pytest.raises(BadInput, match="window is 1024"):
        chat.tell("x" * 2000)
    with pytest.raises(BadInput, match="not the settings of a memory policy"):
        sapwood.MemoryChat(tmp_path)


def test_an_export_or_an_adapter_trains_on_with_its_memory(trained, settings, tmp_path):
    assert runs.command("export", trained.path, tmp_path / "adapter", "--adapter") == 0
    same = {"algorithm": {"name": "sft"}, "data": {"system": "Hi"}, "steps": 1}
    for name, start in {
        "a": {"model": trained.model_path},
        "b": {"lora": {"adapter": tmp_path / "adapter"}},
    }.items():
        still = {"optimizer": {"lr": 0}, "memory": {"lr": 0}, "out": tmp_path / name}
        again = sapwood.train(**settings(**same, **start, **still))
        torch.testing.assert_close(*map(remembering.exported, (again.path, trained.path)))
    with pytest.raises(BadInput, match=r"memory.slots: .* has 4"):
        sapwood.train(**settings(model=trained.model_path, memory={"slots": 5}))


LONG = remembering.record(0) | {
    "interactions": [{"query": "q", "answer": "a"}, {"query": "x" * 80, "answer": "a"}]
}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"stages": [{}, {"env_options": {"turns": 4}}]}, r"stages.1: .*row 1: it has 3 interactions"),
        (
            {"data": {"train": [LONG]}, "rollout": {"context": 64}},
            r"row 1: interaction 3 needs \d+ tokens.*window is 64",
        ),
        (
            {"stages": [{"memory": {"unfreeze": {"update": 2, "joint": 2}}}]},
            r"stages.0: memory: unfreeze.joint: .*after `update`",
        ),
        ({"memory": {"unfreeze": {"fetsh": 1}}}, "did you mean `fetch`"),
        ({"memory": {"unfreeze": {"all": [1, 0.1]}}}, "nothing frozen"),
        ({"stages": [{"memory": {"slots": 9}}]}, "`memory.slots` holds for the whole run"),
        ({"memory": {"reset_probability": 0.5}, "rollout": {"max_staleness": 1}}, "max_staleness"),
        ({"policy": "causal"}, r'\[memory\] needs policy = "memory"'),
        ({"tools": ["calculator"]}, "`tools` does not work"),
        ({"rewards": ["f1"]}, "use `recall`"),
        ({"rollout": {"max_turns": 1}}, "some tasks take 2 turns"),
        ({"epochs": 2}, "either `steps` or `epochs`"),
        ({"model": "builtins:dict"}, "must return a transformers model and its tokenizer"),
    ],
)
def test_refusals(settings, tmp_path, changes, words):
    with pytest.raises(BadInput, match=words):
        sapwood.train(**settings(**changes))
    assert not (tmp_path / "run").exists()


def test_a_phase_that_never_comes_is_reported(settings):
    run = sapwood.train(**settings(steps=1, memory={"unfreeze": {"all": 1}}))
    assert any(
        "unfreeze.all has no effect" in one["message"] for one in runs.lines(run.path, "warnings.jsonl")
    )


def test_the_bundled_recipe_is_checked_trained_evaluated_and_verified(tmp_path, capsys):
    rows = "".join(json.dumps(row) + "\n" for row in memory.quizzes(2, 3, 0.3, 8, "test"))
    (tmp_path / "rows.jsonl").write_text(rows)
    words = [f"out={tmp_path / 'run'}", "data.eval_limit=2", "rollout.prompts=4"]
    for stage in range(len(read_recipe("memory").stages)):
        words += [f"stages.{stage}.epochs=1", f"stages.{stage}.data.train={tmp_path / 'rows.jsonl'}"]
    assert runs.command("check", "memory", *words) == 0
    assert "written to memory" in "".join(capsys.readouterr())
    for command in (["train", "memory", *words], ["eval", tmp_path / "run"], ["verify", tmp_path / "run"]):
        assert runs.command(*command) == 0


@pytest.mark.parametrize("between", [2, 8])
def test_the_held_out_questions_are_as_far_from_their_facts_as_they_say(between):
    tasks = read_tasks(read_recipe("memory").each_stage()[-1])
    corrected = 0
    for task in tasks.held_out[f"after_{between}"]:
        *told, asked = [task.columns, *task.columns["interactions"]]
        thing = asked["query"].split()[-1].rstrip("?")
        places = [at for at, one in enumerate(told) if f" {thing} " in one["query"]]
        assert len(told) - 1 - places[-1] == between and told[places[-1]]["query"].endswith(
            f"{asked['answer']}."
        )
        corrected += len(places) > 1
    assert corrected > 50 and len(set(memory.PLACES)) >= 50 and not tasks.warnings


def test_the_babi_example_reads_a_story(tmp_path):
    story = "1 Mary went to the garden.\n2 John left.\n3 Where is Mary? \tgarden\t1\n"
    (tmp_path / "qa1.txt").write_text(story * 2)
    stories = runpy.run_path(str(Path(__file__).parents[3] / "examples/babi.py"))["stories"]
    later = [{"query": "John left."}, {"query": "Where is Mary?", "answer": "the garden"}]
    assert stories(tmp_path / "qa1.txt") == [{"query": "Mary went to the garden.", "interactions": later}] * 2


def test_the_remember_example_holds_out_its_words_and_trains_only_the_memory(
    models, tmp_path, monkeypatch, updates
):
    example = Path(__file__).parents[3] / "examples/remember"
    words = ["Z" + "".join(letters) for letters in product("abcdefg", repeat=3)]
    (tmp_path / "corpus.jsonl").write_text(json.dumps({"text": " ".join(f"in {word}" for word in words)}))
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(example / "prepare.py"))["main"](tmp_path / "corpus.jsonl")
    used = [
        set(re.findall(r"Z\w+", (tmp_path / f"remember_{split}.jsonl").read_text()))
        for split in ("train", "validation", "test")
    ]
    assert all(used) and sum(map(len, used)) == len(set.union(*used))
    for row in runs.lines(tmp_path, "remember_test.jsonl"):
        *told, asked = [row, *row["interactions"]]
        assert set(re.findall(r"Z\w+", str(asked))) == set(re.findall(r"Z\w+", told[-5]["query"]))
    shutil.copy(example / "recipe.toml", tmp_path)
    sapwood.train("recipe.toml", model=models(), steps=2, data={"eval_limit": 2})
    assert {name.split(".")[1] for name in updates[-1]["changed"]} == {"write", "read"}
