"""Hashes of a recipe's environment, tools and teacher."""

from pathlib import Path
from typing import Any

from sapwood.config.recipe import Recipe
from sapwood.config.record import to_table
from sapwood.envs.catalog import built_in
from sapwood.rewards.identity import describe
from sapwood.runs.hashes import hash_value
from sapwood.utils.text import redact
from sapwood.utils.usercode import split_reference


def env_identity(recipe: Recipe) -> dict[str, str]:
    identity = {f"tool {number}": _hash_code(entry) for number, entry in enumerate(recipe.tools, 1)}
    if recipe.env is not None:
        identity |= {"class": _hash_code(recipe.env), "options": hash_value(to_table(recipe)["env_options"])}
    if own := built_in(recipe.env, recipe.env_options):
        identity |= own.identity()
        if (retriever := recipe.env_options.get("retriever")) is not None:
            identity["retriever"] = _hash_code(retriever)
    if teacher := recipe.teacher:
        who = _hash_code(teacher.function or f"{teacher.model} {teacher.url}")
        how = [teacher.branches, teacher.temperature, teacher.max_tokens]
        hashes = teacher.weights_identity("teacher") | teacher.body_identity()
        identity["teacher"] = hash_value([who, *how, *hashes.values()])
    return identity


def _hash_code(entry: Any) -> str:
    reference = split_reference(entry) if isinstance(entry, str) else None
    if reference and reference[0].endswith(".py"):
        return hash_value([reference[1], Path(reference[0]).read_text(encoding="utf-8", errors="replace")])
    return hash_value(describe(redact(entry) if isinstance(entry, str) else entry))
