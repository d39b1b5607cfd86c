"""How an outside agent's calls become an episode, and what its failures cost."""

import asyncio
import contextvars
import itertools
import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from sapwood.chat.calls import make_call
from sapwood.episode import GuidedTask, Link, Task
from sapwood.errors import BadInput
from sapwood.rollout.outside.branches import branch_count, token_counts
from support import templates
from support.outside import (
    END,
    QUESTION,
    TOOLS,
    call_text,
    chat_of,
    context,
    continues_from_ids,
    openai_client,
    play,
    play_group,
    post,
    say,
)

ALWAYS = itertools.repeat(f"ok{END}")
CALL = """
import json, os, sys, urllib.request
task = json.load(sys.stdin)
body = json.dumps({"messages": task["messages"], "max_tokens": 9}).encode()
url, key = os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages", {"x-api-key": os.environ["ANTHROPIC_API_KEY"]}
urllib.request.urlopen(urllib.request.Request(url, body, key))
"""


def user(text):
    return {"role": "user", "content": text}


def python(code):
    return {"command": [sys.executable, "-S", "-c", code]}


def processes_with(word):
    return [one for one in psutil.process_iter(["cmdline"]) if word in " ".join(one.info["cmdline"] or ())]


def test_what_sdks_change_still_matches():
    def agent(task, model):
        say(model, tools=TOOLS)
        call = {"id": "mine", "function": {"name": "add", "arguments": '{"a": 1.0, "b": 2}'}}
        result = {"role": "tool", "tool_call_id": "mine", "content": [{"type": "text", "text": "Error: no"}]}
        say(
            model,
            [*QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}, result],
            tools=TOOLS,
        )

    episode = play(agent, [f"<think>\nHm.\n</think>\n\n{call_text()}{END}", END], chat=chat_of("qwen3"))
    assert continues_from_ids(*episode.turns) and episode.turns[1].link == Link(0)
    assert [(call.error, call.malformed) for call in episode.failed_calls] == [("no", False)]


def test_each_way_of_branching_is_rendered_afresh_and_named():
    def agent(task, model):
        system = {"role": "system", "content": "Be brief."}
        start = [system, *QUESTION]
        reply = say(model, start)
        say(model, [*start, {"role": "assistant", "content": "edited"}, user("a")])
        say(model, [*start, reply, user("b")])
        say(model, [system, user("summary"), reply, user("c")])
        say(model, [system | {"content": "Now."}, user("summary"), reply, user("c")])
        say(model, [*start, reply, user("d")], tools=TOOLS)
        say(model, [user("a sub-agent")])
        say(model, [*start, reply, user("e")])

    episode = play(agent, ALWAYS, chat=chat_of(max_turns=8))
    assert [turn.link for turn in episode.turns] == [
        Link(None),
        Link(None, "a reply was rewritten"),
        Link(0),
        Link(None, "an earlier message was changed or removed"),
        Link(None, "the system message changed"),
        Link(None, "the tools changed"),
        Link(None, "a new conversation began"),
        Link(0),
    ]
    render = chat_of().template.tokenizer.apply_chat_template
    for turn in (episode.turns[index] for index in (1, 3, 4, 6)):
        assert context(turn) == render(turn.observation, add_generation_prompt=True, tokenize=False)
    assert "<|im_start|>user\nb" not in context(episode.turns[7])
    assert (branch_count(episode), episode.length) == (7, 8 * 3)
    assert [message["content"] for message in episode.messages] == [
        "Be brief.",
        "Which way?",
        "ok",
        "e",
        "ok",
    ]
    prefixes = {
        tuple(path[:end])
        for path in ([*turn.payload["context"], *turn.decisions] for turn in episode.turns)
        for end in range(1, len(path) + 1)
    }
    assert token_counts(episode)[0] == len(prefixes)


@pytest.mark.parametrize("family", ["qwen3_5_think", "gptoss", "llama3_1", "glm4moe", "gemma4", "gemma3"])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_familys_tool_loop_has_the_tokens_that_an_environment_gives(family, choice):
    chat = chat_of(family)

    class Env:
        tools = TOOLS

        def reset(self, task): ...

        def step(self, action):
            from sapwood import Step

            result = {"role": "tool", "name": "add", "content": "3"}
            return Step(result) if "tool_calls" in action else Step(done=True)

    def agent(task, model):
        message = say(model, tools=TOOLS, tool_choice=choice)
        result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "3"}
        return say(model, [*QUESTION, message, result], tools=TOOLS)["content"]

    call = {"role": "assistant", "content": "", "tool_calls": [make_call("add", {"a": 1, "b": 2})]}
    exchanges = [
        (QUESTION, call),
        ([{"role": "tool", "content": "3"}], {"role": "assistant", "content": "3"}),
    ]
    first, last = (turn.decisions.tolist() for turn in chat.encode_demonstration(exchanges, TOOLS))
    texts = [chat.template.decode(ids, True) for ids in (first, last)]
    expected = templates.play(chat, texts, env=Env)
    if choice == "required":
        texts[0] = texts[0][texts[0].index("add") :]
    episode = play(agent, texts, chat=chat)
    assert episode.answer == "3" and context(episode.turns[1], chat) == context(expected.turns[1], chat)


def test_rewards_get_the_final_answer_and_the_messages():
    seen = []

    def reward(reply, messages):
        seen.append((reply, [message["content"] for message in messages]))
        return 1

    def agent(task, model):
        task.messages.insert(0, {"role": "system", "content": "Mine."})
        return say(model, task.messages)["content"].upper()

    task = Task("row 1", list(QUESTION), answer="OK")
    episodes = play_group(agent, ALWAYS, task=task, size=2, rewards={reward: 1, "exact": 1})
    assert seen == [("OK", ["Mine.", "Which way?", "OK"])] * 2 and task.messages == QUESTION
    assert [episode.reward for episode in episodes] == [2, 2]


@pytest.mark.parametrize(
    ("result", "parts"), [(0.5, {"agent": 0.5}), (True, {"agent": 1}), ({"a": 1, "b": 2}, {"a": 1, "b": 2})]
)
def test_an_agent_may_return_its_reward(result, parts):
    async def agent(task, model):
        async with openai.AsyncOpenAI(base_url=model.base_url, api_key=model.api_key) as client:
            await client.chat.completions.create(model=model.name, messages=task.messages)
        return result

    episode = play(agent, ALWAYS)
    assert (episode.parts, episode.reward) == (parts, sum(parts.values()))


def test_a_demonstration_is_played_through_the_agent():
    task = GuidedTask.of(Task("row 1", "Which way?"), ["Left."])
    episode = play(lambda task, model: say(model)["content"] + say(model)["content"], ALWAYS, task=task)
    assert episode.reply == "Left.ok" and [turn.given for turn in episode.turns] == [True, False]


@pytest.mark.parametrize(("limit", "stop"), [({"max_turns": 2}, "max_turns"), ({"context": 350}, "context")])
def test_a_limit_ends_the_episode_with_an_error_that_is_not_retried(limit, stop):
    requests = []

    def agent(task, model):
        hooks = {"request": [requests.append]}
        client, messages = openai_client(model, http_client=openai.DefaultHttpxClient(event_hooks=hooks)), []
        try:
            while True:
                messages.append(user("a" * 70))
                messages.append(
                    client.chat.completions.create(model="m", messages=messages).choices[0].message
                )
        finally:
            requests.append(post(model, {"messages": QUESTION}).status_code)

    (episode,) = play_group(agent, ALWAYS, chat=chat_of(**limit), rewards={lambda reply: reply == "ok": 1})
    assert (episode.stop, episode.reward, len(episode.turns)) == (stop, 1, 2)
    assert len(requests) == 4 and requests[-1] == 400


def test_each_failure_costs_one_episode_and_says_why():
    released, late = threading.Event(), []

    async def blocks_its_loop():
        released.wait(60)

    def calls_late(model):
        released.wait(60)
        late.append(post(model, {"messages": QUESTION}).status_code)

    def repeats_a_bad_request(model):
        while True:
            post(model, {"messages": QUESTION, "logprobs": True})

    def waits_for_a_process(model):
        subprocess.run([sys.executable, "-c", "import time; time.sleep(99)  # left by an agent"])

    def leaves_a_process(model):
        subprocess.Popen([sys.executable, "-c", "import time; time.sleep(99)  # left by an agent"])
        return 1

    def leaves_a_process_from_a_tool(model):
        with ThreadPoolExecutor(1) as pool:  # This is how frameworks run a tool.
            return pool.submit(contextvars.copy_context().run, leaves_a_process, model).result()

    def spins():
        try:
            while True:
                time.sleep(0.01)
        finally:
            late.append("interrupted")

    ways = {
        "ZeroDivisionError": lambda model: 1 / 0,
        "sys.exit(3)": lambda model: sys.exit(3),
        "must return text": lambda model: ["a"],
        "not a finite number": lambda model: float("nan"),
        "rollout.timeout": lambda model: asyncio.sleep(60),
        "over 2 s": lambda model: blocks_its_loop(),
        "took over": waits_for_a_process,
        "to call the model": repeats_a_bad_request,
        "or end": calls_late,
        "call the model or": lambda model: asyncio.to_thread(spins),
        "returned a reward": lambda model: 10**400,
        "fine": leaves_a_process,
        "fine in a tool": leaves_a_process_from_a_tool,
    }

    def agent(task, model):
        if task.prompt == "never called":
            return 1
        if task.prompt == "logit_bias":
            return post(model, {"messages": QUESTION, "logit_bias": {"1": 1}}).text
        say(model)
        if task.prompt == "outlasts":  # It looks while the run goes on.
            for _ in range(3):
                time.sleep(0.1)
                say(model)
            return float(not processes_with("left by an agent"))
        return ways[task.prompt](model)

    causes = [*ways, "never called", "logit_bias", "outlasts"]
    episodes = play_group(agent, ALWAYS, task=[Task("a", cause) for cause in causes], chat=chat_of(timeout=2))
    assert "interrupted" in late
    released.set()
    for cause, episode in zip(causes, episodes, strict=True):
        if cause in ("fine", "fine in a tool", "outlasts"):
            assert episode.reward == 1, episode.notes
        else:
            assert episode.reward is None and cause in episode.notes["error"]


def test_a_key_opens_only_its_own_episode_and_only_while_it_runs():
    models, ended = {}, threading.Event()

    def agent(task, model):
        models[task.prompt] = model
        say(model, [user(task.prompt)])
        if task.prompt == "first":
            ended.set()
            return
        assert ended.wait(10)
        say(type(model)(models["first"].base_url, model.api_key, "m"), [user("with my key")])
        assert post(models["first"], {"messages": QUESTION}).status_code == 401

    first, second = play_group(agent, ALWAYS, task=[Task("a", "first"), Task("b", "second")])
    assert (len(first.turns), len(second.turns), second.stop) == (1, 2, "stop"), second.notes


def test_parallel_calls_are_ordered_by_content_and_not_by_arrival():
    def agent(task, model):
        def ask(number):
            time.sleep(0.002 * (number if task.prompt == "up" else 3 - number))
            return say(model, [user(str(number))])

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(ask, range(4)))

    up, down = play_group(agent, ALWAYS, task=[Task("a", "up"), Task("b", "down")])
    assert len(up.turns) == 4 and list(map(context, up.turns)) == list(map(context, down.turns))


def test_a_command_gets_the_task_without_its_answer_and_prints_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:1")
    before = dict(os.environ)
    columns = {"question": "Q", "Final Answer": "secret", "meta": {"gold": "secret"}, "level": 2}
    code = CALL + "print(json.dumps([task, os.getcwd(), os.environ['OPENAI_AGENTS_DISABLE_TRACING']]))"
    task = Task("row 1", "Q", "secret", columns, seed=5)
    episode = play(python(code) | {"folder": str(tmp_path)}, ALWAYS, task=task, answer_column="meta.gold")
    given = {"prompt": "Q", "messages": [user("Q")], "columns": {"question": "Q", "level": 2}, "seed": 5}
    assert json.loads(episode.reply) == [given | {"model": "tiny"}, str(tmp_path), "1"]
    assert dict(os.environ) == before


def test_a_command_that_fails_says_why_and_leaves_no_process():
    code = f"""{CALL}
import subprocess, time
subprocess.run("setsid sleep 98765 &", shell=True)
exec(task["prompt"])
"""
    ways = {
        "pass": None,
        "sys.exit('it broke')": "status 1: it broke",
        "os.kill(os.getpid(), 9)": "status 137",
        "time.sleep(99)": "rollout.timeout",
        "print('a' * 2**21)": "over 1 MiB",
    }
    tasks = [Task("a", way) for way in ways]
    episodes = play_group(python(code), ALWAYS, task=tasks, chat=chat_of(timeout=3))
    for cause, episode in zip(ways.values(), episodes, strict=True):
        assert cause in episode.notes["error"] if cause else episode.reply == "ok"
    assert not processes_with("sleep 98765")


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        ({"command": ["no-such-program"]}, "`no-such-program` is not found"),
        (lambda task: 1, r"\(task, model\)"),
    ],
)
def test_an_agent_that_could_never_run_is_refused(agent, message):
    with pytest.raises(BadInput, match=message):
        play_group(agent, ALWAYS)
