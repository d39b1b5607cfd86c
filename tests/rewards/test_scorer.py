import asyncio
import functools
import subprocess
import sys
import time

import pytest

from sapwood.episode import Stop
from sapwood.errors import BadInput, BudgetReached, RunFailed
from support.scoring import attempt, make_scorer, rewards_of, scored, scoring, task_with


def number(completion):
    return float(completion)


def test_parts_are_weighted_and_the_environments_are_kept():
    paid = attempt("4", parts={"goal": 0.25, "exact": 8.0}, env=object())
    with scoring({"exact": 2, number: {"weight": -0.5, "name": "size"}}) as score:
        ((episode,),) = score([paid])
    assert episode.parts == {"goal": 0.25, "env/exact": 8, "exact": 1, "size": 4}
    assert (episode.reward, episode.env) == (8.25, None)


def test_without_rewards_only_what_the_environment_paid_counts():
    with scoring({}) as score:
        (group,) = score([attempt("", parts=parts) for parts in ({"a": 0.0}, {"a": 1, "b": None}, {})])
    assert [episode.reward for episode in group] == [0, None, None]


def test_an_episode_that_ended_in_error_is_shown_to_no_reward():
    seen = []
    with scoring({lambda completion: seen.append(completion) or 1: 1}) as score:
        (group,) = score([attempt("a", stop=Stop.ERROR, parts={"goal": 1.0}), attempt("b")])
    assert ([episode.reward for episode in group], seen) == ([None, 1], ["b"])


def test_a_failure_unscores_only_its_own_reply():
    group = scored({number: 1, "exact": 1}, "4", "four", "nan", "inf", "0")
    assert [episode.reward for episode in group] == [5, None, None, None, 0]
    assert "ValueError" in group[1].notes["number"] and "test_scorer.py line" in group[1].notes["number"]
    assert group[2].parts == {"number": None, "exact": 0} and "nan" in group[2].notes["number"]


def test_none_for_one_reply_is_unscored_and_not_the_best_of_its_group():
    rewards = {lambda completions: [-1, -0.5, None]: 1, "exact": 1}
    assert rewards_of(rewards, "a", "b", "c") == [-1, -0.5, None]


def test_none_for_a_whole_group_means_that_the_reward_does_not_apply():
    def maths(completions, kind, **_):
        return [1.0 if one == "maths" else None for one in kind]

    def code(completions, kind, **_):
        return [0.5 if one == "code" else None for one in kind]

    with scoring({maths: 1, code: 1}) as score:
        groups = score(*([attempt("", task_with(kind=kind))] * 2 for kind in ("maths", "code", "poem")))
    assert [group[0].reward for group in groups] == [1, 0.5, None]


def test_built_in_rewards_share_out_maths_and_code_rows():
    maths, code = task_with("4"), task_with(None, tests=["assert f() == 1"])
    rewards = {"math": 1, "unit_tests": 1}
    make_scorer(rewards).check_tasks([maths, code])
    assert scored(rewards, "4", task=maths)[0].parts == {"math": 1}
    for scorer, tasks in [
        (rewards, [maths, code, task_with(None)]),
        (rewards, [maths]),
        ({"math": 1}, [maths, code]),
    ]:
        with pytest.raises(BadInput, match="line 1"):
            make_scorer(scorer).check_tasks(tasks)


def test_a_reward_that_keeps_failing_stops_the_run_with_its_traceback():
    with (
        scoring({number: 1}) as score,
        pytest.raises(RunFailed, match=r"(?s)`number`.*Traceback.*float\(comp"),
    ):
        score(*[[attempt("x")] * 8] * 2)


def test_quick_failures_do_not_stop_a_reward_that_works_slowly():
    def slow(completion):
        time.sleep(float(completion))
        return 1

    with scoring({slow: 1}) as score:
        assert score([attempt("0.3")], *[[attempt("x")] * 8] * 3)[0][0].reward == 1


def test_a_reached_budget_passes_through_and_stops_the_other_parts():
    cancelled = []

    def costly(completion):
        raise BudgetReached

    async def waiting(completion):
        try:
            await asyncio.sleep(30)
        finally:
            cancelled.append(True)

    with scoring({waiting: 1, costly: 1}) as score:
        with pytest.raises(BudgetReached):
            score([attempt("a")])
        assert cancelled


@pytest.mark.parametrize(
    ("rewards", "message"),
    [
        ({"maths": 1}, "did you mean `math`"),
        ({"math": {"timout": 1}}, "did you mean `timeout`"),
        ({"f1": {"wieght": 1}}, "did you mean `weight`"),
        ({number: {"concurency": 1}}, "did you mean `concurrency`"),
        ({"f1": "high"}, "weight must be a finite number"),
        ({"f1": 1, "exact": {"name": "f1"}}, "two rewards are called `f1`"),
        ({"format": {"pattern": "("}}, "pattern"),
        ({"length": {"free_tokens": 9, "max_tokens": 9}}, "must be less"),
        ({"missing.py:f": 1}, "no such file"),
        ({lambda text, answer: 1: 1}, "never given the reply"),
    ],
)
def test_bad_entries(rewards, message):
    with pytest.raises(BadInput, match=message):
        make_scorer(rewards)


def test_fingerprints_follow_weights_options_and_code(tmp_path):
    def of(key, entry=1):
        return next(iter(make_scorer({key: entry}).fingerprint().values()))

    def above(limit):
        return lambda completion: len(completion) > limit

    for name, value in [("a", 1), ("b", 1), ("c", 2)]:
        (tmp_path / f"{name}.py").write_text(f"def helper(): return {value}\ndef f(reply): return helper()")
    assert of(f"{tmp_path}/a.py:f") == of(f"{tmp_path}/b.py:f") != of(f"{tmp_path}/c.py:f")
    assert of("math") == of("math", {"workers": 1}) != of("math", 2)
    assert of("length") != of("length", {"max_tokens": 9})
    assert of(above(1)) == of(above(1)) != of(above(2))
    assert of(functools.partial(number, completion="1")) != of(functools.partial(number, completion="2"))
    script = (
        "from sapwood.rewards.identity import describe\n"
        "def helper(): return {}\n"
        "print(describe(lambda reply, log=object(): reply in {{'a', 'b', 'c'}} and helper()))"
    )
    first, second, changed = (
        subprocess.check_output([sys.executable, "-c", script.format(n)]) for n in (1, 1, 2)
    )
    assert first == second != changed
