"""Starts the workers that a recipe's `[cluster]` asks for, and waits until they have loaded the model."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import ray
import torch

from sapwood.cluster.building import PolicyInfo
from sapwood.cluster.worker_config import Played, make_learner_config, make_mix_config, make_rollout_config
from sapwood.cluster.worker_group import WorkerGroup, WorkerHandle
from sapwood.cluster.worker_setup import WorkerSetup
from sapwood.config.recipe import Recipe


@dataclass(frozen=True)
class StartedCluster:
    workers: WorkerGroup
    setup: WorkerSetup  # It also sets up any worker that later replaces a dead one.
    policy_info: PolicyInfo


def start_workers(
    recipe: Recipe,
    entries: Mapping[str | None, Played],
    stack: ExitStack,
    checkpoint: Path | None,
) -> StartedCluster:
    """Starts a stage's workers on the Ray cluster to which this process is connected.

    Without a mix, `entries` holds the whole stage under None. Closing `stack` ends the workers.
    """
    assert recipe.cluster is not None and recipe.out is not None
    device = recipe.device
    if device == "auto":
        device = "cuda" if ray.cluster_resources().get("GPU") else "cpu"
    workers = WorkerGroup(_plan_workers(recipe, device), recipe.cluster.timeout)

    learner_config = make_learner_config(recipe, device, _threads_per_worker(recipe), checkpoint)
    rollout_config = learner_config
    if workers.rollout_workers:
        envs_per_worker = recipe.rollout.max_envs // len(workers.rollout_workers)
        if recipe.mix:
            rollout_config = make_mix_config(learner_config, entries, envs_per_worker)
        else:
            rollout_config = make_rollout_config(learner_config, *entries[None], envs_per_worker)

    stack.callback(workers.close)
    workers.start()
    setup = WorkerSetup(workers, learner_config, rollout_config)
    setup.check_software(workers.handles)
    setup.check_shared_folder(Path(recipe.out))
    policy_info = setup.build(workers.handles)
    assert policy_info is not None  # The first worker is a learner, and a learner always holds the model.
    return StartedCluster(workers, setup, policy_info)


def _plan_workers(recipe: Recipe, device: str) -> list[WorkerHandle]:
    """Returns a handle for each learner and then for each separate sampler. None has an actor yet."""
    assert recipe.cluster is not None
    with_model = {"CPU": 1, "GPU": 1} if device == "cuda" else {"CPU": 1}
    is_colocated = recipe.cluster.samplers is None and recipe.engine is None
    learners = [
        WorkerHandle(f"learner {rank}", is_learner=True, is_rollout_worker=is_colocated, resources=with_model)
        for rank in range(recipe.cluster.learners)
    ]
    for_sampler = with_model if recipe.engine is None else {"CPU": 1}  # A server has its own devices.
    samplers = [
        WorkerHandle(f"sampler {number}", is_learner=False, is_rollout_worker=True, resources=for_sampler)
        for number in range(recipe.cluster.samplers or 0)
    ]
    return learners + samplers


def _threads_per_worker(recipe: Recipe) -> int | None:
    """Divides this machine's threads among the workers that compute at the same time.

    It returns None for a cluster that the user started, whose nodes keep their own settings.
    """
    assert recipe.cluster is not None
    if recipe.cluster.address is not None:
        return None
    learners, samplers = recipe.cluster.learners, recipe.cluster.samplers or 0
    # Without staleness, the learners and the samplers take turns.
    busy_at_once = learners + samplers if recipe.rollout.max_staleness else max(learners, samplers)
    return max(1, torch.get_num_threads() // busy_at_once)
