"""The ledger and the judge, through whole runs."""

import json
import logging

import pytest

import sapwood
from sapwood.trainer.inputs import StageInputs
from support.judge_server import JudgeServer, Reply
from support.runs import checkpoints, command, contents, episodes, letters, lines, write_recipe


def by_length(request):
    return Reply(f"Fine.\nSCORE-{{tag}}: {len(request['messages'][1]['content']) % 11}")


def judge(server, **options):
    prices = {"input_price": 1, "output_price": 5, "max_tokens": 30, "max_attempt_bytes": 100, "retries": 0}
    return {"judge": {"url": server.url, "model": "m", "rubric": "Grade it.", **prices, **options}}


def highest_commitment(run, unit):
    """The most that was ever spent and reserved at once."""
    spent, held, highest = 0, {}, 0
    for line in lines(run, "ledger.jsonl"):
        if line["event"] == "reserve":
            held[line["id"]] = line["cost"].get(unit, 0)
        else:
            held.pop(line.get("id"), None)
            spent += line["cost"].get(unit, 0)
        highest = max(highest, spent + sum(held.values()))
    return highest


@pytest.mark.parametrize(
    ("unit", "cap", "staleness"),
    [
        ("sampled_tokens", 150, 0),
        ("sampled_tokens", 150, 2),
        ("judge_requests", 25, 0),
        ("judge_requests", 35, 1),
        ("judge_tokens", 6000, 0),
        ("dollars", 0.008, 0),
    ],
)
def test_a_cap_holds_across_resumes_and_leaves_room_for_the_last_evaluation(
    settings_for, unit, cap, staleness
):
    with JudgeServer(by_length) as server:
        rewards = [letters] if unit == "sampled_tokens" else judge(server)
        settings, steps = settings_for(steps=50, rewards=rewards, rollout={"max_staleness": staleness}), 0
        for limit in (cap, 1.5 * cap if unit == "dollars" else 2 * cap):
            run = sapwood.train(**settings, budget={unit: limit})
            assert run.status == "budget" and f"budget.{unit}" in run.summary["reason"]
            assert steps < (steps := run.summary["steps"]) == checkpoints(run.path)[-1]
            assert run.summary["eval"]["after"] is not None
            assert json.loads((run.path / "manifest.json").read_text())["export_step"] == steps
            assert limit / 3 < run.summary["spent"][unit] <= highest_commitment(run.path, unit) <= limit
            before = contents(run.path)
            assert sapwood.train(**settings, budget={unit: limit}).status == "budget"
            assert contents(run.path) == before
        assert len(server.requests) <= run.summary["spent"].get("judge_requests", 0)
    assert command("verify", run.path) == 0


def test_minutes_add_up_across_resumes_and_stop_the_run_in_time(settings_for, monkeypatch):
    class Time:
        """Only the reward moves this clock, so the machine's speed does not matter."""

        seconds = 0.0

        @classmethod
        def monotonic(cls):
            return cls.seconds

    def slow(completion):
        Time.seconds += 0.1
        return letters(completion)

    for module in ("stopping", "trainer"):
        monkeypatch.setattr(f"sapwood.trainer.{module}.time", Time)
    steps = 0
    for minutes in (0.1, 0.15):
        run = sapwood.train(**settings_for(steps=50, rewards=[slow], budget={"minutes": minutes}))
        assert run.status == "budget" and steps < (steps := run.summary["steps"])
        assert run.summary["spent"]["minutes"] == pytest.approx(Time.seconds / 60)
        assert minutes - 0.06 < run.summary["spent"]["minutes"] <= minutes


def test_a_budget_too_small_for_one_step_still_ends_well(models, tmp_path, capsys):
    assert command("train", write_recipe(tmp_path, models()), "budget.sampled_tokens=5") == 0
    said = capsys.readouterr().err
    assert "Stopped at a cap" in said and "after 0 steps" in said and "last evaluation did not fit" in said
    assert command("verify", tmp_path / "run") == 0
    assert command("train", tmp_path / "recipe.toml") == 0 and len(lines(tmp_path / "run")) == 4


def test_a_reservation_that_is_still_open_at_the_end_fails_the_run(settings_for, monkeypatch, tmp_path):
    set_step = StageInputs.set_step

    def leak(inputs, step):
        inputs.ledger.try_reserve("a leak", {"dollars": 1})
        set_step(inputs, step)

    monkeypatch.setattr(StageInputs, "set_step", leak)
    with pytest.raises(sapwood.RunFailed, match="reservations still open"):
        sapwood.train(**settings_for(steps=1))
    assert json.loads((tmp_path / "run/summary.json").read_text())["status"] == "failed"


def test_a_judge_that_fails_now_and_then_is_metered_and_never_counts_as_good(settings_for):
    replies = [by_length] * 3 + [Reply(status=429), Reply(status=500), Reply(""), Reply("Ten."), by_length]
    with JudgeServer(*replies) as server:
        run = sapwood.train(**settings_for(rewards=judge(server), steps=2))
    unscored = [episode for episode in episodes(run.path) if episode["reward"] is None]
    assert len(unscored) == 4 and not any(episode["trained"] for episode in unscored)
    assert run.summary["spent"]["judge_requests"] == len(server.requests)
    assert run.summary["spent"]["optimizer_steps"] == 2
    assert run.summary["spent"]["forward_passes"] > sum(line["update_passes"] for line in lines(run.path))
    assert json.loads((run.path / "manifest.json").read_text())["judges"][0]["model"] == "m"


def test_the_references_of_evaluation_never_reach_a_training_scorer(settings_for):
    seen = []

    def spy(completions, **everything):
        seen.append(repr(everything))
        return [letters(completion) for completion in completions]

    data = {
        "train": [{"prompt": "a", "answer": "open"}],
        "eval": [{"prompt": "b", "answer": "sealed", "own": 1}],
    }
    with JudgeServer(by_length) as training, JudgeServer(by_length) as grading:
        rewards, evaluation = {spy: 1, **judge(training)}, {"every": 1, "rewards": judge(grading)}
        sapwood.train(**settings_for(steps=2, data=data, rewards=rewards, eval=evaluation))
    for heard in (str(seen), str(training.requests)):
        assert "open" in heard and "sealed" not in heard and "'own'" not in heard
    assert "sealed" in str(grading.requests)


@pytest.mark.parametrize("where", ["key", "url"])
def test_no_secret_reaches_a_file_the_terminal_or_a_log(models, tmp_path, monkeypatch, capfd, caplog, where):
    def echo(request):
        return Reply(status=401, body=f"refused: {request['authorization']} at {request['path']}")

    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("JUDGE_KEY", "hunter2-in-key")
    (tmp_path / "env.py").write_text(
        "import sapwood\nclass One(sapwood.Env):\n    def __init__(self, **options): pass\n"
        "    def step(self, action): return sapwood.Step(done=True)\n"
    )
    run, words = tmp_path / "run", ["train", write_recipe(tmp_path, models()), f"env={tmp_path}/env.py:One"]
    with JudgeServer(*[by_length] * 4, echo, *[by_length] * 17, echo) as server:
        url = server.url.replace("//", "//me:hunter2-in-url@") + "?token=hunter2-in-query"
        secrets = ["rewards.judge.key_env=JUDGE_KEY", f"rewards.judge.url={server.url}"]
        secrets = secrets if where == "key" else [f"rewards.judge.url={url}"]
        secrets += ["env_options.accessToken=hunter2-in-option", "env_options.headers.Authorization=hunter2"]
        words += ["rewards.judge.model=m", "rewards.judge.rubric=Grade", *secrets]
        assert command(*words, "steps=1") == command("eval", run, *secrets) == 0
        assert command(*words, "steps=9") == 1
        assert "hunter2" in str(server.requests)
    assert command("eval", run) == 2
    monkeypatch.delenv("JUDGE_KEY")
    assert command("verify", run) == command("view", run, "--out", tmp_path / "page.html") == 0
    output = "".join(capfd.readouterr())
    assert "keeps no secrets, so give" in output and "401" in output
    texts = {"terminal": output, "log": caplog.text, "page": (tmp_path / "page.html").read_text()}
    texts |= {path: content.decode(errors="replace") for path, content in contents(run).items()}
    assert [name for name, text in texts.items() if "hunter2" in text] == []
