"""Selects and freezes a model's parameters by name. Each belongs to the group "policy" or "critic"."""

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
    """Returns the entries whose parameter names belong to the group."""
    return {name: value for name, value in named.items() if group_of(name) == group}


def trainable(model: nn.Module) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def kept(model: nn.Module) -> dict[str, Tensor]:
    """Returns the parameters that a checkpoint holds.

    Besides the trainable ones, these are the ones that `freeze` froze, since another stage may train them.
    """
    frozen = getattr(model, "frozen", ())
    return {
        name: parameter
        for name, parameter in model.named_parameters()
        if parameter.requires_grad or name in frozen
    }


def _matches(name: str, pattern: str) -> bool:
    """Returns whether the pattern, which may hold wildcards, matches whole dotted parts of the name."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def matching(names: Collection[str], patterns: Sequence[str]) -> set[str]:
    """Returns the parameter names that the patterns of a recipe's `freeze` select.

    The group names "policy" and "critic" are skipped. Any other pattern that selects nothing raises
    `BadInput`.
    """
    # An image-and-text model's towers are always frozen, and a recipe may still name them.
    towers = []
    if any(text_only_name(name) != name for name in names):
        towers = [f"model.model.{tower}" for tower in (*TOWERS, "visual")]
    selected = set()
    for pattern in sorted(set(patterns) - {"policy", "critic"}):
        matches = {
            name for name in names if _matches(name, pattern) or _matches(text_only_name(name), pattern)
        }
        if not matches and not any(_matches(tower, pattern) for tower in towers):
            example = next(iter(names)).partition(".")[2]
            raise BadInput(
                f"freeze: `{pattern}` is no part of the name of a weight that trains, such as {example}"
            )
        selected |= matches
    return selected


def freeze(model: nn.Module, group: str, patterns: Sequence[str]) -> None:
    """Freezes the group's parameters that the patterns select, and records their names in `model.frozen`.

    The group's own name selects all of it. Other patterns apply only to the policy.
    """
    members = only(group, trainable(model))
    selected = matching(members, patterns) if group == "policy" else set()
    if group in patterns:
        selected = set(members)
    for name in selected:
        members[name].requires_grad_(False)
    vars(model)["frozen"] = {*getattr(model, "frozen", ()), *selected}
