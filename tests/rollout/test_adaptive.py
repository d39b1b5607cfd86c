"""Adaptive sampling, on tasks of which only some can give a signal."""

from collections import defaultdict

import pytest

import sapwood
from sapwood.episode import Task
from sapwood.rollout.adaptive import SignalHistory
from support import runs

ROWS = [f"{'open' if number % 5 == 0 else 'shut'} {number}" for number in range(5000)]


def only_open(prompt, completion):
    return float("open" in str(prompt) and sum(completion.encode()) % 2)


@pytest.fixture
def settings(settings_for, tmp_path):
    def make(out, sampling="adaptive", steps=20):
        data = {"train": ROWS, "eval": ["open a", "open b", "shut c"], "sampling": sampling}
        rollout = {"prompts": 4, "group_size": 8, "max_tokens": 3}
        return settings_for(out=tmp_path / out, steps=steps, data=data, rewards=[only_open], rollout=rollout)

    return make


def test_on_a_first_pass_far_more_of_the_same_rollouts_are_trained_on(settings):
    uniform, adaptive = (sapwood.train(**settings(name, name)).path for name in ("uniform", "adaptive"))
    plain, chosen = runs.episodes(uniform), runs.episodes(adaptive)
    assert 0.7 < len(chosen) / len(plain) < 1.3
    assert (
        sum(one["trained"] for one in chosen) / len(chosen) > 0.55
    )  # Only a fifth of the tasks have a signal.

    groups = defaultdict(list)
    for one in chosen:
        groups[one["step"], one["group"]].append(one)
    assert len({group[0]["task"] for group in groups.values()}) == len(groups)
    for group in groups.values():
        assert group[0]["trained"] == (group[0]["reward"] != group[1]["reward"])
        assert len(group) == 2 or (len(group) == 8 and group[0]["trained"])
        assert len({tuple(one["turns"][0]["decisions"]) for one in group}) == len(group)

    first_scores = [runs.lines(run, "episodes/eval-000000-held_out.jsonl") for run in (uniform, adaptive)]
    assert first_scores[0] == first_scores[1]


def test_it_resumes_exactly(settings, tmp_path):
    sapwood.train(**settings("whole", steps=6))
    runs.interrupt_after(3, settings("resumed", steps=6))
    with pytest.raises(sapwood.BadInput, match="sampling was adaptive and is now uniform"):
        sapwood.train(**settings("resumed", "uniform", steps=6))
    sapwood.train(**settings("resumed", steps=6))
    runs.assert_same_run(tmp_path / "whole", tmp_path / "resumed")


def test_words_and_a_tasks_own_past_set_its_weight_and_none_is_dropped():
    history, tasks = SignalHistory(), [Task(row, row) for row in ROWS[:200]]
    history.add([(task, "open" in task.prompt) for task in tasks])
    new_open, new_shut = (history.weight(Task("new", text)) for text in ("open 9001", "shut 9002"))
    assert new_open > 3 and new_shut == pytest.approx(0.2)
    assert history.weight(tasks[1]) == pytest.approx(0.04)


@pytest.mark.parametrize(
    "changes", [{"algorithm": {"name": "ppo"}}, {"rollout": {"group_size": 3}}, {"rollout": {"refill": 1}}]
)
def test_it_is_refused_where_it_cannot_work(settings_for, changes):
    with pytest.raises(sapwood.BadInput, match=r"data\.sampling"):
        sapwood.train(**settings_for(data={"sampling": "adaptive"}, **changes))
