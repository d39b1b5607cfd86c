import pytest

from sapwood.episode import Task
from support.scoring import attempt, rewards_of, scoring


@pytest.mark.parametrize(
    ("options", "reply", "reward"),
    [
        ({}, "<think>a\nb</think>\n<answer>c</answer>\n", 1),
        ({}, "the prompt opened the tag</think><answer>c</answer>", 1),
        ({}, "<answer>c</answer>", 0),
        ({}, "<think></think><answer>c</answer>", 0),
        ({}, "<think>a</think><answer>c</answer><answer>d</answer>", 0),
        ({}, "<think>a</think><answer>c</answer> and more", 0),
        ({"tags": ["think"]}, "<think>a</think>c", 1),
        ({"tags": ["think"]}, "<think>a</think>", 0),
        ({"tags": ["answer"]}, "<answer>c</answer>", 1),
        ({"pattern": r"^So.*#### \d+$"}, "So,\n#### 4", 1),
        ({"pattern": r"#### \d+$"}, "4", 0),
    ],
)
def test_format(options, reply, reward):
    assert rewards_of({"format": options}, reply) == [reward]


def test_a_prompt_may_open_any_first_tag():

    rewards, reply = {"format": {"tags": ["work", "answer"]}}, "a</work><answer>c</answer>"
    assert rewards_of(rewards, reply, task=Task("here", "Solve it.\n<work>\n")) == [1]
    assert rewards_of(rewards, reply) == [0]


def test_length():
    with scoring({"length": {"free_tokens": 10, "max_tokens": 30}}) as score:
        (group,) = score([attempt("é" * 39, tokens=count) for count in (1, 10, 15, 30, 99, 0)])
    assert [episode.reward for episode in group] == [0, 0, -0.25, -1, -1, -0.5]
    assert [bool(episode.notes) for episode in group] == [False] * 5 + [True]
