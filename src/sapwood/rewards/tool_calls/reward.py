"""Scores an episode's tool calls against those that its row expects."""

import json
from collections.abc import Sequence

from pydantic import Field

from sapwood.chat.calls import Call
from sapwood.chat.reading import json_calls_in_text
from sapwood.data.expected_calls import ExpectedCall, expected_calls
from sapwood.data.row_tools import row_tools
from sapwood.episode import Episode, Message, Stop, Task
from sapwood.errors import BadInput
from sapwood.rewards.base import Reward, Verdict
from sapwood.rewards.tool_calls.matching import mismatch
from sapwood.settings import Config


class ToolCallsConfig(Config):
    # The score of a reply that calls the expected tools with wrong arguments.
    partial_credit: float = Field(default=0.0, ge=0, lt=1)


class ToolCalls(Reward):
    """Gives 1 if the episode finished and made exactly the expected calls, in any order, and otherwise 0.

    Whether it was right is also logged, as `calling` on rows that expect calls and as `declining` on the
    others. A policy that always or never calls can raise the mean, but not both of those.
    """

    config_class = ToolCallsConfig
    value_range = (0.0, 1.0)

    def __init__(self, config: ToolCallsConfig) -> None:
        self._partial_credit = config.partial_credit

    def has_reference(self, task: Task) -> bool:
        return expected_calls(task) is not None

    def check_task(self, task: Task) -> None:
        _required_calls(task)

    def reference_reply(self, task: Task) -> str | None:
        tools = row_tools(task)
        calls = [json.dumps(call.example(tools)["function"]) for call in expected_calls(task) or ()]
        return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls) or None

    def accepts_silence(self, task: Task) -> bool:
        return expected_calls(task) == []

    async def score(self, episodes: Sequence[Episode]) -> list[Verdict]:
        expected = _required_calls(episodes[0].task)
        return [_verdict(episode, expected, self._partial_credit) for episode in episodes]


def _required_calls(task: Task) -> list[ExpectedCall]:
    expected = expected_calls(task)
    if expected is None:
        found = "no answer" if task.answer is None else f"the answer {task.answer!r:.60}"
        columns = ", ".join(map(str, task.columns))
        raise BadInput(
            f"{task.place}: the reward `tool_calls` needs a list of expected calls, or [] for none, and this "
            f"row has {found}. data.answer names the column; the row has: {columns:.200}"
        )
    return expected


def _calls_of(reply: Message, episode: Episode) -> list[Call]:
    if episode.tools or "tool_calls" in reply:
        return reply.get("tool_calls") or []
    return json_calls_in_text(reply["content"])  # Some data describe their tools in the system message alone.


def _verdict(episode: Episode, expected: Sequence[ExpectedCall], partial_credit: float) -> Verdict:
    calls = [call for turn in episode.turns for call in _calls_of(turn.action, episode)]
    # The rest of an unfinished reply might have held a call.
    is_cut_off = episode.stop in (Stop.LENGTH, Stop.CONTEXT)
    fault = "the reply was cut off" if is_cut_off else mismatch(calls, expected, episode.tools)
    parts = {"calling" if expected else "declining": float(fault is None)}
    if fault is None:
        return Verdict(1.0, parts)
    names = sorted("" if "error" in call else call["function"]["name"] for call in calls)
    has_right_tools = not is_cut_off and names == sorted(call.name for call in expected)
    return Verdict(partial_credit if has_right_tools else 0.0, parts, fault)
