"""From a recipe to the parts that need the model, in the launcher or on a worker."""

from pathlib import Path

import torch

from sapwood.errors import BadInput
from sapwood.hardware import choose_device
from sapwood.learner import state
from sapwood.learner.local import LocalLearner
from sapwood.learner.ranks import Ranks
from sapwood.policies.causal.files import ModelFiles
from sapwood.policies.causal.policy import CausalPolicy
from sapwood.recipe import Recipe
from sapwood.rollout.chat import Chat
from sapwood.rollout.template import TEMPLATE_ERRORS, Template
from sapwood.seeds import keyed_seed


def load_policy(recipe: Recipe, files: ModelFiles, checkpoint: Path | None = None) -> CausalPolicy:
    policy = CausalPolicy(
        files,
        choose_device(recipe.device),
        lora=recipe.lora,
        precision=recipe.precision,
        temperature=recipe.rollout.temperature,
        pack_tokens=recipe.update.pack_tokens,
        seed=keyed_seed(recipe.seed, "lora"),
    )
    if checkpoint is not None:
        trained = {name: p for name, p in policy.model.named_parameters() if p.requires_grad}
        state.load_weights(checkpoint, trained, Ranks())
    return policy


def build_learner(recipe: Recipe, policy: CausalPolicy) -> LocalLearner:
    if recipe.algorithm.kl:
        policy.keep_reference()
    if recipe.update.activation_checkpointing:
        policy.recompute_activations()
    return LocalLearner(policy, recipe.optimizer.build(policy.model), recipe.optimizer.max_grad_norm)


def build_rank(recipe: Recipe, policy: CausalPolicy, device: torch.device) -> LocalLearner:
    """One of several learners."""
    from sapwood.learner.fsdp import FsdpRanks  # takes a second to import
    from sapwood.learner.sharded import ShardedLearner

    return ShardedLearner(
        policy,
        recipe.optimizer.build,
        recipe.optimizer.max_grad_norm,
        FsdpRanks(device),
        reference=recipe.algorithm.kl > 0,
        recompute=recipe.update.activation_checkpointing,
    )


def build_chat(recipe: Recipe, files: ModelFiles) -> Chat:
    try:
        template = Template(files.tokenizer, files.eos_ids, recipe.rollout.template_options)
    except TEMPLATE_ERRORS as error:
        raise BadInput(f"model: its chat template does not work: {error}") from None
    return Chat(template, recipe.rollout, recipe.data.chat)
