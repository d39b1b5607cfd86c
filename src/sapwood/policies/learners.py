"""From a recipe to the parts that need the model, in the launcher or on a worker."""

from functools import partial
from pathlib import Path
from typing import Any

import torch

from sapwood.algorithms.base import CriticConfig
from sapwood.algorithms.dpo import Dpo
from sapwood.algorithms.policy_gradient import PolicyGradient
from sapwood.algorithms.ppo import Ppo
from sapwood.algorithms.sft import Supervised
from sapwood.chat.template import TEMPLATE_ERRORS, Template
from sapwood.config.recipe import Recipe
from sapwood.data.tasks import WORDING
from sapwood.errors import BadInput
from sapwood.features.diffusion.actor import DiffusionChatSetup
from sapwood.features.diffusion.config import DiffusionConfig
from sapwood.features.diffusion.files import MaskedFiles
from sapwood.features.diffusion.policy import DiffusionPolicy
from sapwood.features.memory.actor import MemoryChatSetup
from sapwood.features.memory.config import MemoryConfig
from sapwood.features.memory.policy import MemoryPolicy
from sapwood.learner import parameters, state
from sapwood.learner.local import LocalLearner
from sapwood.learner.ranks import Ranks
from sapwood.models.base import TrainablePolicy
from sapwood.models.files import ModelFiles
from sapwood.models.policy import CausalPolicy
from sapwood.protocols import Objective
from sapwood.rollout.chat import ChatSetup
from sapwood.runs.files import read_json
from sapwood.utils.hardware import choose_device
from sapwood.utils.seeds import keyed_seed

_CHATS: dict[str, type[ChatSetup]] = {"memory": MemoryChatSetup, "diffusion": DiffusionChatSetup}


def read_files(recipe: Recipe) -> ModelFiles:
    assert recipe.model is not None
    if recipe.policy == "diffusion":
        return MaskedFiles.read(recipe.model, (recipe.diffusion or DiffusionConfig()).trust_remote_code)
    return ModelFiles.read(recipe.model)


def load_policy(recipe: Recipe, files: ModelFiles, checkpoint: Path | None = None) -> CausalPolicy:
    kind: Any = CausalPolicy
    rollout = recipe.rollout.model_dump(include={"context", "max_tokens", "stop", "template_options"})
    if recipe.policy == "diffusion":
        kind = partial(
            DiffusionPolicy,
            config=recipe.diffusion or DiffusionConfig(),
            denoises=recipe.algorithm.name in ("sft", "dpo"),
            chat={"data": recipe.data.model_dump(include=set(WORDING)), "rollout": rollout},
        )
    if recipe.policy == "memory":
        chat = {"system": recipe.data.system, "chat": recipe.data.chat, "rollout": rollout}
        kind = partial(MemoryPolicy, shape=(recipe.memory or MemoryConfig()).shape, chat=chat)
    policy = kind(
        files,
        choose_device(recipe.device),
        lora=recipe.lora,
        precision=recipe.precision,
        temperature=recipe.rollout.temperature,
        pack_tokens=recipe.update.pack_tokens,
        seed=keyed_seed(recipe.seed, "lora"),
    )
    restore(recipe, policy, checkpoint)
    return policy


def restore(recipe: Recipe, policy: TrainablePolicy, checkpoint: Path | None) -> None:
    if checkpoint is not None:
        state.load_weights(checkpoint, parameters.trainable(policy.model), Ranks(), "policy")
    parameters.freeze(policy.model, "policy", recipe.freeze)


def critic_name(recipe: Recipe) -> str | None:
    return ((recipe.critic and recipe.critic.model) or "head") if recipe.algorithm.name == "ppo" else None


def _add_critic(recipe: Recipe, policy: TrainablePolicy, start: Path | None) -> None:
    """It goes on from the stage before, if that had the same critic."""
    if recipe.algorithm.name == "ppo":
        policy.add_critic((recipe.critic or CriticConfig()).model, keyed_seed(recipe.seed, "critic"))
        own = parameters.only("critic", parameters.trainable(policy.model))
        if start is not None and read_json(start / "state.json").get("critic") == critic_name(recipe):
            state.load_weights(start, own, Ranks(), "critic")
        parameters.freeze(policy.model, "critic", recipe.freeze)
    if not parameters.trainable(policy.model):
        raise BadInput(parameters.ALL_FROZEN)


def _build_optimizer(recipe: Recipe, model: Any) -> torch.optim.Optimizer:
    """A memory's two paths and the critic are groups of their own. The critic is always AdamW's."""
    trainable, memory = parameters.trainable(model), recipe.memory or MemoryConfig()
    configs: dict[str, Any] = {
        "memory.write": memory,
        "memory.read": memory,
        "critic": recipe.critic or CriticConfig(),
    }
    added: list[dict[str, Any]] = [
        {
            "part": prefix.rpartition(".")[2],
            "params": own,
            "muon": prefix != "critic" and recipe.optimizer.name == "muon",
            "lr": recipe.optimizer.lr if config.lr is None else config.lr,
            "weight_decay": config.weight_decay,
        }
        for prefix, config in configs.items()
        if (own := [weight for name, weight in trainable.items() if name.startswith(f"{prefix}.")])
    ]
    if parameters.trainable(model.model):
        optimizer = recipe.optimizer.build(model.model)
    else:  # an optimizer cannot be made with no weights
        (optimizer := recipe.optimizer.build(model)).param_groups.clear()
    for group in added:
        optimizer.add_param_group(group)
    return optimizer


def build_learner(recipe: Recipe, policy: TrainablePolicy, start: Path | None = None) -> LocalLearner:
    """`start` is the checkpoint with which the stage began, and from which the policy was loaded."""
    if recipe.algorithm.needs_reference:
        policy.keep_reference()
    _add_critic(recipe, policy, start)
    if recipe.update.activation_checkpointing:
        policy.recompute_activations()
    return LocalLearner(policy, _build_optimizer(recipe, policy.model), recipe.optimizer.max_grad_norm)


def build_rank(
    recipe: Recipe, policy: CausalPolicy, device: torch.device, start: Path | None
) -> LocalLearner:
    """One of several learners."""
    from sapwood.learner.fsdp import FsdpRanks  # takes a second to import
    from sapwood.learner.sharded import ShardedLearner

    _add_critic(recipe, policy, start)
    return ShardedLearner(
        policy,
        partial(_build_optimizer, recipe),
        recipe.optimizer.max_grad_norm,
        FsdpRanks(device),
        reference=recipe.algorithm.needs_reference,
        recompute=recipe.update.activation_checkpointing,
    )


def build_objective(recipe: Recipe, longest_episode: int) -> Objective:
    if recipe.algorithm.name == "sft":
        return Supervised(recipe.algorithm.epochs, recipe.algorithm.min_reward)
    if recipe.algorithm.name == "dpo":
        return Dpo(recipe.algorithm.beta or 0.1, recipe.algorithm.epochs, recipe.teacher is not None)
    if recipe.algorithm.name == "ppo":
        return Ppo(recipe.algorithm, scored_at_end=bool(recipe.rewards))
    return PolicyGradient(recipe.algorithm, longest_episode)


def build_chat(recipe: Recipe, files: ModelFiles) -> ChatSetup:
    try:
        template = Template(files.tokenizer, files.eos_ids, recipe.rollout.template_options)
        return _CHATS.get(recipe.policy, ChatSetup)(template, recipe.rollout, recipe.data.chat)
    except TEMPLATE_ERRORS as error:
        raise BadInput(f"model: its chat template cannot be followed: {error}") from None
