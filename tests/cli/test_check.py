import json
import re

import pytest

from sapwood.engines.decoding import SequenceState
from support.runs import command, contents, write_recipe

REWARDS = """
def good(completion, answer):
    return 10.0 * (completion == answer) + (sum(completion.encode()) % 7 / 7 if len(completion) < 8 else 0)

def contains(completion, answer):
    return float(answer in completion)

def brevity(completion):
    return 1 / (1 + len(completion))

def fragile(completion):
    return ord(completion[0])

def broken(completion):
    raise ConnectionError("the grader is down")
"""


@pytest.fixture
def check(models, tmp_path, monkeypatch, capsys):
    """Gives the exit status, and the findings by level."""
    monkeypatch.chdir(tmp_path)
    write_recipe(tmp_path, models())
    (tmp_path / "mine.py").write_text(REWARDS)
    rows = [{"prompt": f"Say {n} or {n + 1}.", "answer": str(n)} for n in range(160)]
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def run(reward, *overrides):
        before = contents(tmp_path)
        status = command("check", "recipe.toml", f'rewards={{"mine.py:{reward}"=1}}', *overrides)
        assert contents(tmp_path) == before
        _, *pieces = re.split(r"(?m)^(ok|warning|problem) +", capsys.readouterr().out)
        found = dict.fromkeys(("ok", "warning", "problem"), "")
        for level, text in zip(pieces[::2], pieces[1::2], strict=True):
            found[level] += text
        return status, found

    return run


def test_a_sound_recipe_passes_and_shows_what_is_trained(check):
    status, found = check("good")
    assert status == 0 and not found["problem"]
    for part in ("120 tasks and 40 held out", "Signal: 8 of 8", "learner agree", "Time: about", "Memory: a"):
        assert part in found["ok"]
    assert re.search(
        r"the reference gets 10\.\d+, an empty reply gets 0, a copy of the prompt gets 0", found["ok"]
    )
    assert re.search(r"(?s)user\nSay \d+ or \d+\.<\|end\|>\n<\|start\|>assistant\n«.+»", found["ok"])
    assert "replies are cut off. Raise rollout.max_tokens" in found["warning"]


@pytest.mark.parametrize(
    ("reward", "expected"),
    [
        ("contains", "The reference should beat a copy of the prompt"),
        ("contains", "Signal: 0 of 8 groups (0%)"),
        ("brevity", "The reference should beat an empty reply"),
        ("fragile", "Reward `fragile` fails on an empty reply at tasks.jsonl line"),
        ("broken", "the grader is down"),
    ],
)
def test_a_bad_reward_is_a_problem(check, reward, expected):
    status, found = check(reward)
    assert status == 1 and expected in found["problem"]


def test_a_length_penalty_beside_a_sound_reward_is_only_a_warning(check):
    status, found = check("good", "rewards.mine.py:brevity=0.1")
    assert status == 0 and "Reward `brevity`" in found["warning"]


def test_length_is_probed_with_the_models_tokens_and_may_not_outweigh_the_rest(check):
    status, found = check("good", "rewards.length.max_tokens=100", "data.prompt=It is {answer:.1}?")
    assert status == 0 and "Reward `length`" not in found["warning"] and "All rewards together" in found["ok"]
    assert "an empty reply gets 0, a copy of the prompt gets -0.08" in found["ok"]  # a byte is a token here
    status, found = check("good", "rewards.mine.py:brevity=100")
    assert status == 1 and "All rewards together" in found["problem"]


def test_a_reward_that_gives_no_signal_is_not_hidden_by_one_that_does(check):
    status, found = check("good", "rewards.exact=1")
    assert status == 0 and "None of that signal is from `exact`" in found["warning"]
    assert "from `good`" not in found["warning"]


def test_a_sampler_that_disagrees_is_a_problem(check, monkeypatch):
    reply = SequenceState.reply

    def shifted(draft):
        answer = reply(draft)
        answer.logprobs[:] -= 0.5
        return answer

    monkeypatch.setattr(SequenceState, "reply", shifted)
    status, found = check("good")
    assert status == 1 and "the sampler and the learner disagree" in found["problem"]


@pytest.mark.parametrize(
    ("cap", "level", "expected"),
    [(100, "problem", "Even a trial"), (400, "problem", "two evaluations"), (600, "warning", "end it early")],
)
def test_a_tight_budget_is_found(check, cap, level, expected):
    status, found = check("good", f"budget.sampled_tokens={cap}")
    assert status == (level == "problem") and expected in found[level]


def test_it_says_when_the_first_update_moves_too_far(check):
    assert (
        "Step size: One update moved the policy by a KL of" in check("good", "optimizer.lr=0.1")[1]["warning"]
    )
    found = check("good", "optimizer.lr=0.1", "optimizer.update_kl=0.1")[1]
    assert "Step size: the first update moves" in found["ok"] and "Step size" not in found["warning"]
