"""The interface of a kind of policy: its rules for the recipe, its loader, its sampler and its actor."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from sapwood import registry
from sapwood.engines.base import Sampler
from sapwood.episode import Episode
from sapwood.errors import BadInput
from sapwood.rollout.actor import ActorFactory
from sapwood.rollout.source import CarryOver
from sapwood.rollout.stage_data import StageData

if TYPE_CHECKING:  # A recipe is checked before torch is imported, which takes seconds.
    from sapwood.config.recipe import Recipe
    from sapwood.models.base import TrainablePolicy


class ParameterGroup(NamedTuple):
    """Weights outside the main model that have optimizer settings of their own."""

    prefix: str  # How their names begin. The last dotted part is the group's name.
    lr: float | None  # None uses optimizer.lr.
    weight_decay: float
    allows_muon: bool = True


@dataclass(frozen=True)
class CardText:
    """What the model card says about the kind of model."""

    title: str
    library: str
    how_to_load: str = ""
    has_base_model: bool = True


class PolicySpec(ABC):
    """Everything that the core needs to know about one value of the recipe's `policy`.

    A spec is made from one stage's recipe, and making it loads no weights. To add a policy, subclass this,
    or `CausalSpec` for a language model. Then list the class under "policy" in a feature's `PROVIDES`, or
    name it in a recipe as `file.py:Class`.
    """

    # A language model needs `model`, and its observations and actions are chat messages.
    is_language_model: ClassVar[bool] = False
    # Its actors' requests are dataclasses with a field `temperature`, which `eval.temperature` replaces.
    has_request_temperature: ClassVar[bool] = False

    def __init__(self, recipe: "Recipe") -> None:
        """A subclass fills in the recipe's defaults first: at least optimizer.lr and rollout.max_turns."""
        self.recipe = recipe

    @classmethod
    def check_recipe(cls, recipe: "Recipe") -> None:
        """Raises ValueError for a setting that does not work with this policy."""
        return

    @classmethod
    @abstractmethod
    def identity(cls, recipe: "Recipe") -> dict[str, Any]:
        """Returns the starting weights' `name`, their `sha256` and any further hashes, for the manifest."""

    @abstractmethod
    def load(self) -> "TrainablePolicy":
        """Returns the policy with its starting weights."""

    @abstractmethod
    def sampler(self, policy: Any, overlap: bool) -> Sampler:
        """Returns a sampler for the loaded policy. With `overlap`, it samples while the learner updates."""

    @property
    @abstractmethod
    def actors(self) -> ActorFactory:
        """What turns an episode's observations into requests for the sampler, and its results into turns."""

    @abstractmethod
    def show_episode(self, episode: Episode) -> Sequence[tuple[str, bool]]:
        """Returns the episode as pieces of text for `sapwood check`, each with whether it is trained."""

    def check_tasks(self, data: StageData) -> list[str]:
        """Raises BadInput for a task that the policy cannot play, and returns any warnings."""
        return []

    def parameter_groups(self) -> list[ParameterGroup]:
        return []

    def learning_rates(self, epoch: int) -> dict[str, float]:
        """Returns the parameter groups that have another learning rate in that epoch. 0 freezes a group."""
        return {}

    def carry_over(self, epoch_of: Callable[[int], int], state: Mapping[str, Any] | None) -> CarryOver | None:
        """Returns what hands state from one step's episodes to the next step's, if the policy does that."""
        return None

    def complete_export(self, folder: Path, tools: Sequence[Any]) -> list[str]:
        """Adds the files that a deployment needs besides the weights. Returns lines for the model card."""
        return []

    def card_text(self, base_name: str, adapter: bool) -> CardText:
        return CardText(Path(base_name).name, "sapwood", has_base_model=False)

    def on_device(self, device: str, precision: str) -> Self:
        """Returns a copy that loads the policy on another device."""
        moved = copy.copy(self)
        moved.recipe = self.recipe.model_copy(update={"device": device, "precision": precision})
        return moved


def find_policy(name: str) -> type[PolicySpec]:
    try:
        return registry.load_subclass("policy", name, PolicySpec)  # type: ignore[type-abstract]
    except BadInput as error:
        raise BadInput(f"policy: {error}") from None


def make_spec(recipe: "Recipe") -> PolicySpec:
    return find_policy(recipe.policy)(recipe)


def first_set(settings: Mapping[str, Any]) -> str | None:
    """Returns the first key whose setting is in use, for a message that refuses it."""
    return next((key for key, value in settings.items() if value), None)
