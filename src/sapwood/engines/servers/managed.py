"""Starts the server of an `[engine]` that has no `url`: it chooses the GPU, the memory and the flags."""

import math
import os
import secrets
import shutil
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from sapwood.engines.servers.config import EngineConfig
from sapwood.engines.servers.process import ServerProcess
from sapwood.errors import BadInput

_VLLM_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # It takes no others as its largest.
_OWN_GPU_SHARE = 0.85
_SPARE_SHARE = 0.1  # Of a shared GPU, for the learner's passes without gradients, and for fragmentation.
# For each trainable weight: the optimizer's state, made at the first step, and autocast's copy in a pass.
_LATER_BYTES = 10
_SGLANG_EXTRA_CONTEXT = 8
_PRIVATE = {
    "DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",  # It is given a folder.
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo" if sys.platform == "linux" else "lo0"),
}
# On a CPU, the server and the learner use the same cores in turn. The user's own values win.
_ON_CPU = {"VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "TORCHDYNAMO_DISABLE": "1"}


@dataclass(frozen=True)
class ServedPolicy:
    """What the server must know of the policy."""

    folder: Path
    precision: str
    context: int
    device: torch.device  # The learner's.
    trainable: int  # The number of weights.
    lora_rank: int | None  # The largest in the adapter, if there is one.
    samples_ahead: bool


@dataclass(frozen=True)
class Placement:
    variables: dict[str, str]
    memory_share: float | None  # Of its GPU. None on a CPU.
    takes_turns: bool


@dataclass(frozen=True)
class ManagedServer:
    process: ServerProcess
    url: str
    key: str
    takes_adapter: bool
    takes_turns: bool
    is_bfloat16: bool


def find_program(config: EngineConfig) -> list[str]:
    """Returns the words that start the server's program, or raises BadInput if it is not installed."""
    name, *words = config.command or [config.name]
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)])
    if program := shutil.which(Path(name).expanduser() if os.sep in name else name, path=path):
        return [str(Path(program).absolute()), *words]
    if config.command:
        raise BadInput(f"engine.command: `{name}` is not found, or is not executable")
    raise BadInput(
        f"engine: the program `{name}` is not found. It pins its own torch, so install it apart:\n"
        f"  python3 -m venv ~/{name} && ~/{name}/bin/pip install {name} && "
        f'export PATH="$PATH:$HOME/{name}/bin"\n'
        "Or name it in engine.command, or give the engine.url of a server that is running"
    )


def place(config: EngineConfig, policy: ServedPolicy) -> Placement:
    """Gives the server a GPU of its own if there is a second, and otherwise what the learner leaves free."""
    if policy.device.type != "cuda":
        defaults = {name: value for name, value in _ON_CPU.items() if name not in os.environ}
        return Placement(defaults, None, bool(config.take_turns))
    count, own = torch.cuda.device_count(), policy.device.index or 0
    names = (os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count)))).split(",")
    if count > 1 and not config.take_turns:
        return Placement({"CUDA_VISIBLE_DEVICES": names[(own + 1) % count]}, _OWN_GPU_SHARE, False)

    takes_turns = config.name == "vllm" and not policy.samples_ahead and config.take_turns is not False
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(own)
    share = (free - _LATER_BYTES * policy.trainable) / total - _SPARE_SHARE
    share = math.floor(100 * (share if takes_turns else share / 2)) / 100
    if share <= 0:
        raise BadInput(
            "engine: the learner leaves no room on the GPU for a server. Use [lora], or remove [engine]"
        )
    return Placement({"CUDA_VISIBLE_DEVICES": names[own]}, share, takes_turns)


def _serving(program: list[str], folder: Path) -> list[str]:
    """Adds the model to the command, which runs the server's program or, with `python -m`, its module."""
    if program[-1].endswith((".api_server", ".launch_server")):
        return [*program, "--model" if program[-1].endswith(".api_server") else "--model-path", str(folder)]
    return [*program, *([] if program[-1] == "serve" else ["serve"]), str(folder)]


def _vllm_flags(policy: ServedPolicy, placement: Placement, takes_adapter: bool) -> list[str]:
    flags = ["--max-model-len", str(policy.context), "--disable-uvicorn-access-log"]
    flags += ["--logprobs-mode", "processed_logprobs", "--generation-config", "vllm"]
    if placement.memory_share is None:
        flags.append("--enforce-eager")
    else:
        flags += ["--gpu-memory-utilization", str(placement.memory_share)]
    if placement.takes_turns:
        flags.append("--enable-sleep-mode")
    if takes_adapter:
        rank = next(rank for rank in _VLLM_LORA_RANKS if rank >= (policy.lora_rank or 0))
        flags += ["--enable-lora", "--max-lora-rank", str(rank)]
    return flags


def _sglang_flags(policy: ServedPolicy, placement: Placement) -> list[str]:
    flags = ["--context-length", str(policy.context + _SGLANG_EXTRA_CONTEXT)]
    return flags + (
        [] if placement.memory_share is None else ["--mem-fraction-static", str(placement.memory_share)]
    )


def start_server(config: EngineConfig, policy: ServedPolicy, say: Callable[[str], None]) -> ManagedServer:
    """Starts the server on loopback, and waits until it answers. The caller must close its `process`."""
    placement, key = place(config, policy), secrets.token_hex(24)
    fits_vllm = policy.lora_rank is not None and policy.lora_rank <= _VLLM_LORA_RANKS[-1]
    # On a GPU, its kernels for LoRA take no float32.
    fits_vllm &= policy.precision == "bfloat16" or policy.device.type != "cuda"
    takes_adapter = config.name == "vllm" and fits_vllm and not config.merge_lora
    if config.name == "vllm":
        flags = _vllm_flags(policy, placement, takes_adapter)
        variables = {"VLLM_API_KEY": key, "VLLM_SERVER_DEV_MODE": "1"}
        variables["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = str(int(takes_adapter))
    else:
        flags = _sglang_flags(policy, placement)
        variables = {"SGLANG_ADMIN_API_KEY": key, "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1"}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    program = find_program(config)
    # The server builds kernels with tools, such as ninja, that are installed beside it.
    variables["PATH"] = os.pathsep.join([str(Path(program[0]).parent), os.environ.get("PATH", os.defpath)])
    address = ["--host", "127.0.0.1", "--port", str(port)]
    command = [
        *_serving(program, policy.folder),
        "--dtype",
        policy.precision,
        *flags,
        *config.flags,
        *address,
    ]

    say(f"Starting {config.name}, which may take minutes.")
    process = ServerProcess(config.name, command, _PRIVATE | placement.variables | variables, key)
    url = f"http://127.0.0.1:{port}"
    try:
        process.wait_until_ready(url, config.timeout, say)
    except BaseException:
        process.close()
        raise
    return ManagedServer(
        process, url, key, takes_adapter, placement.takes_turns, policy.precision == "bfloat16"
    )
