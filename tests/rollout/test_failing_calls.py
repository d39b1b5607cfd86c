"""Calls that fail are counted, paid for and warned of."""

import pytest
from transformers.utils import get_json_schema

import sapwood
from sapwood.envs.tools import Tool
from sapwood.episode import Stop, Task
from sapwood.runs.health import tool_warnings
from sapwood.runs.records import eval_metrics
from support.scripts import WITH_TOOLS, play


def halve(number: int) -> float:
    """Halves an even number.

    Args:
        number: Which one.

    Returns:
        Its half.
    """
    if number % 2:
        raise ValueError(f"{number} is odd")
    return number / 2


def calls(*arguments, name="halve"):
    return "".join(f'<call>{{"name": "{name}", "arguments": {one}}}</call>' for one in arguments)


GOOD, ODD, UNFIT, BROKEN = '{"number": 2}', '{"number": 3}', '{"n": 2}', "{"


def test_the_schema_is_the_one_that_transformers_shows():
    assert Tool.of(halve).schema == get_json_schema(halve)
    assert Tool.of(Lamp().switch).schema == get_json_schema(Lamp().switch)


def test_calls_and_errors_are_counted_and_only_malformed_ones_cost_syntax():
    script = [calls(GOOD, ODD, UNFIT), calls(GOOD, name="other") + calls(BROKEN), "done"]
    episode = play(script, tools=[halve], template=WITH_TOOLS, rewards={"tool_syntax": 1})
    metrics = eval_metrics([episode])
    assert (metrics["tool_calls"], metrics["tool_errors"], episode.reward) == (5, 4, pytest.approx(2 / 5))


def test_never_calling_earns_no_syntax():
    assert play(["done"], tools=[halve], rewards={"tool_syntax": 1}).reward == 0


@pytest.mark.parametrize(("arguments", "share"), [(GOOD, 1), (UNFIT, 0), ('{"number": "two"}', 0), ("{}", 0)])
def test_calls_of_a_rows_tools_are_checked_against_their_schema(arguments, share):
    task = Task("row", "Q", columns={"tools": [get_json_schema(halve)]})
    assert play([calls(arguments)], task, template=WITH_TOOLS, rewards={"tool_syntax": 1}).reward == share


def test_the_warning_quotes_the_commonest_error():
    script = [calls(UNFIT, ODD, '{"number": 5}', GOOD), "done"]
    ((kind, text),) = tool_warnings([play(script, tools=[halve], template=WITH_TOOLS, max_tokens=600)])
    assert kind == "tool_errors" and "3 of 4" in text and '(2 times) is: "ValueError: 3 is odd"' in text
    assert not [
        *tool_warnings(
            [play([calls(*[GOOD] * 7, ODD, ODD), "a"], tools=[halve], template=WITH_TOOLS, max_tokens=600)]
        )
    ]


def test_episodes_that_end_at_the_turn_cap_are_warned_of():
    capped, done = (play([text], tools=[halve], template=WITH_TOOLS) for text in (calls(GOOD), "done"))
    assert [kind for kind, _ in tool_warnings([capped, capped, done])] == ["max_turns"]
    assert not [*tool_warnings([capped, done])]


class Lamp:
    def reset(self, task):
        self.lit, self.tools = False, [self.switch, self.leave]

    def switch(self) -> str:
        """Flips the switch."""
        self.lit = not self.lit
        return "Click."

    def leave(self):
        """Goes home."""
        return sapwood.Step("Bye.", reward={"left": 0.5}, done=True)

    def outcome(self):
        return float(self.lit)


class InheritingLamp(Lamp, sapwood.Env):
    pass


@pytest.mark.parametrize("env", [Lamp, InheritingLamp])
def test_an_environment_of_tools_and_an_outcome_needs_no_step(env):
    episode = play(["<switch></switch>", "done"], env=env)
    assert (episode.reward, episode.stop, len(episode.turns)) == (1, Stop.STOP, 2)
    assert [tool["function"]["name"] for tool in episode.tools] == ["switch", "leave"]


def test_a_tool_may_pay_and_end_the_episode():
    episode = play(["<switch></switch>", "<leave></leave>", "<switch></switch>"], env=Lamp)
    assert (episode.parts, episode.stop, episode.result_of(1)) == ({"left": 0.5, "env": 1}, Stop.STOP, "Bye.")
