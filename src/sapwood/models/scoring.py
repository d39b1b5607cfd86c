"""The network that scores one micro-batch: the log-probabilities of its action tokens, and their values."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sapwood.models.attention import Layout
from sapwood.models.critic import Critic
from sapwood.models.logprobs import KeptSets, TeacherStates, TokenScores, score_tokens
from sapwood.models.network import Network
from sapwood.models.prefix import SharedPrefix
from sapwood.models.tree import Branch
from sapwood.utils.transfer import to_device


@dataclass(frozen=True)
class PackedInputs:
    """The model's inputs for one micro-batch. A slot is an index into the flattened `tokens`."""

    tokens: np.ndarray  # A flattened prefix tree, or padded rows.
    branches: list[Branch] | None  # None with padded rows.
    slots: np.ndarray  # For each action token, the slot whose hidden state predicts it.
    chosen: np.ndarray  # The ids of the action tokens.
    # As `slots`, with one more after each episode: the slot at which a limit cut it short, or else -1.
    value_slots: np.ndarray
    kept: KeptSets | None = field(default=None, kw_only=True)
    teacher: TeacherStates | None = field(default=None, kw_only=True)


class ScoringNetwork(Network):
    """A network, with an optional critic, that scores a whole micro-batch in one call.

    All the work happens inside `forward`, because a sharded model has its weights only there.
    """

    critic: Critic | None

    def __init__(self, model: Any, vocabulary: int) -> None:
        super().__init__(model, vocabulary)
        self.critic = None

    def hidden(self, inputs: PackedInputs, layout: Layout | None) -> Tensor:
        """Returns the last hidden state at every slot. A subclass may change how it is computed."""
        if layout is not None:
            return self.tree_body(inputs.tokens, layout)
        # Padding is on the right, where no causal layer can see it.
        return self.body(to_device(inputs.tokens, self.device)).flatten(0, 1)

    def forward(
        self,
        inputs: PackedInputs | None,
        temperature: float | None,
        entropy: bool = False,
        prefix: SharedPrefix | None = None,
    ) -> Any:
        """Returns what `score` does.

        Without a temperature it computes only the values, in the layout that `Policy.values` describes.
        Without inputs it runs only the prefix, and returns a number that depends on all its layers.
        """
        if inputs is None:
            assert prefix is not None
            return self._run_prefix(prefix, with_policy=bool(temperature))
        layout = None if inputs.branches is None else Layout(inputs.branches, self.device)
        if layout and prefix:
            layout.carry = prefix.prepend
        if not temperature:
            return self._values(inputs, layout, inputs.value_slots)
        return self.score(inputs, layout, temperature, entropy)

    def score(
        self, inputs: PackedInputs, layout: Layout | None, temperature: float, entropy: bool
    ) -> tuple[TokenScores, Tensor | None]:
        """Returns the scores of the action tokens, and the critic's values."""
        hidden = self.hidden(inputs, layout)
        values = self._values(inputs, layout, inputs.slots, hidden)
        scores = score_tokens(
            self.head,
            self.vocabulary,
            hidden,
            inputs.slots,
            inputs.chosen,
            temperature,
            entropy,
            inputs.kept,
            inputs.teacher,
        )
        return scores, values

    def _run_prefix(self, prefix: SharedPrefix, with_policy: bool) -> Tensor:
        layout = Layout([Branch(np.arange(len(prefix.tokens)), 0)], self.device)
        layout.carry = prefix.record
        critic_body = self.critic.body if self.critic else None
        networks: list[Network] = [self] if with_policy or critic_body is None else []
        networks += [critic_body] if critic_body else []
        # This pass does not use the head, so a tied embedding's gradient would be left sparse.
        embeddings = self.model.get_input_embeddings()
        was_sparse, embeddings.sparse = embeddings.sparse, False
        try:
            return torch.stack(
                [network.tree_body(prefix.tokens, layout)[-1].sum() for network in networks]
            ).sum()
        finally:
            embeddings.sparse = was_sparse

    def _values(
        self, inputs: PackedInputs, layout: Layout | None, slots: np.ndarray, hidden: Tensor | None = None
    ) -> Tensor | None:
        """Returns the critic's value at each slot, and 0 for the slot -1.

        `hidden` holds the policy's hidden states, if they have been computed already.
        """
        if self.critic is None:
            return None
        if isinstance(self.critic.body, ScoringNetwork):
            states = self.critic.body.hidden(inputs, layout)
        else:
            if hidden is None:
                hidden = self.hidden(inputs, layout)
            states = hidden.detach()  # The critic's errors must never move the policy.
        indices = to_device(slots, self.device)
        return torch.where(indices >= 0, self.critic(states[indices]), 0)
