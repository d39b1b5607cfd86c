"""How a table in `[[stages]]` overrides the rest of the recipe."""

from collections.abc import Mapping
from typing import Any

from sapwood.settings import Config

SECTIONS = (
    "data",
    "rollout",
    "algorithm",
    "optimizer",
    "critic",
    "eval",
    "update",
    "sandbox",
    "teacher",
    "memory",
    "diffusion",
)
KEYS = ("name", "steps", "epochs", "rewards", "env", "env_options", "tools", "freeze", "callbacks", *SECTIONS)


def given(config: Config) -> dict[str, Any]:
    """What was set, without the defaults."""
    values = {name: getattr(config, name) for name in config.model_fields_set}
    return {name: given(value) if isinstance(value, Config) else value for name, value in values.items()}


def merge(recipe: Mapping[str, Any], stage: Mapping[str, Any]) -> dict[str, Any]:
    table = {key: value for key, value in recipe.items() if key != "stages"}
    algorithm, own = table.get("algorithm") or {}, stage.get("algorithm")
    name = own.get("name") if isinstance(own, Mapping) else None
    # Settings that were chosen for one algorithm or environment do not carry over to another.
    if name not in (None, algorithm.get("name", "grpo")):
        table.pop("algorithm", None)
    if (name or algorithm.get("name")) != "ppo":
        table.pop("critic", None)
    if (
        isinstance(data := stage.get("data"), Mapping)
        and "eval" in data
        and table.get("data", {}).get("eval_fraction")
    ):
        table["data"] = {key: value for key, value in table["data"].items() if key != "eval_fraction"}
    for one, other in (("steps", "epochs"), ("epochs", "steps")):
        if stage.get(one) not in (None, "none"):
            table.pop(other, None)
    if "env" in stage:
        table.pop("env_options", None)
    return _overridden(table, {key: value for key, value in stage.items() if key != "name"}, SECTIONS)


def _overridden(
    table: Mapping[str, Any], changes: Mapping[str, Any], sections: tuple[str, ...] = ()
) -> dict[str, Any]:
    result = dict(table)
    for key, value in changes.items():
        if value is None or (isinstance(value, str) and value == "none" and key != "backend"):
            result.pop(key, None)
        elif key in sections and isinstance(value, Mapping):
            result[key] = _overridden(result.get(key) or {}, value)
        else:
            result[key] = value
    return result
