"""What an algorithm is: the settings of `[algorithm]`, what it needs from a run, and what it computes."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import PositiveInt, PrivateAttr, field_validator, model_validator

from sapwood import registry
from sapwood.episode import EpisodeOrigin, Group, Task
from sapwood.protocols import Metrics, Plan, Target
from sapwood.settings import Config, Mark

if TYPE_CHECKING:  # A recipe is checked before torch is imported, which takes seconds.
    from torch import Tensor

    from sapwood.config.recipe import Recipe
    from sapwood.models.base import Scores

DEFAULT_ALGORITHM = "grpo"
# Format 1 of recipe.toml has these keys, set to 0, even for an algorithm that does not use them.
_RECORDED_AS_ZERO = ("kl", "entropy", "imitation")


@dataclass(frozen=True)
class StageFacts:
    """What an algorithm may need to know about the rest of the stage."""

    longest_episode: int = 1  # The most action tokens that an episode can have.
    has_rewards: bool = True  # [rewards] scores each episode at its end. If not, only the environment pays.
    has_branches: bool = False  # Groups hold episodes that branch off from others.
    unrewarded_sources: Collection[str | None] = ()  # The entries of a mix that have no [rewards].


class Algorithm(Config):
    """The base class of algorithms. A subclass's fields are its keys in `[algorithm]`.

    A subclass must define `plan` and `compute_loss`. The other members have defaults that suit an algorithm
    which samples groups of rollouts and compares their rewards.
    """

    needs_critic: ClassVar[bool] = False
    needs_teacher: ClassVar[bool] = False
    compares_groups: ClassVar[bool] = False  # It learns nothing from a group whose rewards are all equal.
    is_supervised: ClassVar[bool] = False  # It fits given completions, so it scores them at temperature 1.
    hub_tag: ClassVar[str] = "reinforcement-learning"  # The tag on the exported model's card.

    name: Annotated[str, Mark.CODE]
    epochs: PositiveInt = 1  # Passes of the optimizer over each step's episodes.

    _stage: StageFacts = PrivateAttr(StageFacts())

    def plan(self, groups: Sequence[Group]) -> Plan:
        """Chooses the episodes of a step to train on, each with its advantage and its weight in the loss."""
        raise NotImplementedError

    def compute_loss(
        self, targets: Sequence[Target], scores: "Scores"
    ) -> tuple["Tensor", Mapping[str, "Tensor"]]:
        """Returns one micro-batch's share of the step's loss, and metrics. See `protocols.Objective`."""
        raise NotImplementedError

    def use_values(
        self, targets: Sequence[Target], values: Sequence[np.ndarray]
    ) -> tuple[list[Target], Metrics]:
        """Returns the targets with advantages from the critic's values. Only called with `needs_critic`."""
        return list(targets), {}

    @property
    def needs_reference(self) -> bool:
        """Whether `compute_loss` reads the log-probabilities of the policy with which the stage began."""
        return False

    @property
    def needs_start(self) -> bool:
        """Whether `compute_loss` reads the learner's own log-probabilities from before the update."""
        return False

    @property
    def minibatch_count(self) -> int:
        return 1

    @property
    def needs_entropy(self) -> bool:
        return False

    @property
    def kl_limit(self) -> float | None:
        """The distance from the sampling policy at which the rest of an update is skipped."""
        return None

    @property
    def always_samples(self) -> bool:
        """False if the rows themselves may hold the episodes, in which case no reward is needed."""
        return True

    @property
    def reward_threshold(self) -> float | None:
        """The reward that an episode must reach to be trained on, if the algorithm filters episodes."""
        return None

    @property
    def learns_from_branches(self) -> bool:
        return True

    def episode_origin(self, tasks: Sequence[Task]) -> EpisodeOrigin:
        """Says where this algorithm gets its episodes, given the training tasks."""
        return EpisodeOrigin.ROLLOUTS

    def check_recipe(self, recipe: "Recipe") -> None:
        """Raises ValueError if a setting outside `[algorithm]` does not suit this algorithm."""

    def check_rollouts(self, recipe: "Recipe") -> None:
        """Raises BadInput if the recipe cannot give rollouts to learn from. Only called if it must."""

    def for_stage(self, facts: StageFacts) -> Self:
        """Returns a copy that is ready to train that stage."""
        ready = self.model_copy()
        ready._stage = facts
        return ready

    def for_timing(self) -> "Algorithm":
        """Returns the algorithm with which `sapwood check` times an update on plain `Target`s."""
        return self

    def warnings(self, recent: Sequence[Metrics]) -> Iterator[tuple[str, str]]:
        """Yields a kind and a message if the metrics of the latest steps show that nothing is learned."""
        reward = recent[-1]["reward"]
        if stayed_zero(recent, "signal") and reward is not None:
            yield (
                "no_signal",
                f"No signal: for {len(recent)} steps, every rollout of a task got the same reward (now "
                f"{reward:.3g} on average), so there is nothing to learn. "
                "If that is the lowest reward, add examples to the prompt, use easier tasks or give partial "
                "credit; if the highest, use harder tasks.",
            )

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        find_algorithm(name)
        return name

    @model_validator(mode="before")
    @classmethod
    def _refuse_other_algorithms_keys(cls, values: Any) -> Any:
        if not isinstance(values, Mapping) or values.keys() <= cls.model_fields.keys():
            return values
        others = {key for name in registry.names("algorithm") for key in find_algorithm(name).model_fields}
        foreign = [key for key in values if key in others and key not in cls.model_fields]
        for key in foreign:
            if values[key] is not None and not (key in _RECORDED_AS_ZERO and values[key] == 0):
                raise ValueError(f'`{key}` has no effect with name = "{values["name"]}"')
        return {key: value for key, value in values.items() if key not in foreign}


def find_algorithm(name: str) -> type[Algorithm]:
    return registry.load_subclass("algorithm", name, Algorithm)


def read_algorithm(table: Any) -> Any:
    """Validates a recipe's `[algorithm]` with the class that its `name` chooses."""
    if not isinstance(table, Mapping):
        return table
    name = Algorithm(name=table.get("name", DEFAULT_ALGORITHM)).name
    return find_algorithm(name).model_validate({**table, "name": name})


def stayed_zero(recent: Sequence[Metrics], metric: str) -> bool:
    """Whether there are several recent steps, and the metric was 0 in all of them."""
    return len(recent) >= 2 and all(step.get(metric) == 0 for step in recent)
