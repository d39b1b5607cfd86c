"""What a run reports as evidence: samples, scores by value, repeated rows, and the parts of a reward."""

import json
import re
from statistics import fmean

import pytest
import torch

import sapwood
from sapwood.episode import Episode, Task
from sapwood.rewards.scorer import Scorer
from sapwood.runs import terminal
from sapwood.runs.ledger import Ledger
from sapwood.sandbox import SandboxConfig
from support import bandit, masked, remembering, tiny
from support.runs import exported, letters, lines, summary

ROWS = [{"prompt": f"new {n}", "kind": "ab"[n % 2]} for n in range(4)]


def even(completion):
    return sum(completion.encode()) % 2 == 0


def evaluated(run, step=0):
    return lines(run, f"episodes/eval-{step:06d}-held_out.jsonl")


def test_samples_are_scored_booked_shown_and_repeat_whatever_the_seed(settings_for, tmp_path, capsys):
    settings = settings_for(steps=1, rewards=[even], data={"eval": ROWS}, eval={"samples": 3, "by": "kind"})
    run = sapwood.train(**settings).path
    (first, last), played = lines(run, "evals.jsonl"), evaluated(run)
    by_task = [[one["reward"] for one in played if one["group"] == task] for task in range(4)]
    assert (first["samples"], first["temperature"], first["count"], len(played)) == (3, 1, 4, 12)
    assert first["rewards"] == [fmean(rewards) for rewards in by_task] and set(first["rewards"]) - {0, 1}
    assert first["pass_at"]["3"] == fmean(map(any, by_task)) and list(first["pass_at"]) == ["1", "2", "3"]
    assert first["by"]["b"] == {"mean": pytest.approx(fmean(by_task[1] + by_task[3])), "count": 2}

    booked = [line for line in lines(run, "ledger.jsonl") if line["what"] == "evaluation"]
    worst, real = (line["cost"]["sampled_tokens"] for line in booked[:2])
    assert (len(booked), worst, real) == (4, 4 * 3 * 6, sum(one["length"] for one in played))
    said = capsys.readouterr().err
    assert f"  pass@3: {first['pass_at']['3']:.3f}\n" in said and "3 samples each at temperature 1" in said
    assert (
        f"  kind = b: {first['by']['b']['mean']:.3f} before, {last['by']['b']['mean']:.3f} after (2 tasks)"
        in said
    )
    assert "reward, sampled" in (run / "model/README.md").read_text()

    other = sapwood.train(**settings | {"out": tmp_path / "other", "seed": 5}).path
    assert evaluated(other) == played


def test_the_evaluation_has_its_own_temperature_and_leaves_training_alone(settings_for, models, tmp_path):
    run = sapwood.train(**settings_for(steps=1, eval={"samples": 2, "temperature": 0.4})).path
    turn = evaluated(run)[0]["turns"][0]
    prompt = tiny.tokenizer().apply_chat_template(turn["observation"], add_generation_prompt=True)[
        "input_ids"
    ]
    expected = tiny.plain_logprobs(tiny.plain_model(models()), prompt, turn["decisions"], temperature=0.4)
    assert turn["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)
    greedy = sapwood.train(**settings_for(steps=1, out=tmp_path / "greedy")).path
    torch.testing.assert_close(exported(run), exported(greedy), rtol=0, atol=0)


def test_room_is_kept_for_every_sample_of_the_last_evaluation(settings_for):
    # An evaluation may take 3 * 8 * 6 = 144 tokens, and a step 48.
    run = sapwood.train(**settings_for(steps=50, eval={"samples": 8}, budget={"sampled_tokens": 400}))
    assert (run.status, run.summary["steps"]) == ("budget", 2) and run.summary["eval"]["after"] is not None


def test_a_resume_may_change_the_sampling_and_then_compares_nothing(settings_for, capsys):
    sapwood.train(**settings_for(steps=1))
    assert sapwood.train(**settings_for(steps=2, eval={"by": "prompt"})).summary["eval"]["change"] is not None
    run = sapwood.train(**settings_for(steps=3, eval={"samples": 2}))
    said = capsys.readouterr().err
    assert run.summary["eval"]["change"] is None and "change: unknown" in said and "no pass@k" in said


@pytest.mark.parametrize("policy", ["control", "diffusion", "memory"])
def test_other_policies_sample_at_the_evaluations_temperature(models, tmp_path, policy):
    settings = {
        "control": lambda: {"recipe": "optimizer", "rollout": {"prompts": 2, "max_turns": 5}},
        "diffusion": lambda: masked.settings(masked.save_model(tmp_path / "masked"), None),
        "memory": lambda: remembering.settings(models(), None),
    }[policy]()
    settings |= {"steps": 1, "data": settings.get("data", {}) | {"eval_limit": 1}}

    def samples(name, **changes):
        played = evaluated(sapwood.train(**settings | {"out": tmp_path / name} | changes).path)
        return [json.dumps([one["turns"], one.get("trace")]) for one in played]

    own = samples("own", eval={"samples": 2, "temperature": 0.5})
    rollout = settings["rollout"] | {"temperature": 0.5}
    assert own == samples("as in training", eval={"samples": 2}, rollout=rollout) and len(set(own)) == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"eval": {"samples": 2, "temperature": 0}}, "all `samples` of a task are the same"),
        (
            {"eval": {"by": "knid"}, "data": {"eval": ROWS}},
            r"row 1, has a column `knid`.*did you mean `kind`",
        ),
        ({"eval": {"by": "prompt"}, "data": {"eval": [f"new {n}" for n in range(51)]}}, "has 51 values"),
        ({"eval": {"by": "prompt"}, "data": {"eval": ["long " * 30]}}, "over 100 characters"),
    ],
)
def test_bad_settings_are_refused_before_the_model_is_looked_for(settings_for, changes, message):
    with pytest.raises(sapwood.BadInput, match=message):
        sapwood.train(**settings_for(model="./no model", **changes))


def test_an_outside_policy_samples_but_has_only_the_rollouts_temperature(tmp_path):
    file = bandit.__file__
    settings = {"policy": f"{file}:BanditSpec", "env": f"{file}:Arms", "out": tmp_path / "run", "steps": 1}
    settings["optimizer"] = {"lr": 0.1}
    with pytest.raises(sapwood.BadInput, match=r"eval\.temperature: .* samples at rollout\.temperature"):
        sapwood.train(**settings, eval={"temperature": 0.5})
    first = lines(sapwood.train(**settings, eval={"samples": 8}).path, "evals.jsonl")[0]
    assert first["count"] == 64  # Each of the four arms is as likely as the others.
    assert first["pass_at"] == pytest.approx({str(k): 1 - 0.75**k for k in (1, 2, 4, 8)}, abs=0.08)


def test_a_kind_of_task_that_is_traded_for_another_is_warned_of(settings_for, capsys):
    def as_wanted(completion, kind):
        return (letters(completion) > 0.5) == (kind == "letters")

    rows = [{"prompt": f"new {n}", "kind": "letters" if n % 3 else "other"} for n in range(30)]
    evaluation = {"by": "kind", "rewards": [as_wanted]}
    run = sapwood.train(
        **settings_for(steps=12, rollout={"group_size": 8}, data={"eval": rows}, eval=evaluation)
    )
    (warning,) = [line for line in lines(run.path, "warnings.jsonl") if line["kind"] == "group_fell"]
    assert "for `other` (10 tasks)" in warning["message"] and warning["message"] in capsys.readouterr().err


class Silent:
    def reset(self, task):
        self.secret = 0

    def outcome(self):
        return self.secret


class Seeded(Silent):
    def reset(self, task):
        self.secret = task.seed % 5


@pytest.mark.parametrize(("env", "count"), [(None, 3), (Silent, 3), (Seeded, 8)])
def test_rows_are_one_task_if_only_their_id_differs_and_no_environment_varies_them(settings_for, env, count):
    rows = [{"id": n, "prompt": "same", "level": 1} for n in range(6)]
    rows += [{"id": 6, "prompt": "same", "level": 2}, {"id": 7, "prompt": "other", "level": 1}]
    run = sapwood.train(**settings_for(steps=1, env=env, data={"eval": rows}))
    first = lines(run.path, "evals.jsonl")[0]
    assert (first["count"], first["repeats"]) == (count, [[0, 1, 2, 3, 4, 5]] if count == 3 else [])


def test_the_range_of_a_sum_of_rewards():
    def range_of(rewards, *rows, **fields):
        scorer = Scorer(rewards, sandbox=SandboxConfig(), ledger=Ledger())
        tasks = [Task("row", "Q", row.get("answer"), row) for row in rows or [{"answer": "1"}]]
        return scorer.reward_range([Episode(task, (), **fields) for task in tasks])

    assert range_of({"f1": 2, "length": 0.5, "format": -0.25}) == (-0.75, 2)
    assert range_of({"exact": 1, "unit_tests": 3}, {"answer": "1"}, {"tests": "assert f()"}) == (0, 3)
    assert range_of({"f1": 1, letters: 0}) == (0, 1)
    assert range_of({"f1": 1, letters: 1}) is range_of({"f1": 1}, env_parts=["bonus"]) is None


def test_a_built_in_rewards_range_bounds_the_runs_intervals(settings_for):
    run = sapwood.train(**settings_for(steps=1, rewards={"length": {"max_tokens": 12, "weight": 2}}))
    # Every reply has 6 tokens, and so the reward -1, in the middle of -2 to 0.
    unseen = 3.8415 / 6.8415
    assert run.summary["eval"]["after_interval"] == pytest.approx([-1 - unseen, -1 + unseen], abs=1e-4)
    assert run.summary["eval"]["change_interval"] == pytest.approx([-2 * unseen, 2 * unseen], abs=1e-4)


def test_a_part_that_is_paid_only_when_earned_is_averaged_over_all_episodes(settings_for, capsys):
    class Hackable:
        def reset(self, task):
            self.number = int(task.prompt.split()[1])

        def outcome(self):
            return {"hack": 1.0} if self.number < Script.hackers else {"honest": 0.5}

    class Script(sapwood.Callback):
        hackers = 0

        def on_step_start(self, event):
            Script.hackers = {1: 1, 2: 7, 3: 0, 4: 2}[event.step]

    changes = {"env": Hackable, "rewards": [], "rollout": {"prompts": 8, "group_size": 2, "max_turns": 1}}
    sapwood.train(**settings_for(steps=2, callbacks=[Script()], **changes))
    run = sapwood.train(**settings_for(steps=4, callbacks=[Script()], **changes)).path
    assert [step["parts"]["hack"] for step in lines(run)] == [1 / 8, 7 / 8, 0, 2 / 8]
    assert all(sum(step["parts"].values()) == step["reward"] for step in lines(run))
    assert summary(run)["eval"]["after"] == pytest.approx(2 / 3)
    assert "  hack: 0.000 before, 0.333 after" in capsys.readouterr().err


@pytest.mark.parametrize("interactive", [False, True])
def test_a_long_evaluation_shows_its_progress(settings_for, monkeypatch, capsys, interactive):
    for name, value in {"TTY_COMPATIBLE": int(interactive), "TERM": "xterm", "COLUMNS": 200}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(terminal, "_REDRAW_SECONDS" if interactive else "_LOG_SECONDS", 0)
    sapwood.train(**settings_for(steps=1, rollout={"max_envs": 1}))
    said = capsys.readouterr().err
    assert {"0", "1", "2"} <= set(re.findall(r"Evaluating held_out: (\d) of 3 tasks done after 0:00", said))
    assert ("\x1b" in said) == interactive


@pytest.mark.parametrize(
    ("changes", "is_warned_of"),
    [
        ({"optimizer": {"lr": 1e-7}, "lora": {"rank": 2}}, True),
        ({"optimizer": {"lr": 1e-7}, "precision": "bfloat16"}, True),
        ({"optimizer": {"lr": 1e-3, "warmup_steps": 100_000}}, False),
        ({"optimizer": {"lr": 2e-4}, "lora": {"rank": 2}}, False),
    ],
)
def test_a_learning_rate_too_small_to_move_the_policy(settings_for, changes, is_warned_of):
    run = sapwood.train(**settings_for(data={"eval_fraction": 0}, **changes))
    kinds = [(line["step"], line["kind"]) for line in lines(run.path, "warnings.jsonl")]
    assert ((4, "lr_too_small") in kinds) == is_warned_of
