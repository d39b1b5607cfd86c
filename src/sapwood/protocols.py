"""The parts that plug into the training loop. The loop knows them only through these protocols."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from sapwood.episode import Episode, Group

if TYPE_CHECKING:
    from torch import Tensor

    from sapwood.learner.step_size import StepSize
    from sapwood.models.base import Scores

Metrics = dict[str, Any]
Emit = Callable[..., None]  # Passes an event's name and its details on to the user's callbacks.

NOT_FINITE = "the loss or the gradient was not finite"  # A value of the metric `skipped`.


@dataclass(frozen=True)
class Batch:
    """The scored groups of one step."""

    groups: Sequence[Group]
    discarded: Sequence[Group] = ()  # These were sampled and are logged, but are not trained on.
    metrics: Metrics = field(default_factory=dict)


class Source(Protocol):
    """Supplies each step's batch, by playing episodes or by reading them from the rows."""

    def batch(self, step: int) -> Batch:
        """Returns the batch of a step, counted from 1. The source may already be working on later steps."""

    def trained(self, step: int) -> None:
        """Records that the step's tasks are done, so that a resume from `state` does not draw them again."""

    def state(self) -> Mapping[str, Any]:
        """Returns the JSON that a checkpoint must hold for the source to continue."""


@dataclass(frozen=True)
class Target:
    """An episode that the update trains on.

    `weight` includes the denominator of the whole step, so the losses of micro-batches simply add up.
    """

    episode: Episode
    advantage: float
    weight: float
    # False if the rewards of the whole step taught nothing. No regulariser may then move the policy.
    step_has_signal: bool = field(default=True, kw_only=True)


@dataclass(frozen=True)
class Plan:
    """What an algorithm makes of a step's groups."""

    targets: list[Target]  # Only the episodes that have something to teach.
    advantages: Mapping[Episode, float]  # For the episode records.
    metrics: Metrics = field(default_factory=dict)
    merged: Sequence[Episode] = ()  # Episodes that are trained as part of another target, as in a DPO pair.
    marked_replies: Mapping[Episode, Sequence[Any]] = field(default_factory=dict)  # See `runs.disagreement`.

    def with_advantages(self, advantages: Sequence[float] | None) -> "Plan":
        """Returns the plan with one advantage for each target, if the learner's critic computed them."""
        if advantages is None:
            return self
        episodes = [target.episode for target in self.targets]
        return replace(self, advantages=dict(zip(episodes, advantages, strict=True)))


class Objective(Protocol):
    """What the loop and the learner need from an algorithm. `algorithms.base.Algorithm` implements it."""

    @property
    def epochs(self) -> int: ...

    @property
    def minibatch_count(self) -> int:
        """The number of optimizer steps in an epoch, each on a part of the tasks."""

    @property
    def kl_limit(self) -> float | None:
        """The value of the metric `step_kl` above which the rest of an update is skipped."""

    @property
    def needs_entropy(self) -> bool: ...

    @property
    def needs_reference(self) -> bool: ...

    @property
    def needs_start(self) -> bool: ...

    @property
    def needs_teacher(self) -> bool: ...

    @property
    def needs_critic(self) -> bool: ...

    def plan(self, groups: Sequence[Group]) -> Plan: ...

    def use_values(
        self, targets: Sequence[Target], values: Sequence[np.ndarray]
    ) -> tuple[list[Target], Metrics]:
        """Returns the targets with advantages from the critic. `values` is `Policy.values` for each."""

    def compute_loss(
        self, targets: Sequence[Target], scores: "Scores"
    ) -> tuple["Tensor", Mapping[str, "Tensor"]]:
        """Returns one micro-batch's share of the step's loss, and its metrics.

        A metric is a sum over the micro-batch's tokens, which the learner divides by the step's tokens. A
        metric named `mean:NAME` is already divided, so the learner only adds it up.
        """


@dataclass(frozen=True)
class LearningRates:
    """The learning rates of one step."""

    factor: float  # The schedule's factor, which multiplies the rate of every parameter group.
    own: Mapping[str, float] = field(default_factory=dict)  # Replaces a group's usual rate. 0 freezes it.
    policy_scale: float = 1.0  # A further factor for all but the critic, from `optimizer.update_kl`.


class Learner(Protocol):
    """Holds the weights that train and their optimizer, in this process or on a cluster."""

    step_size: "StepSize | None"  # It measures each update, and may correct it.

    def update(
        self,
        objective: Objective,
        targets: Sequence[Target],
        rates: LearningRates | float,
        emit: Emit | None = None,
        /,
    ) -> Metrics:
        """Trains on one step's targets. A plain number for `rates` is the schedule's factor."""

    def weights(self) -> Mapping[str, Any]:
        """Returns the trainable weights, for the sampler."""

    def logprobs(self, episodes: Sequence[Episode], float32: bool = False) -> list[np.ndarray]:
        """Returns the log-probability of each episode's action tokens under the current weights.

        With `float32`, they are computed in that precision, whatever the run's is.
        """

    def teacher_kl(self, episodes: Sequence[Episode]) -> tuple[list[np.ndarray], int]:
        """Returns the KL divergence from the teacher at each action token, and the teacher's passes."""

    def save(self, folder: Path) -> None: ...

    def load(self, folder: Path) -> None: ...

    def export(
        self, folder: Path, adapter: bool = False, prove: bool = True, bfloat16: bool = False
    ) -> None: ...

    def memory(self) -> tuple[int, int]:
        """Returns the most bytes that have been in use on a learner's device, and the device's size."""
