"""`sapwood serve`, as the official client sees it."""

import asyncio
import contextlib
import math
import signal
import subprocess
import sys

import httpx
import psutil
import pytest

from sapwood.episode import Task
from sapwood.features.openenv.serving import server
from sapwood.features.optimizer.baselines import SETTINGS
from sapwood.features.optimizer.env import OptimizerEnv
from support.openenv_servers import GenericEnvClient, served, wait_until
from support.runs import command

ACTION = {"lr_scale": 0.05, "momentum_coef": 0.9, "grad_clip_threshold": 1.0, "weight_decay_this_step": 0.0}


@pytest.fixture(scope="module")
def optimizer():
    with served("optimizer") as url:
        yield url


def connect(url):
    return GenericEnvClient(url).sync()


def test_16_episodes_at_once_equal_each_alone(optimizer):
    async def remote(seed, together):
        async with GenericEnvClient(optimizer) as client:
            results = [await client.reset(seed=seed)]
            await together.wait()
            while not results[-1].done:
                results.append(await client.step(ACTION))
        return [{**result.observation, "reward": result.reward, "done": result.done} for result in results]

    async def local(seed):
        env = OptimizerEnv()
        observations = [await env.reset(Task("", "", seed=seed))]
        while not observations[-1]["done"]:
            observations.append((await env.step(ACTION)).observation)
        return observations

    async def compare():
        together = asyncio.Barrier(16)
        at_once = await asyncio.gather(*(remote(seed, together) for seed in range(16)))
        assert at_once == [await remote(seed, asyncio.Barrier(1)) for seed in range(16)]
        assert at_once == [await local(seed) for seed in range(16)]
        return at_once

    episodes = asyncio.run(compare())
    assert len({episode[-1]["loss"] for episode in episodes}) == 16
    assert all(episode[-1]["metadata"]["action_log"] == [ACTION] * (len(episode) - 1) for episode in episodes)


def test_the_schema_and_the_ways_to_name_a_task(optimizer):
    schema = httpx.get(f"{optimizer}/schema", trust_env=False).json()
    assert set(schema["action"]["properties"]) == {*ACTION, "metadata"}
    assert " ".join(schema["observation"]["properties"]) == (
        "loss step_count grad_norm steps_to_threshold perplexity done reward metadata"
    )
    with connect(optimizer) as client:
        numbered = client.reset(seed=1, task_id=60)
        assert client.reset(seed=1, task_spec=numbered.metadata["task_spec"]) == numbered
        assert client.reset(seed=1, task_id=61) != numbered
        first = client.reset(episode_id="mine")
        assert client.step(ACTION | {"metadata": {}}).observation["step_count"] == 1
        state = client.state()
        assert (state["episode_id"], state["step_count"]) == ("mine", 1)
        assert client.reset(seed=state["seed"]) == first


def test_a_client_can_ask_for_the_baselines_curves_on_its_task(optimizer):
    with connect(optimizer) as client:
        assert "baselines" not in client.reset(seed=1, task_id=60).metadata
        first = client.reset(seed=1, task_id=60, baselines=True)
        curves = first.metadata["baselines"]
        assert set(curves) == {"Adam", "AdamW", "SGD with momentum"}
        # A client that takes SGD's own actions must retrace its curve.
        action = dict(
            zip(("lr_scale", "momentum_coef"), SETTINGS["sinusoid"]["SGD with momentum"], strict=False)
        )
        losses = [first.observation["loss"], *(client.step(action).observation["loss"] for _ in range(5))]
        assert losses == pytest.approx(curves["SGD with momentum"][:6], rel=1e-3)


def test_mistakes_get_clear_errors_and_change_nothing(optimizer):
    with connect(optimizer) as client:
        with pytest.raises(RuntimeError, match="call reset first"):
            client.step(ACTION)
        for arguments, words in [
            ({"task_id": 10**6}, "unknown task 1000000"),
            ({"task_spec": {"hidden": 10**9}}, "hidden.*less than or equal to 64"),
            ({"task_spec": {"type": "slm", "width": 4096}}, "width.*less than or equal to 128"),
            ({"task_spec": {"note": "x" * 2**20}}, "at most 1 MiB"),
            ({"type": "cosine"}, "cosine"),
            ({"seed": "one"}, "seed: must be a whole number"),
        ]:
            with pytest.raises(RuntimeError, match=words):
                client.reset(**arguments)
        client.reset(seed=3)
        expected = client.step(ACTION)
        client.reset(seed=3)
        for change, words in [
            ({"lr_scale": 2}, r"action.lr_scale: .*less than or equal to 1 \(got 2\)"),
            ({"momentum_coef": math.nan}, "momentum_coef.*finite"),
            ({"grad_clip_threshold": math.inf}, "grad_clip_threshold.*finite"),
            ({"lr": 0.1}, "action.lr: Extra"),
        ]:
            with pytest.raises(RuntimeError, match=words):
                client.step(ACTION | change)
        assert client.step(ACTION) == expected
        while not client.step(ACTION).done:
            pass
        with pytest.raises(RuntimeError, match="the episode has ended"):
            client.step(ACTION)
        client.reset(seed=3)
        assert client.step(ACTION) == expected
    stateless = httpx.post(f"{optimizer}/step", json={"action": ACTION}, trust_env=False)
    assert stateless.status_code == 400 and "/ws" in stateless.text
    assert httpx.post(f"{optimizer}/reset", content=b" " * (2**20 + 1), trust_env=False).status_code == 413


@pytest.mark.parametrize(
    "headers", [{"Origin": "http://localhost:3000"}, {"Origin": "null"}, {"Sec-Fetch-Site": "cross-site"}]
)
def test_a_web_page_cannot_drive_it(optimizer, headers):
    assert httpx.post(f"{optimizer}/reset", headers=headers, trust_env=False).status_code == 403
    with pytest.raises(ConnectionError, match="403"), GenericEnvClient(optimizer, headers=headers).sync():
        pass


def test_only_loopback_names_are_answered(optimizer):
    def status(**headers):
        return httpx.get(f"{optimizer}/health", headers=headers, trust_env=False).status_code

    assert status(Host="page.invalid", Origin="http://page.invalid") == status(Host="page.invalid") == 403
    assert status(Host="localhost:9") == status(Origin=optimizer) == 200


def test_a_client_over_the_limit_is_told_so(monkeypatch):
    monkeypatch.setattr(server, "MAX_SESSIONS", 2)
    with served("optimizer") as url, connect(url) as one, connect(url) as two:
        one.reset(), two.reset()
        with pytest.raises(RuntimeError, match="2/2"), connect(url) as three:
            three.reset()
        assert one.step(ACTION).observation["step_count"] == 1


def test_a_recipe_is_its_tasks_tools_and_rewards(tmp_path):
    rows = "".join(f'{{"prompt": "Double {n}", "answer": "{2 * n}"}}\n' for n in range(10))
    (tmp_path / "rows.jsonl").write_text(rows)
    (tmp_path / "sums.toml").write_text(
        'tools = ["calculator"]\n[data]\ntrain = "rows.jsonl"\neval_fraction = 0.2\n[rewards]\nexact = 0.5\n'
    )
    with served(tmp_path / "sums.toml", "rollout.max_turns=3") as url, connect(url) as client:

        def prompt(**arguments):
            return client.reset(**arguments).observation["messages"][0]["content"]

        train = {prompt(seed=seed) for seed in range(20)}
        assert len(train) == 8 and prompt(split="held_out", task_id=1) not in train
        for arguments in ({"task_id": 8}, {"split": "test"}, {"prompt": "Mine"}):
            with pytest.raises(RuntimeError, match=next(iter(arguments))):
                client.reset(**arguments)

        number = int(prompt(task_id=5).split()[1])
        call = {"function": {"name": "calculator", "arguments": '{"expression": "1 + 1"}'}}
        assert client.step({"tool_calls": [call]}).observation["messages"][0]["content"] == "2"
        worked = client.step({"content": f"<calculator>2 * {number}</calculator>"})
        assert (worked.reward, worked.done) == (0, False)
        last = client.step({"content": worked.observation["messages"][0]["content"]})
        assert (last.reward, last.done, last.metadata) == (0.5, True, {"stop": "stop", "parts": {"exact": 1}})
        client.reset(task_id=5)
        assert client.step({"content": "-1"}).reward == 0


COUNTER = """
from pathlib import Path

class Counter:
    def reset(self, goal=0, **row):
        self.goal, self.count = goal, 0
        return f"Count to {goal}."

    def add(self, amount: int) -> int:
        "Adds to the count."
        self.count += amount
        return self.count

    def get_reward(self):
        return 1 / (self.count == self.goal)

    def close(self):
        Path(__file__).with_name(f"closed {self.goal}").touch()
"""


def test_a_trl_class_is_served_and_closed_however_its_episode_ends(tmp_path):
    (tmp_path / "counter.py").write_text(COUNTER)
    reports = []
    with served(f"{tmp_path}/counter.py:Counter", report=reports.append) as url, connect(url) as client:
        client.reset(goal=1)
        with pytest.raises(RuntimeError, match="the environment failed: division by zero"):
            client.step({"content": "Done."})
        first = client.reset(goal=2).observation
        assert first["messages"][0]["content"] == "Count to 2."
        assert [tool["function"]["name"] for tool in first["tools"]] == ["add"]
        client.step({"content": "<add>2</add>"})
        assert client.step({"content": "Done."}).reward == 1
        client.reset(goal=3), client.reset(goal=4)
        client.close()
        wait_until(lambda: len(list(tmp_path.glob("closed *"))) == 4)
    assert len(reports) == 1 and "get_reward" in reports[0]


def test_bad_input_exits_with_2(optimizer, capsys):
    for words, message in [
        (["optimiser"], "did you mean `optimizer`"),
        (["optimizer", "env_options.size=3"], "env_options: do not fit"),
        (["optimizer", "env_options.type=cosine"], "cosine"),
        (["optimizer", "--port", optimizer.rpartition(":")[2]], "cannot be used"),
    ]:
        assert command("serve", "--port", 0, *words) == 2
        assert message in capsys.readouterr().err


def test_the_command_serves_agent_and_a_signal_leaves_no_child():
    async def play_and_stop(url):
        async with GenericEnvClient(url) as client:
            await client.reset(task_id=0)
            result = await client.step({"content": "<python>print(6 * 7)</python>"})
            assert result.observation["messages"][0]["content"] == "42"
            assert (await client.step({"content": "It is -1."})).metadata["parts"] == {"math": 0}
            await client.reset(task_id=0)
            idle = set(process.children(recursive=True))
            busy = asyncio.ensure_future(client.step({"content": "<python>while True: pass</python>"}))
            await asyncio.to_thread(wait_until, lambda: set(process.children(recursive=True)) - idle)
            children = process.children(recursive=True)
            process.send_signal(signal.SIGTERM)
            await asyncio.gather(busy, return_exceptions=True)
            return children

    words = [sys.executable, "-m", "sapwood", "serve", "agent", "sandbox.seconds=100", "--port", "0"]
    process = psutil.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    try:
        children = asyncio.run(play_and_stop(process.stdout.readline().strip()))
        errors = process.communicate(timeout=60)[1]
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    assert process.returncode == 130 and "128 clients" in errors and "Traceback" not in errors

    def is_alive(child):
        with contextlib.suppress(psutil.NoSuchProcess):
            return child.status() != psutil.STATUS_ZOMBIE

    wait_until(lambda: not any(map(is_alive, children)))
