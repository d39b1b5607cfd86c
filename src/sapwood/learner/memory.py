"""Fits the update into the device's memory. Nothing that is changed here changes the gradient."""

import logging
from typing import Any

from sapwood.errors import RunFailed
from sapwood.utils.hardware import free_memory

_USABLE_SHARE = 0.7  # The rest is for logits, copies of the weights in bfloat16 and fragmentation.
_STATE_BYTES = 12  # For each trainable weight: its gradient and Adam's two moments.
WEIGHT_ADVICE = 'use [lora], with quantize = "nf4" if need be, or shard the model with cluster.learners'
_log = logging.getLogger("sapwood")


def activation_bytes(model: Any) -> int:
    """Estimates what the backward pass keeps for each token of a transformers model, in float32."""
    config = model.config.get_text_config()
    width = getattr(config, "hidden_size", 0)
    dense = getattr(config, "intermediate_size", None) or 4 * width
    per_expert = getattr(config, "moe_intermediate_size", None) or dense
    experts = getattr(config, "num_experts_per_tok", None)
    inner = max(per_expert if isinstance(per_expert, list) else [per_expert]) * experts if experts else dense
    inner = max(inner) if isinstance(inner, list) else inner
    return 4 * getattr(config, "num_hidden_layers", 0) * (12 * width + 4 * inner)


class MemoryPlan:
    """Turns activation checkpointing on when it is needed, and cuts micro-batches when memory runs out."""

    def __init__(self, policy: Any, checkpointing: bool | None) -> None:
        """`checkpointing` is the recipe's setting, in which None leaves the choice to this class."""
        self._policy, self._pack_tokens = policy, policy.pack_tokens
        self._may_checkpoint = checkpointing is None
        self._is_checkpointing = bool(checkpointing)
        self.measure_room()

    @property
    def pack_tokens(self) -> int:
        """The size of a micro-batch, after any cuts."""
        return self._policy.pack_tokens

    def measure_room(self) -> None:
        """Works out how many tokens' activations fit in the memory that is free now."""
        policy = self._policy
        trainable = sum(weight.numel() for weight in policy.model.parameters() if weight.requires_grad)
        room = _USABLE_SHARE * (free_memory(policy.device) - _STATE_BYTES * trainable)
        self._most_tokens = room / max(1, sum(map(activation_bytes, policy.transformers_models())))

    def prepare_for(self, tokens: int) -> None:
        """Takes the number of tokens whose activations are about to be held at once."""
        if self._may_checkpoint and tokens > self._most_tokens:
            self._checkpoint(f"the activations of {tokens:,} tokens might not fit in memory")

    def make_room(self, largest_batch: int, can_be_cut: bool) -> None:
        """Call this after the device ran out. It raises RunFailed if there is nothing left to try."""
        policy = self._policy
        if can_be_cut and policy.pack_tokens > 1:
            policy.pack_tokens = max(1, min(policy.pack_tokens, largest_batch) // 2)
            _log.warning(
                f"The update ran out of memory, and goes on with update.pack_tokens = {policy.pack_tokens}."
            )
        elif self._may_checkpoint:
            self._checkpoint("the update ran out of memory")
            policy.pack_tokens = self._pack_tokens  # The cuts did not help, and may no longer be needed.
        else:
            checkpointing = "" if self._is_checkpointing else "set update.activation_checkpointing = true, "
            raise RunFailed(
                f"the update does not fit in the memory of {policy.device}, even with one episode at a time. "
                f"To need less, {checkpointing}lower rollout.max_tokens or rollout.context, {WEIGHT_ADVICE}"
            ) from None

    def _checkpoint(self, cause: str) -> None:
        self._policy.recompute_activations()
        self._may_checkpoint, self._is_checkpointing = False, True
        _log.warning(f"Activation checkpointing is turned on, because {cause}.")
