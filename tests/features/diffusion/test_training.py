"""Whole runs of a diffusion policy."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import sapwood
from sapwood.config.reading import read_recipe
from sapwood.engines.base import Request
from sapwood.engines.decoding import SequenceState
from sapwood.features.diffusion.actor import DiffusionConversation
from sapwood.policies.base import make_spec
from sapwood.recipes import diffusion
from sapwood.trainer.task_sets import read_tasks
from support import masked, runs, scoring

ROOT = Path(__file__).parents[3]
ROWS = [{"prompt": f"task {n}", "answer": "a b c"} for n in range(8)]
WRITTEN = {"train": ROWS, "eval": [{"prompt": "new 1", "answer": "a b c"}]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return masked.save_model(tmp_path_factory.mktemp("masked"))


@pytest.fixture
def settings_for(folder, tmp_path):
    return lambda **changes: masked.settings(folder, tmp_path / "run", **changes)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"diffusion": {"scored_steps": 1}, "algorithm": {"name": "gspo", "kl": 0.01, "entropy": 0.001}},
        {"diffusion": {"likelihood": "one_pass"}, "algorithm": {"name": "dapo", "epochs": 2}},
        {"diffusion": {"order": "confidence"}, "algorithm": {"name": "cispo", "advantage": "rank"}},
        {
            "lora": {"rank": 4},
            "optimizer": {"name": "muon", "lr": 5e-2},
            "update": {"activation_checkpointing": True},
        },
        {"rollout": {"max_staleness": 1}, "algorithm": {"name": "dr_grpo"}},
    ],
    ids=["exact", "subsampled", "one_pass", "confidence", "lora", "ahead"],
)
def test_the_reward_rises_and_the_export_is_a_masked_model(settings_for, changes):
    settings = settings_for(steps=20, **changes)
    settings["rollout"]["group_size"] = 8
    run = sapwood.train(**settings)
    lines = runs.lines(run.path)
    assert sum(line["reward"] for line in lines[-3:]) > sum(line["reward"] for line in lines[:3]) + 0.3
    is_estimate = changes.get("diffusion", {}).get("likelihood") == "one_pass"
    gap = next(line["logprob_gap"] for line in lines if line["optimizer_steps"])
    assert gap is None if is_estimate else gap < 1e-4
    assert masked.plain_model(run.model_path).config.model_type == "modernbert"
    assert runs.command("verify", run.path) == 0


def test_a_warm_start_learns_reply_and_padding_and_the_export_generates_it(settings_for):
    stages = [{"steps": 80, "algorithm": {"name": "sft"}, "rollout": {"prompts": 8}}, {"steps": 1}]
    run = sapwood.train(**settings_for(stages=stages, data=WRITTEN, rewards=["exact"]))
    assert run.summary["stages"][0]["eval"]["after"] == 1
    (turn,) = runs.episodes(run.path)[0]["turns"]
    assert turn["decisions"] == [2, 3, 6, 0, 0, 0] and runs.lines(run.path)[0]["length"] == 4
    model = sapwood.DiffusionModel(run.path, device="cpu")
    prompts = ["task 1", [{"role": "user", "content": "task 1"}], {"prompt": "task 1"}]
    assert [model.generate(prompt) for prompt in prompts] == ["a b c"] * 3
    hot = [model.generate("task 1", temperature=5, seed=seed) for seed in (0, 0, 1)]
    assert hot[0] == hot[1] != hot[2]
    with pytest.raises(sapwood.BadInput, match="too long"):
        model.generate("a " * 100)
    with pytest.raises(sapwood.BadInput, match="not the settings of a diffusion policy"):
        sapwood.DiffusionModel(run.path / "episodes")


@pytest.mark.parametrize("name", ["dpo", "sft"])
def test_sampled_replies_can_be_paired_or_screened(settings_for, name):
    algorithm = {"name": name} | ({"min_reward": 0.1} if name == "sft" else {})
    lines = runs.lines(sapwood.train(**settings_for(algorithm=algorithm, steps=2)).path)
    assert all(line["optimizer_steps"] == 1 and line["logprob_gap"] is None for line in lines)


def test_a_reply_ends_at_its_first_end_token_also_for_later_turns_and_rewards(settings_for):
    class Twice:
        def reset(self, task):
            pass

        def step(self, action):
            return sapwood.Step("b")

    def tokens(completion, completion_ids):
        return len(completion_ids)

    rollout = {"max_turns": 2, "group_size": 32}
    run = sapwood.train(**settings_for(env=Twice, rewards=[tokens], rollout=rollout, steps=1))
    played = [one for one in runs.episodes(run.path) if 0 in one["turns"][0]["decisions"][:-1]]
    assert played and runs.lines(run.path)[0]["logprob_gap"] < 1e-4
    for one in played:
        ends = [[*turn["decisions"], 0].index(0) for turn in one["turns"]]
        assert one["reward"] == sum(min(end + 1, 6) for end in ends)
        assert len(one["turns"][0]["action"]["content"].split()) <= ends[0]


def test_a_reply_ends_at_an_environments_stop_string(settings_for, monkeypatch):
    monkeypatch.setattr(
        DiffusionConversation, "stop_strings", property(lambda _: ("d",), lambda *_: None), raising=False
    )
    run = sapwood.train(**settings_for(steps=1, rollout={"group_size": 64}))
    cut = [one for one in runs.episodes(run.path) if "d" in one["turns"][0]["action"]["content"].split()]
    assert cut and all(one["turns"][0]["action"]["content"].partition("d")[2] == "" for one in cut)


def test_an_export_samples_as_the_stage_of_its_checkpoint_did(settings_for, tmp_path):
    stages = [{"steps": 1, "diffusion": {"order": "confidence"}, "rollout": {"max_tokens": 9}}, {"steps": 1}]
    run = sapwood.train(**settings_for(stages=stages, diffusion={}))
    assert runs.command("export", run.path, tmp_path / "first", "--checkpoint", 1) == 0
    settings = json.loads((tmp_path / "first/diffusion.json").read_text())
    assert (settings["diffusion"]["order"], settings["rollout"]["max_tokens"]) == ("confidence", 9)


def test_a_resumed_run_equals_an_unbroken_one(settings_for, tmp_path):
    stages = [{"steps": 2, "algorithm": {"name": "sft"}}, {"steps": 3, "diffusion": {"scored_steps": 2}}]
    settings = settings_for(stages=stages, data=WRITTEN, algorithm={"kl": 0.1})
    whole = sapwood.train(**settings | {"out": tmp_path / "whole"})
    for step in (1, 3):
        runs.interrupt_after(step, settings)
    runs.assert_same_run(sapwood.train(**settings).path, whole.path)
    with pytest.raises(sapwood.BadInput, match="diffusion: order was random and is now confidence"):
        sapwood.train(**settings | {"diffusion": settings["diffusion"] | {"order": "confidence"}})


def test_a_models_own_code_runs_only_when_allowed(settings_for, tmp_path, monkeypatch):
    monkeypatch.setenv("CODE_RAN", str(ran := tmp_path / "ran"))
    rows = {"train": ["task", "task 1", "task 1 2"], "eval": ["new"]}
    settings = settings_for(model=masked.save_stand_in(tmp_path / "own"), data=rows, lora={"rank": 2})
    with pytest.raises(sapwood.BadInput, match=r"brings its own code.*diffusion\.trust_remote_code"):
        sapwood.train(**settings)
    assert not ran.exists()
    run = sapwood.train(**settings | {"diffusion": {"trust_remote_code": True}})
    assert ran.exists() and all(line["logprob_gap"] < 1e-4 for line in runs.lines(run.path))
    with pytest.raises(sapwood.BadInput, match="brings its own code"):
        sapwood.DiffusionModel(run.path)
    generated = sapwood.DiffusionModel(run.path, trust_remote_code=True).generate(
        "new", temperature=1, seed=0
    )
    assert generated.split() and set(generated.split()) <= set(masked.WORDS)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"diffusion": {"steps": 7}}, "each of the 7 must fill a token"),
        ({"diffusion": {"steps": 2, "block": 2}}, "2 steps cannot fill a reply of rollout.max_tokens = 6"),
        ({"diffusion": {"block": 4}}, "blocks of 4 tokens do not add up"),
        ({"diffusion": {"scored_steps": 9}}, "only 3 steps"),
        ({"diffusion": {"scored_steps": 1, "likelihood": "one_pass"}}, "no effect"),
        ({"algorithm": {"name": "ppo"}}, "does not work"),
        ({"rollout": {"stop": ["a"]}}, "`rollout.stop` does not work"),
        ({"policy": "causal"}, r"\[diffusion\] needs"),
        ({"policy": "causal", "diffusion": None}, 'try policy = "diffusion"'),
        ({"stages": [{"diffusion": {"trust_remote_code": True}}]}, "holds for the whole run"),
        ({"rewards": ["grounding"]}, "row 1: the row has no evidence"),
        (
            {
                "algorithm": {"name": "sft"},
                "data": {"train": [*ROWS, {"prompt": "task", "answer": "a " * 6}]},
            },
            "row 9: its reply takes 7 tokens",
        ),
    ],
)
def test_bad_input(settings_for, changes, message):
    with pytest.raises(sapwood.BadInput, match=message):
        sapwood.train(**settings_for(**changes))


def test_a_model_that_cannot_fill_masks_is_refused(settings_for, models, tmp_path):
    with pytest.raises(sapwood.BadInput, match="has no mask token"):
        sapwood.train(**settings_for(model=models()))
    folder = Path(masked.save_model(tmp_path / "causal", "bert"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"is_decoder": True}))
    with pytest.raises(sapwood.BadInput, match="never looks at later tokens"):
        sapwood.train(**settings_for(model=folder))


def test_the_recipe_reports_coverage_and_unsupported_claims(tmp_path, capsys):
    rows = tmp_path / "rows.jsonl"
    rows.write_text("".join(json.dumps(row) + "\n" for row in diffusion.graphs(40, "test")))
    small = [f"data.train={rows}", f"out={tmp_path / 'run'}", "stages.warm.steps=1", "stages.rl.steps=1"]
    small += ["stages.rl.rollout.prompts=1", "stages.warm.rollout.prompts=4"]
    small += ["stages.confident.steps=1", "stages.confident.rollout.prompts=1"]
    assert runs.command("train", "diffusion", *small) == 0
    assert runs.command("eval", tmp_path / "run") == 0
    printed = capsys.readouterr()
    assert all(f"grounding/{part}:" in text for part in ("coverage", "unsupported") for text in printed)
    assert isinstance(
        sapwood.DiffusionModel(tmp_path / "run").generate({"triples": [["Ada", "plays", "oboe"]]}), str
    )


def test_no_held_out_graph_is_trained_on_and_the_reward_finds_what_a_reference_adds():
    tasks = read_tasks(read_recipe("diffusion"))
    held_out = tasks.held_out["held_out"]
    assert not tasks.warnings and len(held_out) == 200
    with scoring.scoring({"grounding": 1}) as score:
        for (one,) in score(*([scoring.attempt(task.columns["reference"], task)] for task in held_out)):
            extra = one.reply.count(".") - len(one.task.columns["triples"])
            assert one.parts["grounding/claims"] == extra and one.parts["grounding/coverage"] == 1, one.reply


def test_the_example_that_takes_the_e2e_part_of_dart(tmp_path):
    texts = [{"source": source, "text": source} for source in ("e2e", "other")]
    (tmp_path / "dart.json").write_text(json.dumps([{"tripleset": [["a", "b", "c"]], "annotations": texts}]))
    command = [sys.executable, ROOT / "examples/dart_e2e.py", tmp_path / "dart.json"]
    row = json.loads(subprocess.run(command, capture_output=True, check=True, timeout=60).stdout)
    assert row == {"prompt": "a | b: c", "triples": [["a", "b", "c"]], "reference": "e2e"}


def test_the_e2e_recipe_trains_and_exports_with_one_token_in_each_pass(tmp_path):
    rows = [{"prompt": f"a | b: {c}", "triples": [["a", "b", c]], "reference": f"a b {c}"} for c in "cd"]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    own = [f"model={masked.save_model(tmp_path / 'model')}", f"data.train={tmp_path}/rows.jsonl"]
    own += [f"stages.{n}.{key}" for n in range(3) for key in ("steps=1", "rollout.prompts=1")]
    assert runs.command("train", ROOT / "examples/dart.toml", f"out={tmp_path}/run", *own) == 0
    assert [line["stage"] for line in runs.lines(tmp_path / "run")] == [0, 1, 2]
    assert runs.command("export", tmp_path / "run", tmp_path / "export", "diffusion.steps=40") == 0
    assert json.loads((tmp_path / "export/diffusion.json").read_text())["diffusion"]["steps"] == 40


def test_an_evaluation_in_the_same_batch_does_not_change_a_rollouts_estimate(settings_for):
    spec = make_spec(read_recipe(None, **settings_for(diffusion={"likelihood": "one_pass"})))
    engine = spec.sampler(spec.load(), overlap=False).engine

    def last_estimate(*temperatures):
        requests = [Request(np.array([5, 6]), spec.actors.max_turn_tokens, one, 0) for one in temperatures]
        sequences = [SequenceState(request, str) for request in requests]
        engine.waiting.extend(sequences)
        while engine.busy:
            engine.step(0)
        return sequences[-1].payload["estimate"]

    assert last_estimate(0.3, 1.0) == pytest.approx(last_estimate(1.0), abs=1e-4)
