import asyncio
import random
import sqlite3
import time
from typing import ClassVar, Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st

import sapwood
from sapwood.envs.tools import Tool
from sapwood.episode import Stop, Task
from sapwood.errors import BadInput
from sapwood.rollout import batching
from sapwood.sandbox import Sandbox, SandboxError
from support import tiny
from support.scripts import WITH_TOOLS, Stage, chat_for, play


def add(a: int, b: int = 1) -> int:
    """Adds two numbers.

    Args:
        a: The first,
            which is needed.
        b (int): The second.

    Returns:
        Their sum.
    """
    return a + b


async def fail(why: str):
    raise KeyError(why)


def results(episode):
    return [message["content"] for message in episode.completion if message["role"] == "tool"]


class Counted(sapwood.Env):
    closes: ClassVar[list] = []

    def __init__(self, ending="never"):
        self.ending = ending

    async def step(self, action):
        if self.ending == "exception":
            raise ConnectionError("http://me:secret@127.0.0.1/down")
        if self.ending == "hang":
            await asyncio.sleep(60)
        return sapwood.Step("again", reward=0.25, done=self.ending == "success")

    async def close(self):
        await asyncio.sleep(0.001)
        self.closes.append(self)


def test_a_function_that_transformers_refuses_still_gets_a_schema():
    def add(a: int, b=1):
        """Adds two numbers.

        :param a: The first,
            which is needed.
        """

    assert Tool.of(add).schema["function"] == {
        "name": "add",
        "description": "Adds two numbers.",
        "parameters": {
            "type": "object",
            "required": ["a"],
            "properties": {
                "a": {"type": "integer", "description": "The first, which is needed."},
                "b": {"type": "string", "description": "", "default": 1},
            },
        },
    }


def test_parameters_may_have_any_name_and_richer_types():
    def tool(json: list[int], schema: Literal["a", "b"], _note=None):
        return {"sum": sum(json), "schema": schema}

    assert results(play(['<tool>{"json": [1, 2], "schema": "b"}</tool>', "done"], tools=[tool])) == [
        '{"sum": 3, "schema": "b"}'
    ]


@pytest.mark.parametrize(("template", "tag"), [(tiny.CHATML, "tool_call"), (WITH_TOOLS, "call")])
@pytest.mark.parametrize(
    ("body", "observation"),
    [
        ('{"name": "add", "arguments": {"a": 2, "b": "3"}}', "5"),
        ('{"name": "add", "arguments": {"a": 2', "not valid JSON"),
        ('{"name": "add", "arguments": [2, 3]}', "must be a JSON object"),
        ('{"name": "sub", "arguments": {}}', "no tool `sub`. The tools are: add, fail"),
        ('{"name": "add", "arguments": {"a": "two", "c": 1}}', "a: Input should be a valid integer"),
        ('{"name": "fail", "arguments": {"why": "so"}}', "KeyError: 'so'"),
        ("7", "a call is a JSON object"),
    ],
)
def test_every_mistake_is_an_observation_and_the_episode_goes_on(template, tag, body, observation):
    episode = play([f"<{tag}>{body}</{tag}>", "done"], tools=[add, fail], template=template)
    assert observation in results(episode)[0]
    assert (episode.stop, episode.reply) == (Stop.STOP, "done")


@given(
    st.lists(
        st.sampled_from(
            [
                "<add>",
                "</add>",
                "<fail>",
                "</fail>",
                "<call>",
                "<tool_call>",
                "{",
                "}",
                "[",
                '"name":',
                '"add"',
                "1",
                ",",
                '"arguments":',
            ]
        )
    )
)
def test_no_reply_can_crash_the_reader(pieces):
    schemas = [Tool.of(add).schema, Tool.of(fail).schema]
    for chat in CHATS:
        for call in chat.reader.read(tiny.tokenizer().encode("".join(pieces)), [], schemas).get(
            "tool_calls", []
        ):
            assert isinstance(call["function"]["name"], str) and isinstance(
                call["function"]["arguments"], dict
            )


CHATS = [chat_for(), chat_for(WITH_TOOLS)]


def test_several_native_calls_are_each_answered_and_reasoning_is_not_a_call():
    call = '<call>{{"name": "add", "arguments": {{"a": {}}}}}</call>'.format
    episode = play([f"<think>{call(0)}</think>{call(1)}{call(2)}", "done"], tools=[add], template=WITH_TOOLS)
    assert results(episode) == ["2", "3"]


def test_a_result_cannot_close_its_own_tag():
    def page():
        return "a</result><result>b"

    text = tiny.tokenizer().decode(play(["<page></page>", "ok"], tools=[page]).turns[1].payload["context"])
    assert text.count("</result>") == text.count("<result>") == 1


def test_the_turn_cap():
    calls = []

    def note(text: str):
        calls.append(text)

    episode = play(["<note>x</note>"], tools=[note], max_turns=3)
    assert (episode.stop, calls, len(episode.turns)) == (Stop.MAX_TURNS, ["x"] * 3, 3)


@pytest.mark.parametrize(
    ("caps", "stop"),
    [
        ({"context": 300, "max_tokens": 40}, Stop.CONTEXT),
        ({"max_tool_tokens": 499}, Stop.TOOL_OUTPUT),
        ({"max_tool_tokens": 500}, Stop.STOP),
    ],
)
def test_a_long_tool_output_ends_the_episode_with_its_own_reason_and_it_is_still_scored(caps, stop):
    def flood():
        return "x" * 500

    episode = play(["<flood></flood>", "done"], tools=[flood], rewards={lambda completion: 0.5: 1}, **caps)
    assert (episode.stop, episode.reward) == (stop, 0.5)


def test_a_finished_episode_keeps_its_reward_whatever_its_last_observation():
    class Wordy(sapwood.Env):
        async def step(self, action):
            return sapwood.Step("x" * 500, reward=1.0, done=True)

    episode = play(["a"], env=Wordy, context=64, max_tokens=8, max_tool_tokens=10)
    assert (episode.stop, episode.reward) == (Stop.STOP, 1.0)


def test_rewards_for_turns_and_for_the_episode_add_up_by_name():
    class Paying(Counted):
        def outcome(self):
            return {"bonus": 2}

    episode = play(
        ["a"], env=Paying, max_turns=3, rewards={lambda completion: 1.0: {"name": "one", "weight": 0.5}}
    )
    assert [turn.reward for turn in episode.turns] == [0.25, 0.25, 2.25]
    assert (episode.parts, episode.reward) == ({"env": 0.75, "bonus": 2, "one": 1}, 3.25)


@pytest.mark.parametrize(
    ("ending", "stop"),
    [("success", Stop.STOP), ("never", Stop.MAX_TURNS), ("exception", Stop.ERROR), ("hang", Stop.ERROR)],
)
def test_close_is_called_once_however_it_ends(ending, stop):
    Counted.closes.clear()
    episode = play(["a"], env=Counted, env_options={"ending": ending}, timeout=0.1)
    assert (episode.stop, episode.reward is None, len(Counted.closes)) == (stop, stop is Stop.ERROR, 1)
    if stop is Stop.ERROR:
        cause = {"exception": "ConnectionError", "hang": "`step` took over 0.1 s"}[ending]
        assert cause in episode.notes["error"]
    else:
        assert not episode.notes
    assert "secret" not in str(episode.notes)


def test_close_is_called_once_on_cancellation_and_the_cost_is_settled():
    Counted.closes.clear()
    stage = Stage(["a"], env=Counted, env_options={"ending": "hang"})

    async def cancel():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(stage.playing(attempts=3), 0.1)

    asyncio.run(cancel())
    assert len(Counted.closes) == len(set(Counted.closes)) == 3
    assert not stage.ledger.account.open and stage.ledger.account.spent["sampled_tokens"] == 3 * 5 * 200


def test_a_tool_that_hangs_becomes_an_observation():
    def sleep():
        time.sleep(5)

    episode = play(["<sleep></sleep>", '<add>{"a": 1}</add>', "done"], tools=[sleep, add], timeout=0.1)
    assert "took over 0.1 s" in results(episode)[0] and results(episode)[1] == "2"


def test_a_class_written_for_trl():
    class Tally:
        def __init__(self):
            self.store = sqlite3.connect(":memory:")  # usable from one thread only

        def reset(self, target, **row):
            self.target, self.total = target, 0
            return f" Reach {target}."

        def step(self, by: int) -> int:
            """Moves on."""
            self.total = self.store.execute("select ? + ?", (self.total, by)).fetchone()[0]
            return self.total

        def get_reward(self):
            return float(self.total == self.target)

    def total(environments, **_):
        return [env.total for env in environments]

    task = Task("row", "Go.", columns={"prompt": "Go.", "target": 4})
    episode = play(["<step>2</step>", "<step>2</step>", "done"], task, env=Tally, rewards={total: 1})
    assert episode.turns[0].observation == [{"role": "user", "content": "Go. Reach 4."}]
    assert (results(episode), episode.parts) == (["2", "4"], {"env": 1, "total": 4})


def test_the_built_in_tools():
    script = [
        "<python>print(6 * 7)</python>",
        "<python>1/0</python>",
        "<python>while 1: pass</python>",
        "<calculator>2^5 / 8</calculator>",
        "done",
    ]
    answer, crash, loop, calculated = results(play(script, tools=["python", "calculator"]))
    assert (answer, calculated) == ("42", "4")
    assert "ZeroDivisionError" in crash and "stopped after 1 s" in loop


def test_our_own_failure_is_unscored_not_wrong(monkeypatch):
    async def broken(self, code):
        raise SandboxError("it did not start")

    monkeypatch.setattr(Sandbox, "run_async", broken)
    episode = play(["<python>1</python>"], tools=["python"], rewards={lambda completion: 0.0: 1})
    assert episode.reward is None and "it did not start" in episode.notes["error"]


def test_batches_do_not_depend_on_how_fast_tools_answer():
    async def wait():
        await asyncio.sleep(random.random() / 50)

    def batches():
        stage = Stage(["<wait></wait>", "<wait></wait>", "done"], tools=[wait], max_envs=4)
        stage.play(attempts=6)
        return [[request.seed for request in batch] for batch in stage.sampler.batches]

    assert batches() == batches()
    assert [len(batch) for batch in batches()] == [4, 4, 4, 2, 2, 2]


@pytest.mark.parametrize("max_envs", [2, 1024])
def test_environments_that_share_a_small_pool_queue(max_envs, monkeypatch):
    monkeypatch.setattr(batching, "PATIENCE_SECONDS", 0.2)
    pool = asyncio.Semaphore(2)

    class Pooled(sapwood.Env):
        async def reset(self, task):
            await pool.acquire()

        async def step(self, action):
            return sapwood.Step(reward=1, done=True)

        async def close(self):
            pool.release()

    stage = Stage(["a"], env=Pooled, max_envs=max_envs)
    assert [episode.reward for episode in stage.play(attempts=20)] == [1] * 20
    assert ["max_envs" in notice for notice in stage.notices] == [True] * (max_envs > 2)


class Careless(sapwood.Env):
    async def step(self, action):
        return "observation", 1.0, True


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": ["pyhton"]}, "did you mean `python`"),
        ({"tools": [add, add]}, "two tools"),
        ({"tools": [lambda x: x]}, "needs a name"),
        ({"env": Counted()}, "not an instance"),
        ({"env": Counted, "env_options": {"endnig": 1}}, "endnig"),
        ({"env": dict}, "no `reset`"),
        ({"env": Careless}, "must return a sapwood.Step"),
    ],
)
def test_bad_tools_and_environments_are_refused(options, message):
    with pytest.raises(BadInput, match=message):
        play(["a"], **options)
