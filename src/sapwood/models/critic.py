"""Estimates the return from each place in a conversation."""

import torch
from torch import Tensor, nn

from sapwood.errors import BadInput
from sapwood.models.config import LoraConfig
from sapwood.models.files import ModelFiles
from sapwood.models.loading import load_model
from sapwood.models.network import Network


class Critic(nn.Module):
    """A linear head on the last hidden state of `body`, or without one, of the policy."""

    def __init__(self, width: int, body: Network | None) -> None:
        super().__init__()
        self.body = body
        self.weight, self.bias = nn.Parameter(torch.zeros(1, width)), nn.Parameter(torch.zeros(1))

    def forward(self, hidden: Tensor) -> Tensor:
        # Normalised, since models differ widely in the size of their states, and one rate must serve all.
        with torch.autocast(hidden.device.type, enabled=False):
            features = nn.functional.layer_norm(hidden.float(), hidden.shape[-1:])
            return nn.functional.linear(features, self.weight, self.bias)[:, 0]


def check_fits(name: str, policy: ModelFiles, context: int) -> None:
    try:
        own = ModelFiles.read(name)
    except BadInput as error:
        raise BadInput(f"critic.{error}") from None
    if own.context < context:
        raise BadInput(f"critic.model: its context is only {own.context} tokens; set rollout.context to that")
    if own.tokenizer.get_vocab() != policy.tokenizer.get_vocab():
        raise BadInput(
            f"critic.model: {name} has another tokenizer than the policy, whose tokens it must read"
        )


def load_body(name: str, policy: Network, lora: LoraConfig | None, dtype: torch.dtype, seed: int) -> Network:
    model, _ = load_model(name, LoraConfig(rank=lora.rank, alpha=lora.alpha) if lora else None, dtype, seed)
    if (head := model.get_output_embeddings()).weight is not model.get_input_embeddings().weight:
        head.requires_grad_(False)
    body = Network(model, policy.vocabulary).to(policy.device)
    if body.rope_switch != policy.rope_switch:
        body.rope_switch = None  # the marks on its tokens follow the policy's switch
    if not policy.no_tree:
        body.choose_path(dtype)
        if body.no_tree:
            raise BadInput(f"critic.model: it cannot share the policy's prefix tree, because {body.no_tree}")
    return body
