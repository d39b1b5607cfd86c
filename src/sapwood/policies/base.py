"""What the learner needs of any kind of policy."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor, nn

from sapwood.episode import Episode


@dataclass(frozen=True)
class Pack:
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


class Policy(Protocol):
    gap_tolerance: float  # the mean log-probability gap to its sampler that rounding can explain

    @property
    def model(self) -> nn.Module: ...

    def pack(self, episodes: Sequence[Episode], shares: int = 1) -> list[Pack]:
        """Where there is enough work, at least `shares` packs of about one size."""

    def score(self, pack: Pack, entropy: bool = False) -> Scores: ...

    def score_reference(self, pack: Pack) -> Tensor: ...

    def export(self, folder: Path, adapter: bool = False, prove: bool = True) -> None:
        """Writes the policy, and proves that what was written equals it."""
