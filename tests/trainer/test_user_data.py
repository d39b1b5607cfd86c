"""A resume compares the data that the user's functions read, except what the run itself has changed."""

import numpy as np
import pytest

import sapwood
from sapwood.rewards.read_data import read_data
from support.runs import command, letters, lines, write_recipe

SCRIPT = """
import functools
from support.runs import letters

words, calls, seen, limits = ["a", "b"], 0, [], {"cap": {1, 2}}

def helper(text):
    return sum(word in text for word in words) / max(limits["cap"])

def by_global(completion):
    global calls
    calls += 1
    seen.append(completion)
    return letters(completion) + helper(completion)

def by_closure(banned):
    count = 0
    def reward(completion):
        nonlocal count
        count += 1
        return letters(completion) - any(word in completion for word in banned)
    return reward

class ByAttribute:
    def __init__(self, banned):
        self._banned, self.calls, self.client = banned, 0, None
    def __call__(self, completion):
        self.calls += 1
        self.client = self.client or ByAttribute([])
        return letters(completion) - any(word in completion for word in self._banned)

def lookup(key: str) -> str:
    "Looks a word up."
    return words[0]
"""
REWARDS = {
    "global": lambda names: names["by_global"],
    "closure": lambda names: names["by_closure"](names["words"]),
    "attribute": lambda names: names["ByAttribute"](names["words"]),
}


def run_script():
    """Gives its globals, as they are in a new process."""
    names = {"__name__": "a_script"}
    exec(SCRIPT, names)
    return names


@pytest.mark.parametrize("kind", REWARDS)
def test_a_counter_is_ignored_and_a_changed_list_is_refused(settings_for, kind):
    def train(reward, steps, **more):
        return sapwood.train(**settings_for(steps=steps, rewards=[reward], **more))

    reward = REWARDS[kind](run_script())
    train(reward, 1)
    train(reward, 2)  # In the same process, as in a notebook.
    run = train(REWARDS[kind](run_script()), 3)
    assert run.summary["steps"] == 3 and run.summary["eval"]["change"] is not None

    edited = run_script()
    edited["words"].append("c")
    with pytest.raises(
        sapwood.BadInput, match=r"(?s)rewards: `\w+` changed.*reads `\S*(words|banned)`, which changed"
    ):
        train(REWARDS[kind](edited), 4)
    run = train(REWARDS[kind](edited), 4, accept_changes=["rewards"])
    assert run.summary["eval"]["change"] is None  # The scores are no longer of the same reward.
    assert train(REWARDS[kind](edited), 5).summary["steps"] == 5


def test_the_rule_holds_for_tools(settings_for):
    names = run_script()
    sapwood.train(**settings_for(steps=1, tools=[names["lookup"]]))
    names["words"][0] = "z"
    with pytest.raises(sapwood.BadInput, match="`tool 1` reads `words`, which changed"):
        sapwood.train(**settings_for(steps=2, tools=[names["lookup"]]))


def test_data_that_a_reward_file_loads_is_warned_of(models, tmp_path, monkeypatch):
    recipe = write_recipe(tmp_path, models())
    (tmp_path / "mine.py").write_text(
        "import pathlib\nWORDS = pathlib.Path(__file__).with_name('words.txt').read_text().split()\n"
        "def letters(completion):\n    return sum(word in completion for word in WORDS)\n"
    )
    for steps, words in enumerate(["a b", "a b", "a c"], 1):
        (tmp_path / "words.txt").write_text(words)
        with monkeypatch.context() as patch:  # A new process would import the file again.
            patch.setattr("sapwood.utils.usercode.sys", type("Sys", (), {"modules": {}, "path": []}))
            assert command("train", recipe, f"steps={steps}") == 0
    warnings = [line for line in lines(tmp_path / "run", "warnings.jsonl") if line["kind"] == "resume"]
    assert [(line["step"], line["message"]) for line in warnings] == [
        (2, "`letters` reads `WORDS`, which changed since the run last trained.")
    ]


def test_equal_data_hashes_alike_and_other_data_does_not():
    def reading(value):
        return read_data(lambda: value)["value"]

    cycle = [1]
    cycle.append(cycle)
    assert reading({"a": {1, 2}, "b": object()}) == reading({"b": object(), "a": {2, 1}})
    different = [cycle, [1], [[1]], ["1"], [1.0], {1: 2}, {2: 1}, np.arange(3), np.arange(3)[::-1], None, ""]
    assert len(set(map(reading, different))) == len(different)


def test_a_dense_graph_is_read_once():
    nodes = [[] for _ in range(30)]
    for node in nodes:
        node += nodes
    assert set(read_data(lambda: nodes)) == {"code", "nodes"}


def test_an_attribute_with_the_name_of_a_global_is_not_read():
    assert set(read_data(lambda completion: completion.SCRIPT + letters(completion))) == {
        "code",
        "letters.code",
    }
