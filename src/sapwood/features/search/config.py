"""The recipe's `[teacher]`: a model or a function that rewrites the search agent's bad queries."""

from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import PositiveInt, model_validator

from sapwood.config.sections import FeatureSection
from sapwood.rewards.code_hash import hash_code
from sapwood.rewards.judge.backend import ClientConfig
from sapwood.runs.hashes import hash_value
from sapwood.settings import HASHED, LAUNCHER_ONLY, Mark

if TYPE_CHECKING:
    from sapwood.config.recipe import Recipe
    from sapwood.rollout.collector import Brancher
    from sapwood.runs.ledger import Ledger

_KEYS_FOR_A_FUNCTION = ("function", "branches", "timeout")


class TeacherConfig(ClientConfig, FeatureSection):
    section_marks = (HASHED, LAUNCHER_ONLY)
    adds_branches = True

    model: Annotated[str, Mark.MODEL] = ""
    function: Annotated[Any, Mark.CODE] = None
    branches: PositiveInt = 2  # The most that one group gets.

    @model_validator(mode="after")
    def _is_model_or_function(self) -> Self:
        if (self.function is None) != bool(self.model):
            raise ValueError("give either `model` or `function`")
        for key, field in type(self).model_fields.items():
            if not self.model and key not in _KEYS_FOR_A_FUNCTION and getattr(self, key) != field.default:
                raise ValueError(f"`{key}` has no effect on a `function`")
        return self

    def check_recipe(self, recipe: "Recipe") -> None:
        if "search" not in recipe.rewards:
            raise ValueError(
                "[teacher] rewrites the queries that the reward `search` finds bad; add that reward"
            )
        if not recipe.algorithm.learns_from_branches:
            name = recipe.algorithm.name
            raise ValueError(f'[teacher] has no effect with algorithm.name = "{name}"; set teacher = "none"')

    def identity(self) -> dict[str, str]:
        who = hash_code(self.function or f"{self.model} {self.url}")
        hashes = self.weights_identity("teacher") | self.body_identity()
        return {
            "teacher": hash_value([who, self.branches, self.temperature, self.max_tokens, *hashes.values()])
        }

    def open_brancher(self, ledger: "Ledger") -> "Brancher":
        from sapwood.features.search.branches import TeacherBrancher
        from sapwood.features.search.teacher import Teacher

        return TeacherBrancher(Teacher(self, ledger))
