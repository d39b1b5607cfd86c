"""The interface between the learner and a policy, whatever model the policy is built on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from sapwood.episode import Episode
from sapwood.models.prefix import SharedPrefix, sharing_prefixes


@dataclass(frozen=True)
class MicroBatch:
    """The episodes of one forward pass. An episode is never split, since some losses need all of it."""

    members: list[int]  # The indices of its episodes, in the list that was given to `Policy.pack`.
    size: int  # Its cost in tokens, or in whatever else the policy computes on.
    inputs: Any  # Only the policy that made the micro-batch reads these.
    # What it begins with, if that is computed once for it and its neighbours. The first of them counts it in
    # `size`. Iterate over such micro-batches with `sharing_prefixes`.
    prefix: SharedPrefix | None = None


@dataclass(frozen=True)
class Scores:
    """What a policy computes on a micro-batch. Each tensor has one value for each action token, in order."""

    logprobs: Tensor
    entropy: Tensor | None = None
    reference: Tensor | None = None  # The log-probabilities under the reference policy.
    values: Tensor | None = None  # The critic's value of the state before the action token.
    # A policy that scores only a random subset of the tokens gives factors that keep sums unbiased.
    # A token that it did not score has the weight 0.
    weights: Tensor | None = None
    # A policy whose `logprobs` are only an estimate gives the same estimate under the sampler's weights.
    old: Tensor | None = None
    start: Tensor | None = None  # The learner's own log-probabilities when the update began.
    teacher_kl: Tensor | None = None  # KL(policy || teacher) over the whole vocabulary, before the token.
    teacher_choice: Tensor | None = None  # The id of the token that the teacher finds most likely there.

    def weighted(self, values: Tensor) -> Tensor:
        """Multiplies per-token values by `weights`, if there are any."""
        return values if self.weights is None else values * self.weights


class Policy(Protocol):
    """A model that the learner can train: it groups episodes into micro-batches and scores their actions."""

    gap_tolerance: float  # The mean log-probability gap to its sampler that rounding can explain.

    @property
    def model(self) -> nn.Module:
        """The module with all the weights. Its child `model` acts, and its child `critic` may give values."""

    def pack(self, episodes: Sequence[Episode], shares: int = 1) -> list[MicroBatch]:
        """Groups the episodes into micro-batches.

        Given enough work, it makes at least `shares` of about one size, so that every learner gets one.
        """

    def score(self, micro_batch: MicroBatch, entropy: bool = False) -> Scores:
        """Scores the action tokens under the current weights, with gradients."""

    def score_reference(self, micro_batch: MicroBatch) -> Tensor:
        """Returns the log-probabilities of the action tokens under the frozen reference policy."""

    def values(self, micro_batch: MicroBatch) -> Tensor:
        """Returns, episode by episode, the critic's value before each action token and then a final value.

        The final value is 0, unless a limit cut the episode short. Then it is the value of the state that
        the last turn's payload holds as `after`.
        """

    def export(self, folder: Path, adapter: bool = False, prove: bool = True, bfloat16: bool = False) -> None:
        """Writes the policy to the folder. With `prove`, it loads the files again and compares outputs."""


class TrainablePolicy(Policy, Protocol):
    """A policy with the further methods that the trainer calls while it sets up a run."""

    why_no_tree: str | None  # Why the model fell back from the prefix tree to padded batches, if it did.

    def facts(self) -> dict[str, object]:
        """Returns the device, the precision and the parameter counts, for the run's record."""

    def add_critic(self, model: str | None, seed: int) -> None:
        """Adds a value head, on the policy itself or on a separate model of that name."""

    def keep_reference(self) -> None:
        """Freezes a copy of the current weights as the reference policy."""

    def recompute_activations(self) -> None:
        """Turns on gradient checkpointing."""


@contextmanager
def in_float32(policy: Any) -> Iterator[None]:
    """Makes the policy compute in float32 inside the block. One with no `dtype` always does."""
    dtype = getattr(policy, "dtype", None)
    if dtype is not None:
        policy.dtype = torch.float32
    try:
        yield
    finally:
        if dtype is not None:
            policy.dtype = dtype


@torch.no_grad()
def episode_logprobs(policy: Policy, episodes: Sequence[Episode]) -> list[np.ndarray]:
    """Returns the log-probabilities of each episode's action tokens under the policy's current weights."""
    by_episode: dict[int, Tensor] = {}
    for micro_batch in sharing_prefixes(policy.pack(episodes), lambda batch: batch.prefix):
        scores = policy.score(micro_batch)
        lengths = [episodes[index].length for index in micro_batch.members]
        logprobs = scores.weighted(scores.logprobs).cpu().split(lengths)
        by_episode.update(zip(micro_batch.members, logprobs, strict=True))
    return [by_episode[index].numpy() for index in range(len(episodes))]
