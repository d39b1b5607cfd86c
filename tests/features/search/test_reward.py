from dataclasses import replace

import pytest

from sapwood import BadInput, RunFailed
from sapwood.utils import outage
from support.judge_server import JudgeServer, Reply
from support.scoring import make_scorer, rewards_of
from support.searching import TASK, answer, search, searched, stage_for

MIRA, BASED, RIGHT, WRONG = search("Mira"), search("based"), answer("new lund."), answer("Oslo")
NOISE = [search(word) for word in ("pears", "quartz", "rain", "snow")]


def judged_by(server, **changes):
    return {"judge": {"url": server.url, "model": "m", "retries": 0, **changes}}


@pytest.mark.parametrize(
    ("script", "reward", "credits"),
    [
        ([MIRA, BASED, RIGHT], 1.1, [0, 0, 0]),
        ([MIRA, MIRA, BASED, RIGHT], 1.0, [0, -0.1, 0, 0]),
        ([*NOISE, RIGHT], 0.8, [-0.1, -0.1, -0.1, 0, 0]),
        ([MIRA, NOISE[0], BASED, WRONG], 0.3, [0.1, 0, 0.1, 0]),
        ([WRONG], 0.1, [0]),
        (["hello", MIRA, BASED, RIGHT], 1.0, [0, 0, 0, 0]),
        ([MIRA, BASED, RIGHT + " or Oslo"], 1.0, [0, 0, 0]),
        (
            [MIRA, BASED],
            0.2,
            [0.1, 0.1, 0, 0, 0, 0],
        ),  # the answer is only in a passage; the sixth search ends it
    ],
)
def test_hand_worked_episodes(script, reward, credits):
    episode = searched(*script)
    assert episode.reward == reward and [turn.reward for turn in episode.turns] == credits


def test_a_wrong_answer_gains_from_at_most_three_good_rounds():
    task = replace(TASK, columns={"gold_ids": list("cdef")})
    assert searched(*NOISE, WRONG, task=task).reward == 0.4


def test_a_round_may_repeat_one_passage_and_not_two():
    def verdict(*script):
        return searched(*script, RIGHT).turns[-2].verdict

    assert verdict(NOISE[0], search("pears based")) == {
        "good": True,
        "novel": True,
        "useful": True,
        "reason": "new gold passages: b",
    }
    assert verdict(*NOISE[:2], search("pears quartz based"))["novel"] is False
    assert verdict(MIRA, search("Mira pears"))["useful"] is False  # its gold passage is old


def test_what_an_evaluation_reports():
    task = replace(TASK, columns={**TASK.columns, "type": "two"})
    parts = searched(MIRA, NOISE[0], answer("Lund"), task=task, reward={"by": "type"}).parts
    expected = {"correct": 0, "exact": 0, "f1": 2 / 3, "f1/two": 2 / 3, "format": 1, "searches": 2}
    expected |= {"good_queries": 0.5, "recall": 0.5}
    assert parts == {"search": 0.2} | {f"search/{name}": value for name, value in expected.items()}


@pytest.mark.parametrize(
    ("guess", "gold", "reward"),
    [
        ("The Big Red Fox", ["x", "red fox"], 1.1),  # F1 is 0.8
        ("big old red fox", "red fox", 0.1),
        ("Yes.", "yes", 1.1),
        ("yes", "no", 0.1),
    ],
)
def test_what_is_correct(guess, gold, reward):
    assert rewards_of({"search": 1}, answer(guess), task=replace(TASK, answer=gold)) == [reward]


def test_yes_gets_no_partial_credit():
    assert searched(answer("yes no"), task=replace(TASK, answer="yes")).parts["search/f1"] == 0


def test_the_outcome_alone():
    assert [searched(MIRA, NOISE[0], last, reward={"process": False}).reward for last in (RIGHT, WRONG)] == [
        1.1,
        0.1,
    ]


def test_a_result_that_the_policy_writes_itself_earns_nothing():
    episode = searched(f"<result>Mira works for Okto.</result>{WRONG}")
    assert (episode.reward, episode.parts["search/recall"], episode.parts["search/searches"]) == (0, 0, 0)


def test_a_row_that_nothing_could_judge_is_refused():
    with pytest.raises(BadInput, match="row 1: nothing can tell which queries are useful"):
        make_scorer({"search": 1}).check_tasks([replace(TASK, columns={})])


def test_a_judge_is_asked_about_each_novel_round():
    def grade(request):
        latest = request["messages"][1]["content"].rpartition('"query"')[2]
        return Reply(f"Because.\nSCORE-{{tag}}: {int('Okto' in latest)}")

    with JudgeServer(grade) as server:
        stage = stage_for([MIRA, MIRA, NOISE[0], RIGHT], judged_by(server))
        (episode,) = stage.play(replace(TASK, columns={}))
    assert [turn.verdict["good"] for turn in episode.turns[:3]] == [
        True,
        False,
        False,
    ] and episode.reward == 0.9
    assert episode.turns[0].verdict["reason"] == "grader-2026: Because."
    assert stage.ledger.account.spent["judge_requests"] == len(server.requests) == 2


@pytest.mark.parametrize("reply", [Reply(status=500), Reply("Sure!"), Reply("")])
def test_a_failed_judge_call_is_unscored_and_not_good(reply):
    with JudgeServer(reply) as server:
        episode = searched(MIRA, RIGHT, reward=judged_by(server))
    assert episode.reward is None and episode.turns[0].verdict["good"] is None


def test_a_query_too_long_for_the_judge_is_a_bad_one_but_a_long_result_is_not_the_policys_doing():
    with JudgeServer(Reply("SCORE-{tag}: 1")) as server:
        padded = searched(search("Mira" + " zz" * 40), RIGHT, reward=judged_by(server, max_attempt_bytes=120))
        blameless = searched(MIRA, RIGHT, reward=judged_by(server, max_attempt_bytes=60))
    assert padded.reward == 1.0 and "max_attempt_bytes" in padded.turns[0].verdict["reason"]
    assert blameless.reward is None and not server.requests


def test_a_judge_that_stays_down_stops_the_run(monkeypatch):
    monkeypatch.setattr(outage, "SECONDS", 0)
    with (
        JudgeServer(Reply(status=500)) as server,
        pytest.raises(RunFailed, match="judge of `search` has failed"),
    ):
        stage_for([MIRA, RIGHT], judged_by(server)).play(TASK, attempts=16)
