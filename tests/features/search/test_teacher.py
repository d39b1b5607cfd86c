import asyncio
from dataclasses import replace

import numpy as np
import pytest

from sapwood import RunFailed
from sapwood.errors import BudgetReached
from sapwood.features.search import retriever
from sapwood.features.search.config import TeacherConfig
from sapwood.protocols import Batch
from sapwood.rollout.collector import GroupCollector
from sapwood.rollout.player import Timers
from sapwood.runs.records import step_metrics
from sapwood.utils import outage
from support import tiny
from support.judge_server import JudgeServer, Reply
from support.scripts import Stage, context_of
from support.searching import CORPUS, TASK, answer, search, stage_for

SCRIPT = [search("the Mira"), "<think>Next.</think> " + search("pears"), answer("Oslo")]


def collect_batch(stage=None, group_size=2, task=TASK, **teacher):
    """Plays one group, and returns it as a step's batch, with the teacher's metrics."""
    stage = stage or stage_for(SCRIPT)
    brancher = TeacherConfig(**teacher).open_brancher(stage.ledger) if teacher else None
    collector = GroupCollector(stage.player, stage.scorer, group_size, brancher, not teacher)
    groups = asyncio.run(collector.groups([task], Timers()))
    return Batch(groups, metrics=collector.metrics(groups))


def collect(stage=None, **options):
    return collect_batch(stage, **options).groups[0]


def test_a_branch_goes_on_from_the_sampled_ids_of_the_shared_prefix():
    words = tiny.tokenizer()
    one_by_one = [id_ for letter in SCRIPT[0] for id_ in words.encode(letter, add_special_tokens=False)]
    assert one_by_one != words.encode(SCRIPT[0], add_special_tokens=False)
    stage = stage_for([[*one_by_one, tiny.END], *SCRIPT[1:]])
    batch = collect_batch(stage, function=lambda *_: "based")
    original, _, branch = batch.groups[0].episodes  # The two rollouts are alike, so they get one branch.
    assert context_of(branch.turns[1]) == context_of(original.turns[1])
    assert branch.turns[1].action["content"] == "<think>Next.</think> <search>based</search>"
    assert [(bool(len(turn.decisions)), turn.given) for turn in branch.turns] == [(0, 0), (1, 1), (1, 0)]
    assert (original.reward, branch.reward, branch.branch_of) == (0.2, 0.3, 0)
    sampled = 2 * original.length + len(branch.turns[2].decisions)
    assert stage.ledger.account.spent == {"sampled_tokens": sampled, "teacher_requests": 1}
    line = step_metrics(1, 0, batch)
    assert (line["reward"], line["branches"], line["tokens_sampled"]) == (0.2, 1, sampled)
    assert line["branch_gain"] == pytest.approx(0.1)


def test_the_reasoning_before_a_rewritten_query_keeps_its_sampled_ids():
    words, thought = tiny.tokenizer(), "<think>the next</think> "
    one_by_one = [id_ for letter in thought for id_ in words.encode(letter, add_special_tokens=False)]
    assert one_by_one != words.encode(thought, add_special_tokens=False)
    bad = [*one_by_one, *words.encode(search("pears"), add_special_tokens=False), tiny.END]
    group = collect(stage_for([SCRIPT[0], bad, SCRIPT[2]]), function=lambda *_: "<search>based</search>")
    rewritten = group.episodes[-1].turns[1]
    assert rewritten.decisions.tolist()[: len(one_by_one)] == one_by_one
    assert rewritten.action["content"] == thought + search("based")


def test_the_teacher_sees_the_question_and_the_transcript_up_to_the_bad_query():
    seen = []
    collect(
        stage_for([*SCRIPT[:2], search("based"), answer("New Lund")]),
        function=lambda *given: seen.append(given),
    )
    rounds = [
        {"query": "the Mira", "result": "<result>Mira works for Okto.</result>"},
        {"query": "pears", "result": "<result>Pears ripen.</result>"},
    ]
    assert seen == [("Where is Mira's firm?", rounds)]


def test_a_model_as_the_teacher_is_metered_and_never_sees_the_gold_answer():
    stage = stage_for(SCRIPT)
    with JudgeServer(Reply("Try this. <search>based <|end|></search>")) as server:
        branch = collect(stage, url=server.url, model="m").episodes[-1]
    assert "Lund" not in str(server.requests) and "gold" not in str(server.requests)
    assert branch.trace["rounds"][1]["ids"] == ["b"] and np.sum(branch.turns[1].decisions == tiny.END) == 0
    assert (stage.ledger.account.spent["teacher_requests"], stage.ledger.account.spent["teacher_tokens"]) == (
        1,
        120,
    )


def test_the_teacher_has_its_own_cap():
    stage = stage_for(SCRIPT)
    stage.ledger.caps = {"teacher_requests": 1}
    collect(stage, function=lambda *_: "based")
    with pytest.raises(BudgetReached, match="teacher_requests"):
        collect(stage, function=lambda *_: "based")


@pytest.mark.parametrize("query", [None, " pears "])
def test_no_new_query_is_no_branch(query):
    assert len(collect(function=lambda *_: query).episodes) == 2


def test_a_teacher_that_fails_is_counted_and_one_that_stays_down_stops_the_run(monkeypatch):
    batch = collect_batch(function=lambda *_: 1 / 0)
    episodes = batch.groups[0].episodes
    assert [episode.reward for episode in episodes] == [0.2, 0.2]
    assert "ZeroDivision" in episodes[0].notes["teacher"]
    assert step_metrics(1, 0, batch)["teacher_failures"] == 1
    monkeypatch.setattr(outage, "SECONDS", 0)
    monkeypatch.setattr(outage, "FAILURES", 1)
    with (
        JudgeServer(Reply("No idea.")) as server,
        pytest.raises(RunFailed, match=r"teacher has failed.*No idea"),
    ):
        collect(url=server.url, model="m")


def test_a_branch_whose_prefix_is_answered_differently_is_unscored(monkeypatch):
    monkeypatch.setattr(retriever.Retriever, "search", retriever.Retriever._ask)
    texts = iter(range(99))
    stage = stage_for(SCRIPT, retriever=lambda query, _: [{"id": "a", "text": f"text {next(texts)}"}])
    branch = collect(stage, group_size=1, function=lambda *_: "based").episodes[-1]
    assert branch.reward is None and "as it had before" in branch.notes["error"]


def test_a_demonstration_is_played_once_in_the_real_environment():
    replies = [search("Mira"), search("based"), answer("New Lund")]
    stage = stage_for(["unused"])
    (episode,) = collect(
        stage, task=replace(TASK, columns={**TASK.columns, "demonstration": replies})
    ).episodes
    assert (episode.reward, episode.sampled, stage.sampler.batches) == (1.1, 0, [])
    (sampled,) = stage_for([turn.decisions.tolist() for turn in episode.turns]).play(TASK)
    assert list(map(context_of, episode.turns)) == list(map(context_of, sampled.turns))


def test_a_branch_is_charged_for_the_length_of_the_turns_that_it_shares():
    stage = Stage(SCRIPT, env="search", env_options={"corpus": CORPUS}, rewards={"search": 1, "length": 1})
    original, _, branch = collect(stage, function=lambda *_: "based").episodes
    tokens = len(original.turns[0].decisions) + branch.length
    assert branch.parts["length"] == pytest.approx(-tokens / 1024)
