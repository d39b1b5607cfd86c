import pytest

from sapwood.runs.health import group_warnings, step_warnings


def steps(start, entropy, reward):
    common = {"unscored": 0, "episodes": 8, "stops": {}, "entropy": entropy, "reward": reward}
    return [{"step": start + number, **common} for number in range(5)]


@pytest.mark.parametrize(
    ("reward", "reward_range", "is_warned_of"),
    [
        (0.96, [0, 1], False),
        (0.5, [0, 1], True),
        (1, [0, 2], True),
        (-2, [-100, -1], False),
        (0, [0, 0], True),
    ],
)
def test_low_entropy_is_no_problem_near_the_top_of_the_rewards_range(reward, reward_range, is_warned_of):
    warnings = dict(step_warnings(steps(1, 1.0, 0), steps(20, 0.001, reward), (), reward_range))
    assert ("entropy_collapse" in warnings) == is_warned_of


@pytest.mark.parametrize(
    ("a_solved", "b_solved", "is_warned_of"),
    [(40, 4, True), (40, 19, False), (8, 4, False)],
    ids=["traded", "noise", "the mean fell too"],
)
def test_a_group_that_falls_while_the_mean_rises(a_solved, b_solved, is_warned_of):
    def line(step, a, b):
        rewards = [float(row < a) for row in range(40)] + [float(row < b) for row in range(20)]
        return {"step": step, "set": "held_out", "basis": "same", "rewards": rewards}

    rows = {"a": range(40), "b": range(40, 60)}
    warnings = dict(group_warnings(line(0, 0, 20), line(9, a_solved, b_solved), rows))
    assert bool(warnings) == is_warned_of
    if is_warned_of:
        assert "risen by 0.4, but it has fallen by 0.8 for `b` (20 tasks)." in warnings["group_fell"]
