"""Reinforcement-learning post-training for language-model agents. These names are the public API."""

import importlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sapwood.api import train
    from sapwood.envs.base import Env, Step
    from sapwood.episode import Task
    from sapwood.errors import BadInput, RunFailed
    from sapwood.features.diffusion.generate import DiffusionModel
    from sapwood.features.memory.chat import MemoryChat
    from sapwood.features.optimizer.learned_optimizer import LearnedOptimizer
    from sapwood.learner.optim.muon import Muon
    from sapwood.sandbox import Sandbox
    from sapwood.trainer.callbacks import Callback, Event
    from sapwood.trainer.summary import Run

__all__ = [
    "BadInput",
    "Callback",
    "DiffusionModel",
    "Env",
    "Event",
    "LearnedOptimizer",
    "MemoryChat",
    "Muon",
    "Run",
    "RunFailed",
    "Sandbox",
    "Step",
    "Task",
    "train",
]

# Each name is imported on first use, so that the command starts without torch. Features list their own.
_CORE_MODULES = {
    "BadInput": "errors",
    "Callback": "trainer.callbacks",
    "Env": "envs.base",
    "Event": "trainer.callbacks",
    "Muon": "learner.optim.muon",
    "Run": "trainer.summary",
    "RunFailed": "errors",
    "Sandbox": "sandbox",
    "Step": "envs.base",
    "Task": "episode",
    "train": "api",
}

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
if "OMP_WAIT_POLICY" not in os.environ:
    # By default torch's threads spin for milliseconds after each operation. Beside another busy process, they
    # then keep the core from the thread that they are waiting for. This works only before `import torch`.
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")
if Path("/sys/kernel/mm/transparent_hugepage").exists():
    # torch then puts large tensors on huge pages. Page faults took a third of an update's time without it.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'sapwood' has no attribute {name!r}")
    if name in _CORE_MODULES:
        return getattr(importlib.import_module(f"sapwood.{_CORE_MODULES[name]}"), name)
    return importlib.import_module("sapwood.registry").load("public", name)


def __dir__() -> list[str]:
    return __all__
