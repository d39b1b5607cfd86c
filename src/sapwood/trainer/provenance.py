"""The manifest: what a run was made from, and whether that is still what the recipe names."""

import json
import platform
import subprocess
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from sapwood.config.recipe import Recipe
from sapwood.config.record import to_table
from sapwood.errors import BadInput
from sapwood.rewards.judge import Judge
from sapwood.runs.files import to_json
from sapwood.runs.folder import FORMAT
from sapwood.runs.hashes import hash_file, hash_model, hash_value
from sapwood.trainer.env_identity import env_identity
from sapwood.trainer.inputs import StageInputs

_LIBRARIES = ("sapwood", "torch", "transformers", "peft", "math-verify")
# Settings that decide what is learned. The others, such as `steps` and `[budget]`, may change on a resume.
_SECTIONS = ("seed", "rollout", "algorithm", "optimizer", "lora", "critic", "freeze", "memory", "diffusion")
_FREE_KEYS = {"max_batch", "max_envs", "timeout", "max_staleness", "adapter"}
KINDS = ("model", "data", "rewards", "env", *_SECTIONS, "stages")


def model_identity(recipe: Recipe) -> dict[str, Any]:
    if recipe.policy == "control":
        from sapwood.features.optimizer.controller import read_controller

        start = read_controller(Path(recipe.model)) if recipe.model else {}
        digest = hash_value({name: start[name].tolist() for name in sorted(start)})
        return {"name": recipe.model or "a new controller", "sha256": digest, "policy": recipe.policy}

    from sapwood.utils.pretrained import locate

    assert recipe.model is not None
    identity = {"name": recipe.model, "sha256": hash_model(locate(recipe.model, "model", weights=True))}
    if recipe.policy != "causal":
        identity["policy"] = recipe.policy
    if recipe.diffusion and recipe.diffusion.trust_remote_code:
        code = locate(recipe.model, "model", weights=True, code=True).glob("*.py")
        identity["code_sha256"] = hash_value({path.name: hash_file(path) for path in code})
    if recipe.lora and recipe.lora.adapter:
        identity["adapter_sha256"] = hash_model(locate(recipe.lora.adapter, "lora.adapter", weights=True))
    critics = {stage.critic.model for stage in recipe.each_stage() if stage.critic and stage.critic.model}
    if critics:
        hashes = [hash_model(locate(name, "critic.model", weights=True)) for name in critics]
        identity["critic_sha256"] = hash_value(sorted(hashes))
    return identity


def by_stage(identities: Sequence[Mapping[str, str]]) -> dict[str, str]:
    """One table for all stages. The first keeps its plain names."""
    return {
        _prefix(number) + name: digest
        for number, own in enumerate(identities)
        for name, digest in own.items()
    }


def of_stage(manifest: Mapping[str, Any], number: int) -> dict[str, Any]:
    def own(table: Mapping[str, str]) -> dict[str, str]:
        names = [
            name
            for name in table
            if (name.startswith(_prefix(number)) if number else not name.startswith("stages."))
        ]
        return {name.removeprefix(_prefix(number)): table[name] for name in names}

    return {**manifest, **{kind: own(manifest[kind]) for kind in ("data", "rewards", "env")}}


def _prefix(number: int) -> str:
    return f"stages.{number}." if number else ""


def settings(recipe: Recipe) -> dict[str, Any]:
    table = to_table(recipe)
    stages: dict[str, Any] = {"count": len(recipe.each_stage())}
    for number, stage in enumerate(table["stages"]):
        for section in (section for section in _SECTIONS if section in stage):
            if isinstance(own := stage[section], dict):
                stages |= {f"{number}.{section}.{key}": own[key] for key in own.keys() - _FREE_KEYS}
            else:
                stages[f"{number}.{section}"] = own
    return {section: table.get(section) for section in _SECTIONS} | {"stages": stages}


def new_manifest(stages: Sequence[StageInputs], recipe: Recipe) -> dict[str, Any]:
    rewards = [
        one for own in stages for scorer in (own.scorer, own.eval_scorer) for one in scorer.rewards.values()
    ]
    judges = [
        one.identity for own in dict.fromkeys(rewards) if isinstance(one := getattr(own, "judge", own), Judge)
    ]
    manifest = {
        "format": FORMAT,
        "model": model_identity(recipe),
        "data": by_stage([inputs.tasks.fingerprint for inputs in stages]),
        "reading": by_stage([inputs.tasks.reading for inputs in stages]),
        "rewards": by_stage([inputs.fingerprint() for inputs in stages]),
        "env": by_stage([env_identity(inputs.recipe) for inputs in stages]),
        "algorithms": [inputs.recipe.algorithm.name for inputs in stages],
        "settings": settings(recipe),
        "judges": judges,
        "steps": sum(inputs.recipe.steps for inputs in stages),
        "budget": stages[0].ledger.caps,
        "versions": {
            "python": platform.python_version(),
            **{name: metadata.version(name) for name in _LIBRARIES},
        },
        "git": _git(),
        "accepted_changes": [],
    }
    return json.loads(to_json(manifest))


def _git() -> dict[str, Any] | None:
    """Of the working folder. Its remote is left out, since that may hold a token."""

    def ask(*words: str) -> str:
        return subprocess.run(
            ["git", *words], capture_output=True, text=True, timeout=10, check=True
        ).stdout.strip()

    try:
        return {"commit": ask("rev-parse", "HEAD"), "dirty": bool(ask("status", "--porcelain", "-uno"))}
    except (OSError, subprocess.SubprocessError):
        return None


def changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """What differs, by kind, for the kinds that `now` holds."""
    found: dict[str, str] = {}
    for kind in ("model", "data", "rewards", "env"):
        old, new = before[kind], now.get(kind, before[kind])
        names = [name for name in sorted({*old, *new}) if old.get(name) != new.get(name)]
        if kind == "model" and set(names) - {"name"} == {"critic_sha256"}:
            found[kind] = "the critic's model is another"
        elif kind == "model" and "policy" in names:
            found[kind] = (
                f"the policy was {old.get('policy', 'causal')} and is now {new.get('policy', 'causal')}"
            )
        elif kind == "model" and set(names) - {"name"}:
            found[kind] = (
                f"the files of {new['name']} are not those of {old['name']} that the run started from"
            )
        elif kind != "model" and names:
            found[kind] = ", ".join(
                f"`{name}` "
                f"{'changed' if name in old and name in new else 'is new' if name in new else 'is gone'}"
                for name in names
            )
    # The same rows give other prompts if, say, data.prompt now leaves out Alpaca's `input`.
    old, new = before.get("reading", {}), now.get("reading", {})
    if reread := [name for name in sorted(old.keys() & new.keys()) if old[name] != new[name]]:
        found.setdefault("data", ", ".join(f"`{name}` gives other prompts" for name in reread))
    defaults = json.loads(to_json(settings(Recipe.model_validate({}))))
    for section, new in now.get("settings", {}).items():
        # A setting that is newer than the run had its default then.
        old = before["settings"].get(section, defaults[section])
        if isinstance(old, dict) and isinstance(new, dict):
            old = (defaults[section] or {}) | old
            keys = [key for key in sorted({*old, *new} - _FREE_KEYS) if old.get(key) != new.get(key)]
            if keys:
                found[section] = ", ".join(
                    f"{key} was {old.get(key, 'unset')} and is now {new.get(key, 'unset')}" for key in keys
                )
        elif old != new:
            found[section] = (
                f"it was {'unset' if old is None else old} and is now {'unset' if new is None else new}"
            )
    return found


def check_resume(
    before: Mapping[str, Any], now: Mapping[str, Any], recipe: Recipe, stage: int = 0
) -> dict[str, str]:
    """The changes, all of which the user has accepted."""
    found = changes(before, now)
    optimizers = {
        one["settings"].get("stages", {}).get(f"{stage}.optimizer.name", one["settings"]["optimizer"]["name"])
        for one in (before, now)
    }
    critics = {"ppo" in one.get("algorithms", [])[stage : stage + 1] for one in (before, now)}
    had_stage = stage < before["settings"].get("stages", {}).get("count", 1)
    if "lora" in found or (had_stage and len(optimizers) + len(critics) > 2):
        kind = next(kind for kind in ("lora", "optimizer", "algorithm", "stages") if kind in found)
        raise BadInput(
            f"{recipe.out} holds another run, whose checkpoint cannot fit: {kind}: {found[kind]}. "
            "Set another `out`"
        )
    if refused := [kind for kind in found if kind not in recipe.accept_changes]:
        raise BadInput(
            f"{recipe.out} holds a run that differs from this recipe:\n"
            + "".join(f"  {kind}: {found[kind]}\n" for kind in refused)
            + f"Set another `out` to start afresh, or accept_changes={','.join(found)} "
            "to go on from its checkpoint."
        )
    return found
