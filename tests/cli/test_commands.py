import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file

import sapwood
from sapwood.config.reading import read_recipe
from sapwood.recipes import bundled
from sapwood.runs.folder import RunFolder
from sapwood.viewer.reader import open_runs
from support import tiny
from support.runs import command, contents, exported, lines, summary, write_recipe


@pytest.fixture(scope="module")
def trained(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    shutil.copytree(models(), folder / "base")
    (folder / "more.jsonl").write_text('"more 1"\n"more 2"\n')
    words = ["lora.rank=4", "checkpoint.every=1", "checkpoint.keep=4", "eval.every=1", "optimizer.lr=0.1"]
    assert (
        command("train", write_recipe(folder, "base"), *words, f"data.extra_eval.more={folder}/more.jsonl")
        == 0
    )
    return folder


@pytest.fixture
def here(trained, tmp_path, monkeypatch):
    """A copy of that run, and of all that it was made from."""
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    recipe = tmp_path / "run/recipe.toml"
    recipe.write_text(recipe.read_text().replace(str(trained), str(tmp_path)))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_eval_repeats_the_runs_own_scores_task_by_task(here, capsys):
    before, scores = (
        contents(here),
        {(line["set"], line["step"]): line for line in lines("run", "evals.jsonl")},
    )
    best = summary("run")["best_step"]
    cases = [(["run"], 4), (["run", "--checkpoint", "2"], 2), (["run", "--checkpoint", "best"], best)]
    for words, step in [*cases, (["run/recipe.toml"], 0)]:
        assert command("eval", *words, "--json") == 0
        result = json.loads(capsys.readouterr().out)
        assert result["step"] == (step or None)
        for name, found in {"held_out": result, "more": result["extra_eval"]["more"]}.items():
            assert all(found[key] == scores[name, step][key] for key in ("rewards", "low", "high", "length"))
    assert scores["held_out", 0]["rewards"] != scores["held_out", 4]["rewards"]
    assert contents(here) == before
    shutil.rmtree("run/checkpoints")
    assert command("eval", "run") == 0
    assert f"held_out: {summary('run')['eval']['after']:.3f} (95% interval" in capsys.readouterr().out


def test_eval_says_when_it_is_not_what_the_run_used(here, models, capsys):
    assert command("eval", "run", "data.eval=more.jsonl", "data.eval_fraction=none") == 0
    assert "not what the run used: data: `held_out` changed" in capsys.readouterr().err
    assert command("eval", "run", f"model={models(seed=1)}") == 2
    assert "are not those of" in capsys.readouterr().err


def test_eval_keeps_its_episodes_for_the_viewer(here, capsys):
    before = contents(here / "run")
    assert command("eval", "run", "eval.samples=2", "eval.by=prompt", "--out", "kept") == 0
    out, err = capsys.readouterr()
    overview = open_runs([here / "kept"])[0].overview()
    assert (overview["status"], overview["problems"]) == ("finished", [])
    assert [(file["step"], file["set"]) for file in overview["files"]] == [(4, "held_out"), (4, "more")]
    rewards = [episode["reward"] for episode in lines("kept", "episodes/eval-000004-more.jsonl")]
    assert len(rewards) == 4 and f"more: {sum(rewards) / 4:.3f} (" in out
    assert f"  prompt = more 2: {sum(rewards[2:]) / 2:.3f} (1 task)" in out
    assert "Evaluating more: 2 tasks" in err and contents(here / "run") == before

    assert command("eval", "run", "--out", "kept") == 2 and "already exists" in capsys.readouterr().err
    for words in (["train", "recipe.toml", "out=kept"], ["verify", "kept"]):
        assert command(*words) == 2 and "holds an evaluation of run" in capsys.readouterr().err


def test_a_file_replaces_the_share_that_a_run_held_out(here, capsys):
    # Of the twelve rows of this file, the run trained on nine.
    assert command("eval", "run", "data.eval=tasks.jsonl", "--json") == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["count"] == 12
    assert "also occurs in training (9 of 12)" in err and "`train` changed" not in err
    assert read_recipe("recipe.toml", ["data.eval=more.jsonl"]).data.eval == str(here / "more.jsonl")


@pytest.mark.parametrize("data", [{"eval_fraction": 0}, {"eval_fraction": 0.5}])
def test_a_file_replaces_a_stages_own_share_even_if_that_was_none(here, capsys, data):
    run = sapwood.train("recipe.toml", out="staged", steps=None, stages=[{"steps": 1, "data": data}])
    assert command("eval", run.path, "data.eval=more.jsonl", "--json") == 0
    assert json.loads(capsys.readouterr().out)["count"] == 2


def test_a_run_from_python_is_evaluated_once_its_objects_are_named(settings_for, here, capsys):
    run = sapwood.train(**settings_for(steps=1, out=here / "from_python"))
    assert command("eval", run.path) == 2
    assert "took its data and rewards from Python objects" in capsys.readouterr().err
    (here / "new.jsonl").write_text('"new 1"\n"new 2"\n"new 3"\n')
    named = ["data.train=tasks.jsonl", "data.eval=new.jsonl", 'rewards={"mine.py:letters"=1}']
    assert command("eval", run.path, *named, "--json") == 0
    assert json.loads(capsys.readouterr().out)["mean"] == run.summary["eval"]["after"]
    assert command("verify", run.path) == 0
    assert "data: not checked" in capsys.readouterr().out


def test_export_writes_any_checkpoint_merged_or_as_an_adapter(here):
    assert command("export", "run", "last") == command("export", "run", "second", "--checkpoint", "2") == 0
    assert command("export", "run", "adapter", "--checkpoint", "2", "--adapter") == 0
    last = load_file("last/model.safetensors")
    assert all(torch.equal(weight, last[name]) for name, weight in exported("run").items())
    adapted = peft.PeftModel.from_pretrained(tiny.plain_model("base"), "adapter")
    policies = {"adapter": adapted, **{name: tiny.plain_model(name) for name in ("second", "last")}}
    logits = {name: policy(torch.arange(9)[None]).logits for name, policy in policies.items()}
    torch.testing.assert_close(logits["adapter"], logits["second"], atol=1e-4, rtol=0)
    assert not torch.allclose(logits["second"], logits["last"], atol=1e-2)
    assert "2 steps of `grpo`" in Path("second/README.md").read_text()


def replace(path, old, new):
    content = Path(path).read_bytes()
    assert old.encode() in content
    Path(path).write_bytes(content.replace(old.encode(), new.encode(), 1))


def drop_line(path, index):
    kept = Path(path).read_text().splitlines(keepends=True)
    del kept[index]
    Path(path).write_text("".join(kept))


@pytest.mark.parametrize(
    ("tamper", "expected"),
    [
        (lambda: replace("base/config.json", "1024", "2048"), "model: DIFFERS\n  the files of"),
        (lambda: replace("more.jsonl", "1", "3"), "data: DIFFERS\n  `more` changed"),
        (lambda: Path("tasks.jsonl").unlink(), "tasks.jsonl: no such file"),
        (lambda: replace("mine.py", "6", "7"), "rewards: DIFFERS\n  `letters` changed"),
        (lambda: replace("run/recipe.toml", "lr = 0.1", "lr = 0.2"), "lr was 0.1 and is now 0.2"),
        (lambda: drop_line("run/metrics.jsonl", 1), "metrics.jsonl does not hold steps 1 to 4"),
        (lambda: drop_line("run/evals.jsonl", 0), "eval.before in summary.json"),
        (lambda: drop_line("run/episodes/train-000003.jsonl", 0), "train-000003.jsonl does not agree"),
        (lambda: drop_line("run/ledger.jsonl", 1), "reservation 1 was never settled"),
        (lambda: drop_line("run/ledger.jsonl", -1), "but summary.json says otherwise"),
        (lambda: replace("run/ledger.jsonl", "{", "["), "ledger.jsonl line 1: damaged"),
        (lambda: os.truncate("run/model/model.safetensors", 9), "model/model.safetensors has changed"),
        (lambda: Path("run/model/extra.py").touch(), "model/extra.py was added"),
        (lambda: Path("run/model/tokenizer.json").unlink(), "model/tokenizer.json is missing"),
        (
            lambda: os.truncate("run/checkpoints/step-000002/weights-0000.safetensors", 9),
            "step-000002/weights-0000.safetensors has changed",
        ),
    ],
)
def test_verify_names_what_differs_and_nothing_else(here, capsys, tamper, expected):
    assert command("verify", "run") == 0
    assert capsys.readouterr().out.count(": ok") == 9
    tamper()
    assert command("verify", "run") == 1
    said = capsys.readouterr().out
    assert expected in said and said.count("DIFFERS") == 1


def test_verify_waits_for_a_run_to_stop(here, capsys):
    folder = RunFolder(here / "run")
    folder.lock()
    assert command("verify", "run") == 2 and "still being trained" in capsys.readouterr().err
    folder.unlock()


def test_the_manifest_records_versions_and_the_users_commit(here):
    def git(*words):
        settings = ["-c", "user.name=a", "-c", "user.email=a@example.invalid", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", *settings, *words], text=True).strip()

    git("init", "-q"), git("add", "mine.py"), git("commit", "-qm", "A reward")
    replace("mine.py", "6", "7")
    assert command("train", "recipe.toml", "out=second", "steps=1") == 0
    manifest = json.loads(Path("second/manifest.json").read_text())
    assert manifest["git"] == {"commit": git("rev-parse", "HEAD"), "dirty": True}
    assert torch.__version__.startswith(manifest["versions"]["torch"])


def test_score_prints_a_line_for_each_row_in_order(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text("def brief(completion):\n    print('noise')\n    return 1 / len(completion)\n")
    Path("only.toml").write_text('[rewards]\nexact = 1.0\n"mine.py:brief" = 0.5\n')
    completions = ["Oslo", "", [{"role": "assistant", "content": "Paris"}], *("x" * n for n in range(1, 50))]
    rows = [{"question": "Where?", "answer": "Oslo", "completion": one} for one in completions]
    Path("rows.json").write_text(json.dumps(rows))
    assert command("score", "only.toml", "rows.json") == 0
    out, err = capsys.readouterr()
    results = list(map(json.loads, out.splitlines()))
    assert results[:3] == [
        {"reward": 1.125, "parts": {"exact": 1.0, "brief": 0.25}},
        {"reward": None, "parts": {"exact": 0.0, "brief": None}},
        {"reward": 0.1, "parts": {"exact": 0.0, "brief": 0.2}},
    ]
    assert [result["reward"] for result in results[3:]] == [0.5 / n for n in range(1, 50)]
    assert "unscored: ZeroDivisionError" in err

    Path("rows.jsonl").write_text(json.dumps(rows[0]) + '\n{"answer": "Oslo"}\n')
    assert command("score", "only.toml", "rows.jsonl") == 2
    out, err = capsys.readouterr()
    assert not out and "rows.jsonl line 2: no `completion`" in err


def test_score_counts_the_tokens_that_it_is_given_and_says_when_it_estimates(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("only.toml").write_text("[rewards]\nlength = { max_tokens = 10 }\n")
    Path("rows.csv").write_text('completion,completion_ids\nfour,"[5, 6, 7]"\nfive!,\nsixteen,\n')
    assert command("score", "only.toml", "rows.csv") == 0
    out, err = capsys.readouterr()
    assert [json.loads(line)["reward"] for line in out.splitlines()] == [-0.3, -0.2, -0.2]
    assert err.count("one for every 4 bytes") == 1
    Path("rows.csv").write_text("completion,completion_ids\nfour,[0.5]\n")
    assert command("score", "only.toml", "rows.csv") == 2
    assert "rows.csv line 2: `completion_ids` must be" in capsys.readouterr().err


@pytest.mark.parametrize("name", bundled())
def test_init_copies_a_recipe_that_stands_alone_and_overwrites_nothing(tmp_path, monkeypatch, capsys, name):
    monkeypatch.chdir(tmp_path)
    assert command("init") == 0 and name in capsys.readouterr().out
    assert command("init", name) == 0
    recipe = read_recipe(f"{name}.toml")
    for reference in map(str, [recipe.data.train, recipe.env, *recipe.rewards, *recipe.tools]):
        if ".py:" in reference:
            assert Path(reference.rpartition(":")[0]) in list(tmp_path.iterdir())
    Path(f"{name}.toml").write_text("edited")
    assert command("init", name) == command("init", f"{name}s") == 2
    assert Path(f"{name}.toml").read_text() == "edited"


def without(modules, *words, **options):
    """Runs the command in a new process, in which those modules cannot be imported."""
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({modules})); from sapwood.cli.main import main; main()"
    )
    return subprocess.run([sys.executable, "-c", program, *words], capture_output=True, text=True, **options)


def test_help_score_and_a_misspelt_key_need_no_torch(here):
    Path("rows.jsonl").write_text('{"completion": "abc"}\n')
    heavy = ["torch", "transformers", "openenv"]
    assert "verify" in without([*heavy, "numpy", "pydantic"], "--help").stdout
    assert json.loads(without(heavy, "score", "recipe.toml", "rows.jsonl").stdout)["reward"] == 0.5
    assert without(heavy, "train", "recipe.toml", "out=new", "data.prompt=question").returncode == 2


def test_training_needs_no_compiler_and_no_extra(here):
    extras = ["flash_attn", "vllm", "sglang", "ray", "triton", "datasets", "trl", "tensorboard", "wandb"]
    extras.append("openenv")
    done = without(extras, "train", "recipe.toml", "out=new", "steps=1", env={**os.environ, "PATH": ""})
    assert done.returncode == 0, done.stderr
    assert lines("new")[0]["optimizer_steps"] == 1
