"""A model's named groups of parameters, the policy and the critic, and what is frozen in them."""

from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import TypeVar

from torch import Tensor, nn

from sapwood.errors import BadInput
from sapwood.learner.former_names import TOWERS
from sapwood.models.multimodal import text_only_name

T = TypeVar("T")

ALL_FROZEN = "freeze: it leaves nothing to train"


def group_of(name: str) -> str:
    return "critic" if name.startswith("critic.") else "policy"


def only(group: str, named: Mapping[str, T]) -> dict[str, T]:
    return {name: value for name, value in named.items() if group_of(name) == group}


def trainable(model: nn.Module) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def kept(model: nn.Module) -> dict[str, Tensor]:
    """What a checkpoint holds: also what is frozen now, since another stage may have trained it."""
    frozen = getattr(model, "frozen", ())
    return {name: p for name, p in model.named_parameters() if p.requires_grad or name in frozen}


def _fits(name: str, pattern: str) -> bool:
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def matching(names: Collection[str], patterns: Sequence[str]) -> set[str]:
    """A pattern other than a group is dotted parts of the names of the policy's parameters."""
    chosen = set()
    # An image-and-text model's towers are always frozen, and a recipe may still say so.
    has_towers = any(text_only_name(name) != name for name in names)
    towers = [f"model.model.{tower}" for tower in (*TOWERS, "visual") if has_towers]
    for pattern in sorted(set(patterns) - {"policy", "critic"}):
        found = {name for name in names if _fits(name, pattern) or _fits(text_only_name(name), pattern)}
        if not found and not any(_fits(tower, pattern) for tower in towers):
            example = next(iter(names)).partition(".")[2]
            raise BadInput(
                f"freeze: `{pattern}` is no part of the name of a weight that trains, such as {example}"
            )
        chosen |= found
    return chosen


def freeze(model: nn.Module, group: str, patterns: Sequence[str]) -> None:
    members = only(group, trainable(model))
    chosen = matching(members, patterns) if group == "policy" else set()
    for name in (chosen := set(members) if group in patterns else chosen):
        members[name].requires_grad_(False)
    vars(model)["frozen"] = {*getattr(model, "frozen", ()), *chosen}
