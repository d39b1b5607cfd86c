"""From a recipe's `[cluster]` to workers that are ready to learn and play."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
import torch

from sapwood.cluster.worker_config import for_learning, for_playing
from sapwood.cluster.worker_group import WorkerGroup, WorkerHandle
from sapwood.cluster.worker_setup import WorkerSetup
from sapwood.config.recipe import Recipe
from sapwood.episode import Task
from sapwood.rewards.scorer import Scorer


@dataclass(frozen=True)
class Started:
    workers: WorkerGroup
    setup: WorkerSetup
    policy: dict[str, Any]  # what the first learner found


def roles(recipe: Recipe, device: str) -> list[WorkerHandle]:
    assert recipe.cluster is not None
    on_device = {"CPU": 1} | ({"GPU": 1} if device == "cuda" else {})
    colocated = recipe.cluster.samplers is None and recipe.engine is None
    learners = [
        WorkerHandle(f"learner {n}", True, colocated, on_device) for n in range(recipe.cluster.learners)
    ]
    needs = on_device if recipe.engine is None else {"CPU": 1}
    return learners + [
        WorkerHandle(f"sampler {n}", False, True, needs) for n in range(recipe.cluster.samplers or 0)
    ]


def _threads(recipe: Recipe) -> int | None:
    """On this machine, those that work at the same time divide its cores. Elsewhere the node decides."""
    assert recipe.cluster is not None
    if recipe.cluster.address is not None:
        return None
    counts = (recipe.cluster.learners, recipe.cluster.samplers or 0)
    return max(1, torch.get_num_threads() // (sum(counts) if recipe.rollout.max_staleness else max(counts)))


def start(
    recipe: Recipe,
    scorers: Sequence[Scorer],
    tasks: Sequence[Task],
    stack: ExitStack,
    checkpoint: Path | None,
) -> Started:
    """Ray must be connected. `scorers` are the one for training and the one for evaluation."""
    assert recipe.cluster is not None and recipe.out is not None
    device = recipe.device
    if device == "auto":
        device = "cuda" if ray.cluster_resources().get("GPU") else "cpu"
    crew = WorkerGroup(roles(recipe, device), recipe.cluster.timeout)
    playing = learning = for_learning(recipe, device, _threads(recipe), checkpoint)
    if crew.players:
        playing = for_playing(learning, recipe, scorers, tasks, recipe.rollout.max_envs // len(crew.players))
    stack.callback(crew.close)
    crew.hire()
    briefing = WorkerSetup(crew, learning, playing)
    briefing.admit(crew.members)
    briefing.require_shared(Path(recipe.out))
    return Started(crew, briefing, briefing.equip(crew.members))
