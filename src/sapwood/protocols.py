"""The parts that plug into the loop. The loop knows nothing else of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from sapwood.episode import Episode, Group

if TYPE_CHECKING:
    from torch import Tensor

    from sapwood.models.base import Scores

Metrics = dict[str, Any]
Emit = Callable[..., None]  # passes an event's name and its details on to the callbacks


@dataclass(frozen=True)
class Batch:
    groups: Sequence[Group]
    discarded: Sequence[Group] = ()  # paid for and logged, but not trained on
    metrics: Metrics = field(default_factory=dict)


class Source(Protocol):
    def batch(self, step: int) -> Batch:
        """The groups for this step, counted from 1. It may already be working on later steps."""

    def trained(self, step: int) -> None:
        """From now on `state` counts that step's tasks as done."""

    def state(self) -> Mapping[str, Any]: ...


@dataclass(frozen=True)
class Target:
    """An episode in the update. `weight` holds the whole step's denominator, so losses simply add up."""

    episode: Episode
    advantage: float
    weight: float


@dataclass(frozen=True)
class Plan:
    targets: list[Target]  # only those with something to learn from
    advantages: Mapping[Episode, float]
    metrics: Metrics = field(default_factory=dict)
    merged: Sequence[Episode] = ()  # trained as part of a target's episode

    def with_advantages(self, found: Sequence[float] | None) -> "Plan":
        """Of the targets, where only the learner's critic could tell them."""
        episodes = [target.episode for target in self.targets]
        return self if found is None else replace(self, advantages=dict(zip(episodes, found, strict=True)))


class Objective(Protocol):
    epochs: int
    target_kl: float | None = None  # the epochs end once the loss's `step_kl` is past it
    needs_entropy: bool = False
    needs_reference: bool = False
    needs_values: bool = False

    def plan(self, groups: Sequence[Group]) -> Plan: ...

    def credit(self, targets: Sequence[Target], values: Sequence[np.ndarray]) -> tuple[list[Target], Metrics]:
        """With `needs_values`: the targets again, in the light of `Policy.values` for each."""
        return list(targets), {}

    def loss(self, targets: Sequence[Target], scores: "Scores") -> tuple["Tensor", Mapping[str, "Tensor"]]:
        """The loss of one micro-batch, and sums over its decisions, which are logged as means.

        One that is named `mean:NAME` is its share of a mean already.
        """


@dataclass(frozen=True)
class LearningRates:
    """Of one step. A plain number is a `factor` alone."""

    factor: float  # on the rate of every part
    own: Mapping[str, float] = field(default_factory=dict)  # in place of a part's usual rate; 0 freezes it


class Learner(Protocol):
    def update(
        self,
        objective: Objective,
        targets: Sequence[Target],
        rates: LearningRates | float,
        tell: Emit | None = None,
    ) -> Metrics: ...

    def weights(self) -> Mapping[str, Any]:
        """The trainable ones, for the sampler."""

    def logprobs(self, episodes: Sequence[Episode]) -> list[np.ndarray]:
        """Of each episode's decisions under today's weights, for testing a sampler."""

    def save(self, folder: Path) -> None: ...

    def load(self, folder: Path) -> None: ...

    def export(self, folder: Path, adapter: bool = False, prove: bool = True) -> None: ...

    def memory(self) -> tuple[int, int]:
        """The most bytes that were in use on a learner's device, and how many it has."""
