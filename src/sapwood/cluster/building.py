"""Loads the model on a worker, and builds the same learner and sampler that a run in one process has."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from sapwood.cluster.rollout_worker import RolloutWorker
from sapwood.cluster.worker_config import WorkerConfig
from sapwood.learner import parameters
from sapwood.learner.local import LocalLearner
from sapwood.policies.base import make_spec
from sapwood.policies.causal import as_language_model
from sapwood.policies.learners import build_learner, build_sharded_learner, load_policy
from sapwood.utils.hardware import choose_device, choose_dtype


@dataclass(frozen=True)
class PolicyInfo:
    """What the launcher needs to know about the policy, which it never loads itself."""

    facts: dict[str, Any]  # The device, the precision and the numbers of weights.
    weight_names: list[str]  # The names against which `freeze` is checked.
    trainable_names: list[str]  # The names of the weights that are sent to the samplers.
    why_no_tree: str | None  # Why the prefix tree cannot serve this model, if it cannot.
    gap_tolerance: float  # How far a sampler's log-probabilities may be from the learner's.


@dataclass(frozen=True)
class WorkerComponents:
    learner: LocalLearner | None
    rollout_worker: RolloutWorker | None
    policy_info: PolicyInfo | None  # None if the worker holds no model, because a server samples for it.


def build_components(
    config: WorkerConfig, is_learner: bool, is_rollout_worker: bool, stack: ExitStack
) -> WorkerComponents:
    """Builds what a worker with those roles needs. Closing `stack` closes all of it."""
    recipe = config.recipe
    assert recipe.cluster is not None
    spec = as_language_model(make_spec(recipe), "[cluster]")
    if config.uses_server:
        return WorkerComponents(None, RolloutWorker(config, spec.actors, None, stack), None)

    device = choose_device(recipe.device)
    is_sharded = is_learner and recipe.cluster.learners > 1
    if is_sharded and not is_rollout_worker:
        # The model is loaded on the CPU, because only this rank's shard has to fit on the device.
        dtype = choose_dtype(recipe.precision, device, spec.files.width)
        policy = load_policy(spec.on_device("cpu", str(dtype).removeprefix("torch.")), config.checkpoint)
        torch.backends.cuda.enable_cudnn_sdp(False)  # The policy does this itself only if it starts on a GPU.
    else:
        policy = load_policy(spec, config.checkpoint)
    facts = policy.facts() | {"device": str(device)}

    # The sampler is built first, because it copies the model, and a sharded model cannot be copied.
    rollout_worker = None
    if is_rollout_worker:
        sampler = spec.sampler(policy, overlap=is_learner and recipe.rollout.max_staleness > 0)
        stack.callback(sampler.close)
        rollout_worker = RolloutWorker(config, spec.actors, sampler, stack)

    learner = None
    if is_sharded:
        learner = build_sharded_learner(spec, policy, device, config.checkpoint)
    elif is_learner:
        learner = build_learner(spec, policy, config.checkpoint)

    policy_info = PolicyInfo(
        facts=facts,
        weight_names=list(parameters.only("policy", parameters.kept(policy.model))),
        trainable_names=[] if learner is None else list(learner.parameters),
        why_no_tree=policy.why_no_tree,
        gap_tolerance=policy.gap_tolerance,
    )
    return WorkerComponents(learner, rollout_worker, policy_info)
