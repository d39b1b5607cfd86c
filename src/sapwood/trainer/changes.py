"""Says in words how a run's manifest differs from that of the recipe as it is now. It reads no files."""

import json
from collections.abc import Mapping
from functools import cache
from typing import Any

from sapwood.config.recipe import Recipe
from sapwood.runs.files import to_json
from sapwood.trainer.guarded_settings import guarded_keys, guarded_settings, is_guarded

_HASHED_KINDS = ("data", "rewards", "env")


def change_kinds() -> list[str]:
    """Returns the words that `accept_changes` may hold."""
    return list(dict.fromkeys(["model", *_HASHED_KINDS, *guarded_keys()]))


def find_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """Returns a description of each kind of change. Whatever `now` leaves out is not compared."""
    found = {"model": _model_change(before["model"], now.get("model", before["model"]))}
    for kind in _HASHED_KINDS:
        found[kind] = _hash_changes(before[kind], now.get(kind, before[kind]))
    if not found["data"]:
        found["data"] = _prompt_changes(before.get("reading", {}), now.get("reading", {}))
    for key, value in now.get("settings", {}).items():
        # A setting that is newer than the run had its default then.
        change = _setting_change(key, before["settings"].get(key, _defaults()[key]), value)
        found[key] = ", ".join(filter(None, [found.get(key), change]))
    return {kind: change for kind, change in found.items() if change}


@cache
def _defaults() -> dict[str, Any]:
    return json.loads(to_json(guarded_settings(Recipe.model_validate({}))))


def _differing(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [key for key in sorted({*old, *new}) if old.get(key) != new.get(key)]


def _model_change(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    keys = set(_differing(old, new)) - {"name"}  # The same files may be found under another name.
    if not keys:
        return ""
    if keys == {"critic_sha256"}:
        return "the critic's model is another"
    if keys == {"teacher_sha256"}:
        return "the teacher's model is another"
    if "policy" in keys:
        return f"the policy was {old.get('policy', 'causal')} and is now {new.get('policy', 'causal')}"
    if keys == {"policy_sha256"}:
        return f"the code of the policy {new['policy']} changed"
    return f"the files of {new['name']} are not those of {old['name']} that the run started from"


def _hash_changes(old: Mapping[str, str], new: Mapping[str, str]) -> str:
    def describe(name: str) -> str:
        if name not in old:
            return f"`{name}` is new"
        return f"`{name}` changed" if name in new else f"`{name}` is gone"

    return ", ".join(map(describe, _differing(old, new)))


def _prompt_changes(old: Mapping[str, str], new: Mapping[str, str]) -> str:
    """The same rows give other prompts if, for example, data.prompt now leaves out Alpaca's `input`."""
    names = [name for name in _differing(old, new) if name in old and name in new]
    return ", ".join(f"`{name}` gives other prompts" for name in names)


def _setting_change(key: str, old: Any, new: Any) -> str:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return "" if old == new else f"it was {_shown(old)} and is now {_shown(new)}"
    defaults = _defaults()[key] or {}
    old, new = defaults | old, defaults | new
    # An earlier release may also have recorded settings that are now free to change.
    names = [name for name in _differing(old, new) if _is_still_guarded(key, name)]
    return ", ".join(
        f"{name} was {_shown(old.get(name))} and is now {_shown(new.get(name))}" for name in names
    )


def _is_still_guarded(key: str, name: str) -> bool:
    """`name` is a key of the section `key`. Under `stages` it is dotted, as in `0.optimizer.lr`."""
    if key == "stages" and name.count(".") == 2:
        _, key, name = name.split(".")
    section_class = Recipe.section_class(key)
    return section_class is None or is_guarded(section_class, name)


def _shown(value: Any) -> Any:
    return "unset" if value is None else value
