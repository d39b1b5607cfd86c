"""The recipe's `[[mix]]`. Each entry overrides the rest of the recipe, as a stage does."""

import math
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from sapwood.config import stages
from sapwood.settings import nearest

if TYPE_CHECKING:
    from sapwood.config.recipe import Recipe

_KEYS = ("name", "weight", "data", "rewards", "tools", "env", "env_options", "agent", "rollout", "eval")
# The other keys of these sections describe a whole step, or the policy that all entries share.
_SECTION_KEYS = {
    "rollout": ("max_tokens", "max_turns", "max_tool_tokens", "stop", "template_options", "timeout"),
    "eval": ("rewards", "by"),
}
_NAME = re.compile(r"[^\W\d][\w-]{0,39}")  # It becomes part of file names and of dotted keys.


def check_entries(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Raises ValueError for a bad name, weight or key. `Recipe.each_entry` checks the values."""
    names: list[str] = []
    for number, entry in enumerate(entries):
        name, weight = entry.get("name"), entry.get("weight", 1)
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise ValueError(
                f"entry {number} needs a `name` of up to 40 letters, digits, - and _, first a letter"
            )
        if name.lower() in (*names, "held_out", "train"):
            raise ValueError(f"the name `{name}` is taken; choose another")
        names.append(name.lower())
        if isinstance(weight, bool) or not isinstance(weight, int | float) or not 0 <= weight < math.inf:
            raise ValueError(f"{name}: `weight` must be a number, of 0 or more (got {weight!r:.60})")
        _check_keys(name, entry)
    if entries and not any(entry.get("weight", 1) for entry in entries):
        raise ValueError("every `weight` is 0, so there is nothing to train on")
    return entries


def _check_keys(name: str, entry: Mapping[str, Any]) -> None:
    for key, value in entry.items():
        if key not in _KEYS:
            raise ValueError(f"{name}: an entry cannot set `{key}`; {nearest(key, _KEYS)}")
        for inner in value if isinstance(value, Mapping) else ():
            if inner not in _SECTION_KEYS.get(key, [inner]) or (key, inner) == ("data", "sampling"):
                raise ValueError(f"{name}: an entry cannot set `{key}.{inner}`; set it above the mix")


def entry_table(recipe: "Recipe", entry: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the table of the recipe that would train on this entry alone."""
    table = stages.merge(recipe, {key: value for key, value in entry.items() if key != "weight"})
    del table["mix"]
    has_turns = table.get("tools") or table.get("env") is not None or table.get("agent") is not None
    if not has_turns and "max_turns" not in entry.get("rollout", ()):  # It is there for the other entries.
        table.get("rollout", {}).pop("max_turns", None)
    return table
