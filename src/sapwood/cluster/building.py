"""Builds a worker's parts. They are those of a run in one process."""

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch

from sapwood.cluster.rollout_worker import RolloutWorker
from sapwood.cluster.worker_config import WorkerConfig
from sapwood.learner import parameters
from sapwood.policies.base import make_spec
from sapwood.policies.causal import as_language_model
from sapwood.policies.learners import build_learner, build_sharded_learner, load_policy
from sapwood.utils.hardware import choose_device, choose_dtype

if TYPE_CHECKING:
    from sapwood.cluster.worker import Worker


def build(
    worker: "Worker", order: WorkerConfig, learns: bool, plays: bool, stack: ExitStack
) -> dict[str, Any] | None:
    recipe, rollout = order.recipe, order.recipe.rollout
    assert recipe.cluster is not None
    spec = as_language_model(make_spec(recipe), "[cluster]")
    if order.relay:
        worker.station = RolloutWorker(order, spec.actors, None, stack)
        return None
    device, sharded = choose_device(recipe.device), learns and recipe.cluster.learners > 1
    if sharded and not plays:  # It is loaded on the CPU, because the whole model need not fit the device.
        precision = str(choose_dtype(recipe.precision, device, spec.files.width)).removeprefix("torch.")
        policy = load_policy(spec.on_device("cpu", precision), order.start)
        torch.backends.cuda.enable_cudnn_sdp(False)  # The policy does this itself only if it starts on a GPU.
    else:
        policy = load_policy(spec, order.start)
    facts = policy.facts() | {"device": str(device)}
    if plays:  # The sampler comes first, because it copies the model, and a sharded one cannot be copied.
        sampler = spec.sampler(policy, overlap=learns and rollout.max_staleness > 0)
        stack.callback(sampler.close)
        worker.station = RolloutWorker(order, spec.actors, sampler, stack)
    if sharded:
        worker.learner = build_sharded_learner(spec, policy, device, order.start)
    elif learns:
        worker.learner = build_learner(spec, policy, order.start)
    return {
        "facts": facts,
        "kept": list(parameters.only("policy", parameters.kept(policy.model))),
        "no_tree": policy.no_tree,
        "gap_tolerance": policy.gap_tolerance,
        "names": list(worker.learner.parameters) if learns else [],
    }
