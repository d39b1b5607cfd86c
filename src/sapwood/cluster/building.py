"""Builds a worker's parts. They are those of a run in one process."""

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch

from sapwood.cluster.rollout_worker import RolloutWorker
from sapwood.cluster.worker_config import WorkerConfig
from sapwood.engines.local import LocalSampler
from sapwood.learner import parameters
from sapwood.policies.learners import build_chat, build_learner, build_rank, load_policy, read_files
from sapwood.utils.hardware import choose_device, choose_dtype

if TYPE_CHECKING:
    from sapwood.cluster.worker import Worker


def build(
    worker: "Worker", order: WorkerConfig, learns: bool, plays: bool, stack: ExitStack
) -> dict[str, Any] | None:
    recipe, rollout = order.recipe, order.recipe.rollout
    assert recipe.cluster is not None
    files = read_files(recipe)
    if order.relay:
        worker.station = RolloutWorker(order, build_chat(recipe, files), None, stack)
        return None
    device, sharded = choose_device(recipe.device), learns and recipe.cluster.learners > 1
    if sharded and not plays:  # the whole model need not fit the device
        precision = str(choose_dtype(recipe.precision, device, files.width)).removeprefix("torch.")
        policy = load_policy(
            recipe.model_copy(update={"device": "cpu", "precision": precision}), files, order.start
        )
        torch.backends.cuda.enable_cudnn_sdp(False)  # as the policy does when it starts on a GPU
    else:
        policy = load_policy(recipe, files, order.start)
    facts = policy.facts() | {"device": str(device)}
    if plays:  # first, since it copies the model, and a sharded one cannot be copied
        sampler = LocalSampler(policy, rollout.max_batch, overlap=learns and rollout.max_staleness > 0)
        stack.callback(sampler.close)
        worker.station = RolloutWorker(order, build_chat(recipe, files), sampler, stack)
    if learns:
        worker.learner = (
            build_rank(recipe, policy, device, order.start)
            if sharded
            else build_learner(recipe, policy, order.start)
        )
    return {
        "facts": facts,
        "kept": list(parameters.only("policy", parameters.kept(policy.model))),
        "no_tree": policy.no_tree,
        "gap_tolerance": policy.gap_tolerance,
        "names": list(worker.learner.parameters) if learns else [],
    }
