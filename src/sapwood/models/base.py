"""What the learner needs of any kind of policy."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from sapwood.episode import Episode


@dataclass(frozen=True)
class MicroBatch:
    """One micro-batch. An episode is never split, since some losses need all of it."""

    members: list[int]  # indices of its episodes
    size: int  # tokens, or whatever else the policy computes on
    inputs: Any


@dataclass(frozen=True)
class Scores:
    """One value for each decision of a pack's episodes, in order."""

    logprobs: Tensor
    entropy: Tensor | None = None
    reference: Tensor | None = None  # log-probabilities under the starting policy
    values: Tensor | None = None  # the critic's, before the decision
    # Where only a random part of the decisions is scored: factors that keep sums unbiased, 0 for the rest.
    weights: Tensor | None = None
    old: Tensor | None = None  # where `logprobs` only estimate the sampler's: that estimate under its weights

    def weighted(self, values: Tensor) -> Tensor:
        return values if self.weights is None else values * self.weights


class Policy(Protocol):
    gap_tolerance: float  # the mean log-probability gap to its sampler that rounding can explain

    @property
    def model(self) -> nn.Module:
        """Its child `model` acts, and its child `critic`, if it has one, estimates values."""

    def pack(self, episodes: Sequence[Episode], shares: int = 1) -> list[MicroBatch]:
        """Where there is enough work, at least `shares` packs of about one size."""

    def score(self, pack: MicroBatch, entropy: bool = False) -> Scores: ...

    def score_reference(self, pack: MicroBatch) -> Tensor: ...

    def values(self, pack: MicroBatch) -> Tensor:
        """For each episode in turn: the critic's value before each decision, and then one more.

        That is of the state in the last turn's payload as `after`, where a cap cut the episode, or else 0.
        """

    def export(self, folder: Path, adapter: bool = False, prove: bool = True) -> None:
        """Writes the policy, and proves that what was written equals it."""


class TrainablePolicy(Policy, Protocol):
    """What putting a run together needs of it besides."""

    no_tree: str | None  # why a language model is computed in plain batches

    def facts(self) -> dict[str, object]: ...

    def add_critic(self, model: str | None, seed: int) -> None: ...

    def keep_reference(self) -> None: ...

    def recompute_activations(self) -> None: ...


@torch.no_grad()
def episode_logprobs(policy: Policy, episodes: Sequence[Episode]) -> list[np.ndarray]:
    found: dict[int, Tensor] = {}
    for pack in policy.pack(episodes):
        scores = policy.score(pack)
        values = scores.weighted(scores.logprobs).cpu().split([episodes[at].length for at in pack.members])
        found.update(zip(pack.members, values, strict=True))
    return [found[index].numpy() for index in range(len(episodes))]
