"""Whole runs with an outside agent, and `sapwood chat` on their results."""

import io
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import torch

import sapwood
from sapwood.errors import BadInput
from sapwood.learner.local import LocalLearner
from sapwood.trainer import serving
from support import runs, tiny
from support.inference_server import KEY, KEY_ENV, Vllm
from support.outside import TOOLS, anthropic_client, openai_client, say
from support.pages import ROOT
from support.scripts import AGENT, WITH_TOOLS


def user(text):
    return {"role": "user", "content": text}


def branching(task, model):
    """Asks two sub-agents at once, goes on with its first conversation, and then sums that up."""
    first = say(model, task.messages)
    with ThreadPoolExecutor(2) as pool:
        helpers = list(pool.map(lambda text: say(model, [user(text)])["content"], ["left", "right"]))
    last = say(model, [*task.messages, first, user("".join(helpers))])
    return say(model, [user("Summary."), last, user("So?")])["content"]


def test_an_sdk_loop_gives_the_run_that_an_environment_gives(settings_for, tmp_path):
    class Twice:
        def reset(self, task):
            self.turns = 0

        def step(self, action):
            self.turns += 1
            return sapwood.Step("Go on.", done=self.turns == 2)

    def agent(task, model):
        client, messages = openai_client(model), task.messages
        for _ in range(2):
            request = {"model": model.name, "messages": messages, "temperature": 0, "stop": stops}
            choice = client.chat.completions.create(**request).choices[0]
            if choice.finish_reason == "length":
                return
            messages += [choice.message, user("Go on.")]

    stops = list("0123456789abcdefghijklmnopqrstuvwxyz")
    common = {"steps": 2, "rollout": {"stop": stops, "max_turns": 2}}
    with_env = sapwood.train(**settings_for(env=Twice, out=tmp_path / "env", **common)).path
    with_agent = sapwood.train(**settings_for(agent=agent, **common)).path
    ids = [
        [[turn["decisions"] for turn in one["turns"]] for one in runs.episodes(run)]
        for run in (with_env, with_agent)
    ]
    assert ids[0] == ids[1] and {len(turns) for turns in ids[0]} == {1, 2}
    weights = runs.exported(with_env)
    assert all(torch.equal(weight, weights[name]) for name, weight in runs.exported(with_agent).items())


def test_each_token_of_a_branching_agent_gets_the_plain_models_gradient(settings_for, models, monkeypatch):
    seen = {}
    update = LocalLearner.update

    def recording(learner, objective, targets, *rest):
        step = learner.optimizer.step
        gradients = lambda: {name: one.grad.to_dense().clone() for name, one in learner.parameters.items()}  # noqa: E731
        learner.optimizer.step = lambda: (seen.update(targets=targets, gradients=gradients()), step())[1]
        return update(learner, objective, targets, *rest)

    monkeypatch.setattr(LocalLearner, "update", recording)
    changes = {"optimizer": {"max_grad_norm": 1e9}, "algorithm": {"name": "grpo"}}
    run = sapwood.train(**settings_for(agent=branching, steps=1, **changes)).path
    (line,) = runs.lines(run)
    assert (line["episodes"], line["turns"]) == (8, 5) and line["logprob_gap"] < 1e-4

    plain = tiny.plain_model(models())
    for target in seen["targets"]:
        turns = target.episode.turns
        logprobs = torch.cat(
            [tiny.plain_logprobs(plain, one.payload["context"], one.decisions) for one in turns]
        )
        (-target.advantage * logprobs.mean() / 8).backward()  # GRPO takes one mean for each episode.
    assert seen["targets"]
    for name, parameter in plain.named_parameters():
        (ours,) = (gradient for key, gradient in seen["gradients"].items() if key.endswith(name))
        torch.testing.assert_close(ours, parameter.grad, atol=1e-5, rtol=1e-3)


def test_a_parallel_agent_repeats_and_resumes_bit_for_bit(settings_for, tmp_path):
    settings = settings_for(agent=branching, steps=2, data={"eval": None, "eval_fraction": 0})
    whole = sapwood.train(**settings | {"out": tmp_path / "whole"}).path
    runs.interrupt_after(1, settings)
    runs.assert_same_run(whole, sapwood.train(**settings).path)


def test_stages_ppo_dpo_and_sampling_ahead(settings_for):
    stages = [
        {"algorithm": {"name": "ppo"}, "steps": 1},
        {"algorithm": {"name": "dpo"}, "steps": 1},
        {"rollout": {"max_staleness": 1}, "steps": 2},
        {"agent": "none", "steps": 1},
    ]
    settings = settings_for(agent=branching, stages=stages, data={"eval": None, "eval_fraction": 0})
    del settings["steps"]
    lines = runs.lines(sapwood.train(**settings).path)
    assert [(line["turns"], line["unscored"]) for line in lines] == [(5, 0)] * 4 + [(1, 0)]
    assert all(line["grad_norm"] > 0 for line in lines)


def test_an_inference_server_samples_for_an_agent(settings_for, models, monkeypatch):
    monkeypatch.setenv(KEY_ENV, KEY)
    server = Vllm(models(seed=1))
    try:
        rollout = {"prompts": 1, "context": 512}
        run = sapwood.train(**settings_for(agent=branching, engine=server.engine, steps=1, rollout=rollout))
    finally:
        server.close()
    (line,) = runs.lines(run.path)
    assert line["turns"] == 5 and line["logprob_gap"] < 1e-4


def test_256_agents_of_which_a_tenth_fail_lose_no_other_episode(settings_for):
    everyone, released = threading.Barrier(256), threading.Event()

    def agent(task, model):
        everyone.wait(60)
        number = int(task.prompt)
        reply = say(model, task.messages)
        if number % 20 == 0:
            raise RuntimeError("it crashed")
        if number % 40 == 10:
            subprocess.run(["sleep", "97531"])
        if number % 20 == 10:
            released.wait(100)
        return say(model, [*task.messages, reply, user("More.")])["content"]

    data = {"train": [str(number) for number in range(128)], "eval": None, "eval_fraction": 0}
    rollout = {"prompts": 128, "group_size": 2, "timeout": 3}
    run = sapwood.train(**settings_for(agent=agent, steps=1, data=data, rollout=rollout))
    released.set()
    lost = [one for one in runs.episodes(run.path) if one["reward"] is None]
    assert sorted(int(one["turns"][0]["observation"][0]["content"]) for one in lost) == sorted(
        [*range(0, 128, 10)] * 2
    )
    assert sum("it crashed" in one["notes"]["error"] for one in lost) == 14
    assert not any("97531" in one.cmdline() for one in psutil.Process().children(recursive=True))


def test_the_agents_sdk_example_trains_a_step_with_its_handoff(models, tmp_path, monkeypatch):
    """A random model calls no tool, so the first reply of each episode is given."""
    model = models(template=WITH_TOOLS, max_position_embeddings=4096)
    handoff = '<call>{"name": "transfer_to_returns", "arguments": {}}</call>'
    rows = [{"prompt": "Broken.", "demonstration": [handoff], "order": 1, "change": {"status": "refunded"}}]
    run = sapwood.train(
        ROOT / "examples/agents/tickets.toml",
        agent=f"{ROOT}/examples/agents/with_agents_sdk.py:run",
        model=model,
        out=tmp_path / "run",
        steps=1,
        data={"train": rows, "eval": None, "eval_fraction": 0},
        eval={"by": None},
        rollout={"prompts": 1, "group_size": 2, "max_tokens": 4},
        algorithm={"name": "sft", "min_reward": 0},
    )
    (episode,) = runs.episodes(run.path)
    assert [turn["observation"][0]["content"][:10] for turn in episode["turns"]] == [
        "You sort t",
        "You settle",
    ]
    assert episode["trained"] and runs.lines(run.path)[0]["grad_norm"] > 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"agent": "agent.js"}, "agent: give file.py:function"),
        ({"agent": {"comand": ["a"]}}, "agent: unknown key `comand`; did you mean `command`"),
        ({"agent": {"command": "node a.js"}}, "agent: command: Input should be a valid list"),
        ({"agent": branching, "tools": ["calculator"]}, "remove `tools`"),
        ({"agent": {"command": ["true"]}, "rewards": {}}, r"\[rewards\] is empty"),
    ],
)
def test_bad_settings(settings_for, changes, message):
    with pytest.raises(BadInput, match=message):
        sapwood.train(**settings_for() | changes)


def test_a_resume_notices_that_a_commands_code_has_changed(models, tmp_path, capsys):
    recipe = runs.write_recipe(tmp_path, models(), extra='agent = { command = ["sh", "agent.sh"] }')
    body = '{"messages": [{"role": "user", "content": "a"}]}'
    code = "import os, sys, urllib.request as r; e = os.environ; r.urlopen(r.Request(e['OPENAI_BASE_URL'] + "
    code += "'/chat/completions', sys.argv[1].encode(), {'x-api-key': e['OPENAI_API_KEY']}))"
    (tmp_path / "agent.sh").write_text(f"{sys.executable} -S -c \"{code}\" '{body}'\n")
    small = ["rollout.prompts=1", "data.eval_limit=1"]
    assert runs.command("train", recipe, "steps=1", *small) == runs.command("verify", tmp_path / "run") == 0
    (tmp_path / "agent.sh").write_text("true\n")
    assert runs.command("train", recipe, "steps=2", *small) == 2
    assert "agent" in capsys.readouterr().err


@pytest.fixture(scope="module")
def trained(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("agent")
    (folder / "agent.py").write_text(AGENT)
    assert (
        runs.command("train", runs.write_recipe(folder, models(), 'agent = "agent.py:run"'), "steps=1") == 0
    )
    return folder


def test_check_shows_the_branches_and_warns_of_rewriting(trained, capsys):
    assert runs.command("check", trained / "recipe.toml", f"out={trained / 'other'}") == 0
    report = capsys.readouterr().out
    assert "2.0 calls in 2.0 branches" in report and "defeats sharing: the system message changed" in report
    assert "[the system message changed, so the context starts again]" in report


def test_the_trained_agent_runs_unchanged_against_the_served_result(trained):
    expected = runs.lines(trained / "run/episodes", "eval-000001-held_out.jsonl")
    command = [sys.executable, "-m", "sapwood", "chat", trained / "run", "--port", "0"]
    names = {}
    exec(AGENT, names)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = re.search(r"http://\S+", server.stdout.readline())[0]
            model = SimpleNamespace(base_url=url, api_key="any", name="m")
            for episode in expected:
                messages = episode["turns"][0]["observation"]
                task = SimpleNamespace(prompt=messages[1]["content"][: len(messages[1]["content"]) // 20])
                assert names["run"](task, model) == episode["agent_answer"]
            first = say(model, messages)["content"]
            assert openai_client(model).responses.create(model="m", input=messages).output_text == first
            request = {"system": messages[0]["content"], "messages": messages[1:], "max_tokens": 6}
            assert anthropic_client(model).messages.create(model="m", **request).content[0].text == first
        finally:
            server.send_signal(signal.SIGTERM)
        assert server.wait(30) == 130


def test_the_server_counts_the_tokens_that_it_told_its_clients(trained):
    command = [sys.executable, "-m", "sapwood", "chat", trained / "run", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = re.search(r"http://\S+", server.stdout.readline())[0]
            create = openai_client(SimpleNamespace(base_url=url, api_key="any")).chat.completions.create
            usages = [create(model="m", messages=[user("Hi " * n)], max_tokens=n).usage for n in (1, 5)]
        finally:
            server.send_signal(signal.SIGTERM)
        printed = server.communicate(timeout=30)[0]
    prompt = sum(usage.prompt_tokens for usage in usages)
    completion = sum(usage.completion_tokens for usage in usages)
    assert printed == f"Replies: 2. Prompt tokens: {prompt}. Completion tokens: {completion}.\n"


def test_chat_uses_the_system_message_and_the_tools_of_training(settings_for, monkeypatch, capsys):
    def agent(task, model):
        say(model, [{"role": "system", "content": "Be kind."}, *task.messages], tools=TOOLS[:1])

    run = sapwood.train(**settings_for(agent=agent, steps=1)).path
    calls, complete = [], serving.LoadedModel.complete

    async def with_forced_calls(model, call):
        calls.append(call)
        forced = {1: "<add>{}</add>", 2: "<calculator>6 * 7</calculator>"}.get(len(calls), "")
        return await complete(model, replace(call, prefill=forced))

    monkeypatch.setattr(serving.LoadedModel, "complete", with_forced_calls)
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\ntyped\n\nAgain\n"))
    assert runs.command("chat", run, "agent=none", "tools=calculator", "rollout.max_tokens=1") == 0
    assert [message["content"] for message in calls[2].messages if message["role"] != "assistant"] == [
        "Be kind.",
        "Hello",
        "typed",
        "42",
    ]
    assert [tool["function"]["name"] for tool in calls[0].tools] == ["add", "calculator"]
    assert [message["content"] for message in calls[3].messages] == ["Be kind.", "Again"]
    assert 'calculator({"expression": "6 * 7"})' in capsys.readouterr().out
