"""The recipe's `[eval]` and `[update]`, and the base class of a feature's own section."""

from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, field_validator, model_validator

from sapwood.settings import FREE_ON_RESUME, HASHED, Config, Mark

if TYPE_CHECKING:
    from sapwood.config.recipe import Recipe
    from sapwood.rollout.collector import Brancher
    from sapwood.runs.ledger import Ledger


def as_reward_table(rewards: Any) -> Any:
    """Turns one reward or a list of rewards, as Python may give them, into a table with weights of 1."""
    if isinstance(rewards, str) or callable(rewards):
        rewards = [rewards]
    return dict.fromkeys(rewards, 1.0) if isinstance(rewards, list | tuple) else rewards


class EvalConfig(Config):
    every: Annotated[NonNegativeInt, FREE_ON_RESUME] = 0  # 0 evaluates only before and after training.
    rewards: Annotated[dict[Any, Any] | None, HASHED, Mark.REWARDS] = None  # None uses the training rewards.
    samples: Annotated[int, FREE_ON_RESUME] = Field(default=1, ge=1, le=1024)  # Rollouts of each task.
    temperature: Annotated[NonNegativeFloat | None, FREE_ON_RESUME] = None  # See `Recipe.eval_temperature`.
    by: Annotated[str | None, FREE_ON_RESUME] = None  # A column, each of whose values gets its own score.
    stop_at: Annotated[float | None, FREE_ON_RESUME] = None
    patience: Annotated[PositiveInt | None, FREE_ON_RESUME] = None
    min_gain: Annotated[NonNegativeFloat, FREE_ON_RESUME] = 0.0

    _read_rewards = field_validator("rewards", mode="before")(as_reward_table)

    @model_validator(mode="after")
    def _samples_differ(self) -> Self:
        if self.samples > 1 and self.temperature == 0:
            raise ValueError(
                "at temperature 0 all `samples` of a task are the same; raise `temperature`, or leave it out"
            )
        return self

    @property
    def stops_early(self) -> bool:
        return self.stop_at is not None or self.patience is not None


class UpdateConfig(Config):
    pack_tokens: Annotated[PositiveInt, FREE_ON_RESUME] = 2048  # The size of a micro-batch.
    activation_checkpointing: Annotated[bool | None, FREE_ON_RESUME] = None  # None is when it is needed.
    measure_kl: Annotated[bool, FREE_ON_RESUME] = True  # Whether to log `update_kl`, which costs a pass.


class FeatureSection(Config):
    """A table of the recipe that a feature adds, by listing its class under "section" in `PROVIDES`."""

    section_marks: ClassVar[tuple[Mark, ...]] = ()  # Marks of the table as a whole.
    adds_branches: ClassVar[bool] = False  # If true, the class must define `open_brancher`.

    def check_recipe(self, recipe: "Recipe") -> None:
        """Raises ValueError if the rest of the recipe does not suit this section."""

    def identity(self) -> dict[str, str]:
        """Returns the hashes by which a resume compares a section that is marked HASHED."""
        return {}

    def open_brancher(self, ledger: "Ledger") -> "Brancher":
        raise NotImplementedError
