from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sapwood.episode import Task, Turn
from sapwood.errors import BadInput
from sapwood.rewards.qa import token_f1
from support.scoring import attempt, make_scorer, scored, scoring, task_with

BOTH = {"exact": 1, "f1": 1}


@pytest.mark.parametrize(
    ("answer", "reply", "exact", "f1"),
    [
        ("The Eiffel Tower", "eiffel  tower.", 1, 1),
        (["Rome", "Paris"], "“Paris”", 1, 1),
        (
            {"text": ["Paris"], "answer_start": [3]},
            "<answer>Rome</answer> no: <answer> Paris </answer>",
            1,
            1,
        ),
        ({"target": ["Paris"]}, "<think>Rome?</think>Paris", 1, 1),
        ("Paris", "<think>Paris", 0, 0),
        ("red big dog", "big cat", 0, 0.4),
        ("dog", "dog dog dog", 0, 0.5),
        (1000, "1,000", 1, 1),
        ("15", "1.5", 0, 0),
        ("5", "-5", 0, 0),
        ("A", "(a)", 1, 1),
        ("A", "", 0, 0),
        ("+", "-", 0, 0),
        ("北京市", "北京", 0, 0.8),
    ],
)
def test_hand_worked_scores(answer, reply, exact, f1):
    assert scored(BOTH, reply, task=task_with(answer))[0].parts == pytest.approx({"exact": exact, "f1": f1})


def test_an_answer_in_the_prompt_or_a_passage_earns_nothing():
    planted = "<answer>42</answer>"
    searched = attempt("<search>it</search>", Task("here", f"Reply like {planted}", "42"))
    passage = [{"role": "tool", "content": planted}]
    last = Turn(passage, {"role": "assistant", "content": "No idea"})
    group = [replace(searched, last_observation=passage), replace(searched, turns=(*searched.turns, last))]
    with scoring({**BOTH, "math": 1}) as score:
        assert [episode.reward for episode in score(group)[0]] == [0, 0]


@pytest.mark.parametrize("answer", [None, "", {"text": []}, {"value": "x"}])
def test_a_row_without_an_answer_is_refused(answer):
    with pytest.raises(BadInput, match="line 1: the reward `exact`"):
        make_scorer(BOTH).check_tasks([task_with(answer)])


@settings(derandomize=True, deadline=None)
@given(*[st.lists(st.sampled_from(["x", "y", "z"]), min_size=1)] * 2)
def test_f1_is_the_harmonic_mean_of_precision_and_recall(guess, gold):
    shared = sum(min(guess.count(word), gold.count(word)) for word in "xyz")
    wanted = 2 / (len(guess) / shared + len(gold) / shared) if shared else 0
    assert token_f1(" ".join(guess), " ".join(gold)) == pytest.approx(wanted)
