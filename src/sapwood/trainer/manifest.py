"""A run's `manifest.json`, which records what the run was made from. `changes` compares two of them."""

import json
import platform
import subprocess
import tomllib
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

from sapwood.config.recipe import Recipe
from sapwood.policies.base import find_policy
from sapwood.policies.teacher import named_teacher
from sapwood.rewards.code_hash import hash_code
from sapwood.rewards.judge import Judge
from sapwood.runs.files import to_json
from sapwood.runs.folder import FORMAT
from sapwood.runs.hashes import hash_model, hash_value
from sapwood.trainer.env_identity import env_identity
from sapwood.trainer.guarded_settings import guarded_settings
from sapwood.trainer.inputs import StageInputs
from sapwood.utils.pretrained import model_folder
from sapwood.utils.usercode import split_reference

Manifest = dict[str, Any]
T = TypeVar("T")

_LIBRARIES = ("sapwood", "torch", "transformers", "peft", "math-verify")


def new_manifest(stages: Sequence[StageInputs], recipe: Recipe) -> Manifest:
    entries = [inputs.entries for inputs in stages]
    manifest = {
        "format": FORMAT,
        "model": model_identity(recipe),
        "data": hashes_of(entries, lambda inputs: inputs.tasks.fingerprint),
        "reading": hashes_of(entries, lambda inputs: inputs.tasks.reading),
        "rewards": hashes_of(entries, lambda inputs: inputs.fingerprint()),
        "env": hashes_of(entries, lambda inputs: env_identity(inputs.recipe) | inputs.env_hashes),
        "algorithms": [_without_file(inputs.recipe.algorithm.name) for inputs in stages],
        "critics": [inputs.recipe.algorithm.needs_critic for inputs in stages],
        "settings": guarded_settings(recipe),
        "judges": _judges(stages),
        "steps": sum(inputs.recipe.steps for inputs in stages),
        "budget": stages[0].ledger.caps,
        "versions": {
            "python": platform.python_version(),
            **{name: metadata.version(name) for name in _LIBRARIES},
        },
        "git": _git_state(),
        "accepted_changes": [],
    }
    return json.loads(to_json(manifest))


def upgraded(manifest: Manifest, run: Path) -> Manifest:
    """Returns a run's manifest with the entries that the release which wrote it did not yet record."""
    manifest = {"critics": [name == "ppo" for name in manifest.get("algorithms", [])]} | manifest
    if "data" in manifest["settings"] or not (run / "recipe.toml").exists():
        return manifest
    # The manifest lacks data.chat, but the run's own copy of its recipe has it.
    recipe = tomllib.loads((run / "recipe.toml").read_text(encoding="utf-8"))
    settings = manifest["settings"] | {"data": {"chat": recipe.get("data", {}).get("chat", True)}}
    for number, stage in enumerate(recipe.get("stages", [])):
        data = stage.get("data", {})
        if not isinstance(data, dict):
            settings["stages"] = settings["stages"] | {f"{number}.data": data}
        elif "chat" in data:
            settings["stages"] = settings["stages"] | {f"{number}.data.chat": data["chat"]}
    return manifest | {"settings": settings}


def model_identity(recipe: Recipe, with_teacher: bool = True) -> dict[str, Any]:
    """Returns the name and the hashes of the starting weights, and of the kind of policy."""
    identity = find_policy(recipe.policy).identity(recipe)
    if with_teacher and (teachers := [name for name in map(named_teacher, recipe.each_stage()) if name]):
        folders = [model_folder(name, "algorithm.teacher", weights=True) for name in teachers]
        identity["teacher_sha256"] = hash_value(list(map(hash_model, folders)))
    if recipe.policy != "causal":
        identity["policy"] = _without_file(recipe.policy)
    if split_reference(recipe.policy):
        identity["policy_sha256"] = hash_code(recipe.policy)
    return identity


def hashes_of(
    stages: Sequence[Mapping[str | None, T]], hashes: Callable[[T], Mapping[str, str]]
) -> dict[str, str]:
    """Merges a table of hashes for each stage, or for each entry of its mix, into one with prefixed names."""
    return {
        stage_prefix(number, entry_name) + name: digest
        for number, entries in enumerate(stages)
        for entry_name, entry in entries.items()
        for name, digest in hashes(entry).items()
    }


def for_one_stage(manifest: Manifest, number: int) -> Manifest:
    """Returns the manifest as it would be if the run had only that stage's data, rewards and environment."""
    prefix = stage_prefix(number)

    def is_of_stage(name: str) -> bool:
        return name.startswith(prefix) if number else not name.startswith("stages.")

    tables = {
        kind: {
            name.removeprefix(prefix): digest for name, digest in manifest[kind].items() if is_of_stage(name)
        }
        for kind in ("data", "rewards", "env")
    }
    return manifest | tables


def stage_prefix(stage: int, entry: str | None = None) -> str:
    """Returns what comes before the name of a hash in the manifest, for a stage and an entry of its mix."""
    return (f"stages.{stage}." if stage else "") + (f"mix.{entry}." if entry else "")


def _without_file(name: str) -> str:
    """Returns `Class` for `file.py:Class`, since the file may move. A built-in name is returned as it is."""
    reference = split_reference(name)
    return reference[1] if reference else name


def _judges(stages: Sequence[StageInputs]) -> list[Any]:
    """Returns the identity of each judge, whether it is a reward itself or serves one."""
    scorers = [scorer for inputs in stages for scorer in (inputs.scorer, inputs.eval_scorer)]
    rewards = dict.fromkeys(reward for scorer in scorers for reward in scorer.rewards.values())
    candidates = [getattr(reward, "judge", reward) for reward in rewards]
    return [judge.identity for judge in candidates if isinstance(judge, Judge)]


def _git_state() -> dict[str, Any] | None:
    """Returns the working folder's commit. Its remote is left out, since that may hold a token."""

    def git(*arguments: str) -> str:
        done = subprocess.run(["git", *arguments], capture_output=True, text=True, timeout=10, check=True)
        return done.stdout.strip()

    try:
        return {"commit": git("rev-parse", "HEAD"), "dirty": bool(git("status", "--porcelain", "-uno"))}
    except (OSError, subprocess.SubprocessError):
        return None
