"""Loads a policy through its spec, and builds its optimizer and its learner, here or on a worker."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from sapwood.errors import BadInput
from sapwood.learner import parameters, state
from sapwood.learner.local import LocalLearner
from sapwood.learner.memory import MemoryPlan
from sapwood.learner.ranks import Ranks
from sapwood.models.base import TrainablePolicy
from sapwood.models.config import CriticConfig
from sapwood.models.policy import CausalPolicy
from sapwood.policies.base import ParameterGroup, PolicySpec
from sapwood.policies.teacher import load_teacher
from sapwood.runs.files import read_json
from sapwood.utils.seeds import keyed_seed

if TYPE_CHECKING:
    from sapwood.config.recipe import Recipe


def load_policy(spec: PolicySpec, checkpoint: Path | None = None) -> Any:
    """Returns the policy with a checkpoint's weights, if one is given, and with `freeze` applied."""
    policy = spec.load()
    if checkpoint is not None:
        state.load_weights(checkpoint, parameters.trainable(policy.model), Ranks(), "policy")
    parameters.freeze(policy.model, "policy", spec.recipe.freeze)
    return policy


def build_learner(spec: PolicySpec, policy: TrainablePolicy, start: Path | None = None) -> LocalLearner:
    """Returns a learner in this process. `start` is the checkpoint with which the stage began."""
    recipe = spec.recipe
    if recipe.algorithm.needs_reference:
        policy.keep_reference()
    _add_critic(recipe, policy, start)
    if recipe.update.activation_checkpointing:
        policy.recompute_activations()
    learner = LocalLearner(policy, _build_optimizer(spec, policy.model), recipe.optimizer.max_grad_norm)
    if isinstance(policy, CausalPolicy):
        learner.teacher = load_teacher(recipe, policy) if recipe.algorithm.needs_teacher else None
        learner.memory_plan = MemoryPlan(policy, recipe.update.activation_checkpointing)
    return learner


def build_sharded_learner(
    spec: PolicySpec, policy: CausalPolicy, device: torch.device, start: Path | None
) -> LocalLearner:
    """Returns this process's rank of several learners, which share the model through FSDP."""
    from sapwood.learner.fsdp import FsdpRanks  # This takes a second to import.
    from sapwood.learner.sharded import ShardedLearner

    recipe = spec.recipe
    _add_critic(recipe, policy, start)
    learner = ShardedLearner(
        policy,
        partial(_build_optimizer, spec),
        recipe.optimizer.max_grad_norm,
        FsdpRanks(device),
        reference=recipe.algorithm.needs_reference,
        recompute=bool(recipe.update.activation_checkpointing),
    )
    # Each rank holds the whole teacher, and runs it on its own episodes.
    learner.teacher = load_teacher(recipe, policy) if recipe.algorithm.needs_teacher else None
    return learner


def _add_critic(recipe: "Recipe", policy: TrainablePolicy, start: Path | None) -> None:
    """Adds a critic if the algorithm needs one. If the stage before had the same critic, it is continued."""
    if recipe.algorithm.needs_critic:
        policy.add_critic((recipe.critic or CriticConfig()).model, keyed_seed(recipe.seed, "critic"))
        weights = parameters.only("critic", parameters.trainable(policy.model))
        if start is not None and read_json(start / "state.json").get("critic") == recipe.critic_name:
            state.load_weights(start, weights, Ranks(), "critic")
        parameters.freeze(policy.model, "critic", recipe.freeze)
    if not parameters.trainable(policy.model):
        raise BadInput(parameters.ALL_FROZEN)


def _build_optimizer(spec: PolicySpec, model: Any) -> torch.optim.Optimizer:
    """Returns an optimizer of the main model, with a further group for the critic and each of the spec's."""
    config = spec.recipe.optimizer
    if parameters.trainable(model.model):
        optimizer = config.build(model.model)
    else:  # An optimizer cannot be made without weights, so it is made with others and then emptied.
        optimizer = config.build(model)
        optimizer.param_groups.clear()

    critic = spec.recipe.critic or CriticConfig()
    critic_group = ParameterGroup("critic", critic.lr, critic.weight_decay, allows_muon=False)
    trainable = parameters.trainable(model)
    for group in [*spec.parameter_groups(), critic_group]:
        weights = [weight for name, weight in trainable.items() if name.startswith(f"{group.prefix}.")]
        if weights:
            optimizer.add_param_group(
                {
                    "part": group.prefix.rpartition(".")[2],
                    "params": weights,
                    "muon": group.allows_muon and config.name == "muon",
                    "lr": config.lr if group.lr is None else group.lr,
                    "weight_decay": group.weight_decay,
                }
            )
    return optimizer
