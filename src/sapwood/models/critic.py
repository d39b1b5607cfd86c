"""The critic, which estimates the return from each token of a conversation."""

import torch
from torch import Tensor, nn

from sapwood.errors import BadInput
from sapwood.models.config import LoraConfig
from sapwood.models.files import ModelFiles
from sapwood.models.loading import load_model
from sapwood.models.network import Network


class Critic(nn.Module):
    """A linear value head on the last hidden state of a separate model, `body`, or else of the policy."""

    def __init__(self, width: int, body: Network | None) -> None:
        super().__init__()
        self.body = body
        self.weight = nn.Parameter(torch.zeros(1, width))
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, hidden: Tensor) -> Tensor:
        # Hidden states differ widely in size between models. Normalising lets one learning rate serve all.
        with torch.autocast(hidden.device.type, enabled=False):
            features = nn.functional.layer_norm(hidden.float(), hidden.shape[-1:])
            return nn.functional.linear(features, self.weight, self.bias)[:, 0]


def check_fits(name: str, policy: ModelFiles, context: int) -> None:
    """Raises `BadInput` unless the critic model `name` has the policy's tokenizer and enough context."""
    try:
        critic = ModelFiles.read(name)
    except BadInput as error:
        raise BadInput(f"critic.{error}") from None
    if critic.context < context:
        raise BadInput(
            f"critic.model: its context is only {critic.context} tokens; set rollout.context to that"
        )
    if critic.tokenizer.get_vocab() != policy.tokenizer.get_vocab():
        raise BadInput(
            f"critic.model: {name} has another tokenizer than the policy, whose tokens it must read"
        )


def load_body(name: str, policy: Network, lora: LoraConfig | None, dtype: torch.dtype, seed: int) -> Network:
    """Loads a separate model for the critic, as a network of the policy's class, for the same inputs."""
    # The critic gets a new adapter of the same size. The policy's targets may not exist in this model.
    critic_lora = LoraConfig(rank=lora.rank, alpha=lora.alpha) if lora else None
    model, _ = load_model(name, critic_lora, dtype, seed)
    head = model.get_output_embeddings()
    if head.weight is not model.get_input_embeddings().weight:
        head.requires_grad_(False)
    body = type(policy)(model, policy.vocabulary).to(policy.device)
    if body.rope_switch != policy.rope_switch:
        body.rope_switch = None  # The longrope marks on its tokens follow the policy's switch.
    if not policy.why_no_tree:
        body.choose_path(dtype)
        if body.why_no_tree:
            raise BadInput(
                f"critic.model: it cannot share the policy's prefix tree, because {body.why_no_tree}"
            )
    return body
