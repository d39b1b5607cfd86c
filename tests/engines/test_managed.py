"""Runs in which Sapwood starts and stops the inference server."""

import argparse
import json
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

import sapwood
from sapwood.engines.servers import managed
from sapwood.engines.servers.config import EngineConfig
from sapwood.errors import BadInput, RunFailed
from sapwood.learner.local import LocalLearner
from support import runs
from support.inference_server import Sglang, Vllm

PROGRAM = [sys.executable, "-S", str(Path(__file__).parents[1] / "support" / "server_program.py")]


def vllm_flags():
    """These are the names and the choices in vLLM's source."""
    parser = argparse.ArgumentParser(exit_on_error=False)
    for name in ("--max-model-len", "--gpu-memory-utilization", "--logprobs-mode", "--generation-config"):
        parser.add_argument(name)
    for name in ("--enable-lora", "--enable-sleep-mode", "--enforce-eager", "--disable-uvicorn-access-log"):
        parser.add_argument(name, action="store_true")
    parser.add_argument("--max-lora-rank", type=int, choices=[1, 8, 16, 32, 64, 128, 256, 320, 512])
    return parser


class Host:
    """Starts a test server with what the program was given, as soon as it has been started."""

    def __init__(self, order):
        self.order, self.faults, self.server, self.is_over = order, (), None, False
        self.thread = threading.Thread(target=self._serve_when_ordered)
        self.thread.start()

    def _serve_when_ordered(self):
        while not self.order.exists():
            if self.is_over:
                return
            time.sleep(0.01)
        self.given = given = json.loads(self.order.read_text())
        is_vllm, env = "VLLM_API_KEY" in given["env"], given["env"]
        parser = vllm_flags()
        for name in ("serve", "folder", "--dtype", "--host", "--port", "--context-length"):
            parser.add_argument(name)
        self.flags = flags = parser.parse_args(given["words"])
        if is_vllm:
            self.faults += ("raw_logprobs",) * (flags.logprobs_mode != "processed_logprobs")
            self.faults += ("no_control",) * (env["VLLM_SERVER_DEV_MODE"] != "1")
            self.faults += ("never_sleeps",) * (not flags.enable_sleep_mode)
        takes_adapters = flags.enable_lora and env["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] == "1"
        kind = type("Started", (Vllm,), {"max_lora_rank": takes_adapters and flags.max_lora_rank})
        self.server = (kind if is_vllm else Sglang)(
            flags.folder,
            *self.faults,
            context=int(flags.max_model_len or flags.context_length),
            dtype=getattr(torch, flags.dtype),
            port=int(flags.port),
            key=env["VLLM_API_KEY" if is_vllm else "SGLANG_ADMIN_API_KEY"],
        )

    def assert_no_process_is_left(self):
        deadline = time.monotonic() + 10
        while any(map(psutil.pid_exists, self.given["pids"])):
            assert time.monotonic() < deadline
            time.sleep(0.05)


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setenv("SAPWOOD_TEST_ORDER", str(tmp_path / "order.json"))
    host = Host(tmp_path / "order.json")
    yield host
    host.is_over = True
    host.thread.join()
    if host.server:
        host.server.close()


@pytest.fixture
def train(settings_for):
    def run(engine=None, **changes):
        engine = {"name": "vllm", "command": PROGRAM} | (engine or {})
        rollout, data = {"prompts": 1, "context": 512, "temperature": 0.8}, {"eval": None, "eval_fraction": 0}
        rewards = [lambda completion: sum(completion.encode()) / 1000]
        settings = settings_for(
            engine=engine, steps=2, rollout=rollout, data=data, rewards=rewards, **changes
        )
        return runs.lines(sapwood.train(**settings).path)

    return run


def test_with_lora_only_the_adapter_is_sent_and_the_two_take_turns(host, train, monkeypatch, models):
    step, was_asleep = LocalLearner.step, []
    monkeypatch.setattr(
        LocalLearner, "step", lambda *given: was_asleep.append(host.server.sleeping) or step(*given)
    )
    lines = train({"take_turns": True}, lora={"rank": 9, "targets": ["q_proj"]})
    assert was_asleep == [True, True] and not host.server.sleeping and not host.server.loaded
    model_bytes = Path(models(), "model.safetensors").stat().st_size
    for line in lines:
        assert (
            max(line["probe_gap"], line["logprob_gap"]) < 1e-4 and 0 < line["bytes_sent"] < model_bytes / 20
        )
    env = host.given["env"]
    assert (host.flags.host, env["VLLM_NO_USAGE_STATS"], env["DO_NOT_TRACK"]) == ("127.0.0.1", "1", "1")
    assert env["VLLM_API_KEY"] not in host.given["words"]
    host.assert_no_process_is_left()


@pytest.mark.parametrize(
    ("engine", "lora"), [({}, None), ({"merge_lora": True}, {"rank": 2}), ({"name": "sglang"}, {"rank": 2})]
)
def test_whole_weights_go_in_the_servers_precision(host, train, monkeypatch, engine, lora):
    dtypes, kind = set(), Sglang if engine.get("name") else Vllm
    load = kind.load

    def loading(server, folder):
        dtypes.update(weight.dtype for weight in load_file(Path(folder, "model.safetensors")).values())
        load(server, folder)

    monkeypatch.setattr(kind, "load", loading)
    assert all(line["probe_gap"] < 0.05 for line in train(engine, precision="bfloat16", lora=lora))
    assert dtypes == {torch.bfloat16} and "/sleep" not in host.server.paths


@pytest.mark.parametrize(
    ("fault", "message"),
    [("never_sleeps", "leaving the GPU to the learner"), ("wakes_blank", "log-probabilities have moved")],
)
def test_a_server_that_sleeps_or_wakes_badly_ends_the_run(host, train, fault, message):
    host.faults = (fault,)
    with pytest.raises(RunFailed, match=f"(?s){message}.*Its log says:.*Loading the weights"):
        train({"take_turns": True})
    host.assert_no_process_is_left()


def test_a_server_that_fails_to_start_shows_its_error(host, train):
    with pytest.raises(
        RunFailed, match=r"(?s)did not start. It ended with status 3.*ValueError: no room for"
    ):
        train({"flags": ["--fail"]})


def test_a_missing_program_gives_the_line_that_installs_it(train, monkeypatch):
    monkeypatch.setattr(managed.shutil, "which", lambda *_, **__: None)
    with pytest.raises(BadInput, match="bin/pip install vllm"):
        train({"command": None})


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_the_server_ends_with_a_run_that_is_killed(tmp_path, monkeypatch, how):
    order = tmp_path / "order.json"
    monkeypatch.setenv("SAPWOOD_TEST_ORDER", str(order))
    code = f"""
from sapwood.engines.servers.process import ServerProcess
ServerProcess("vllm", {PROGRAM}, {{}}, "key")
import time; time.sleep(99)"""
    with subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.DEVNULL) as run:
        while not order.exists():
            assert run.poll() is None
            time.sleep(0.02)
        processes = list(map(psutil.Process, json.loads(order.read_text())["pids"]))
        run.send_signal(how)
    assert psutil.wait_procs(processes, timeout=10)[1] == []


@pytest.mark.parametrize(
    ("gpus", "ahead", "expected"),
    [("5", False, ("5", 0.6, True)), ("5", True, ("5", 0.3, False)), ("5,7", False, ("7", 0.85, False))],
)
def test_the_server_gets_a_second_gpu_or_what_the_learner_leaves(monkeypatch, gpus, ahead, expected):
    """Of 80 GB, 66.4 are free. The learner will take 10 more, and a tenth is kept spare."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus.split(",")))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (66.4e9, 80e9))
    policy = managed.ServedPolicy(Path(), "bfloat16", 512, torch.device("cuda"), 10**9, None, ahead)
    placement = managed.place(EngineConfig(name="vllm"), policy)
    assert (
        placement.variables["CUDA_VISIBLE_DEVICES"],
        placement.memory_share,
        placement.takes_turns,
    ) == expected


@pytest.mark.parametrize(
    ("program", "added"),
    [("vllm", "serve m"), ("vllm serve", "m"), ("python -m vllm.entrypoints.openai.api_server", "--model m")],
)
def test_a_command_may_name_the_program_or_the_module(program, added):
    assert " ".join(managed._serving(program.split(), Path("m"))) == f"{program} {added}"
