"""`sapwood verify`: checks that a run's files, and what it was made from, still agree with its manifest."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from sapwood import registry
from sapwood.config.reading import read_recipe
from sapwood.config.recipe import Recipe
from sapwood.config.record import to_table
from sapwood.errors import BadInput, RunFailed
from sapwood.runs.checkpoints import Checkpoints
from sapwood.runs.files import read_json
from sapwood.runs.folder import RunFolder, is_live, read_manifest
from sapwood.runs.hashes import additions, differences
from sapwood.runs.ledger import Account
from sapwood.settings import PYTHON_OBJECT
from sapwood.trainer.changes import find_changes
from sapwood.trainer.env_identity import env_identity
from sapwood.trainer.guarded_settings import guarded_settings
from sapwood.trainer.inputs import StageRewards
from sapwood.trainer.manifest import hashes_of, model_identity, upgraded
from sapwood.trainer.summary import first_and_last
from sapwood.trainer.task_sets import read_tasks


class Verified(NamedTuple):
    subject: str
    problems: list[str] | None  # None if it cannot be checked.


def verify_run(run: Path, overrides: Sequence[str] = ()) -> list[Verified]:
    """Returns the problems with each part of the run. It loads no weights, and writes nothing."""
    manifest = read_manifest(run)
    if is_live(run):
        raise BadInput(f"{run}: is still being trained; verify it when it has stopped")
    checks = _Checks(run, upgraded(manifest, run), overrides)
    subjects: dict[str, Callable[[], list[str] | None]] = {
        "recipe": checks.settings,
        "model": checks.model,
        "data": checks.data,
        "rewards": checks.rewards,
        "env": checks.env,
        "records": checks.records,
        "ledger": checks.ledger,
        "checkpoints": checks.checkpoints,
        "export": checks.export,
    }
    results = []
    for subject, check in subjects.items():
        try:
            results.append(Verified(subject, check()))
        except (BadInput, RunFailed, OSError) as error:
            results.append(Verified(subject, [str(error)]))
        except (KeyError, TypeError) as error:
            results.append(Verified(subject, [f"a record is not as Sapwood writes it ({error!r})"]))
    return results


def _without_secrets(rewards: dict[Any, Any] | None) -> dict[Any, Any] | None:
    """Returns the rewards with no judge's key, which is no part of its identity and may not be at hand."""
    if not rewards:
        return rewards
    cleaned = dict(rewards)
    for name, options in rewards.items():
        if name == "judge" and isinstance(options, dict):
            cleaned[name] = options | {"key_env": None}
            if isinstance(options.get("url"), str):
                cleaned[name]["url"] = options["url"].replace("***", "hidden")
        elif name in registry.names("reward") and isinstance(options, dict):
            cleaned[name] = _without_secrets(options)  # It may have a judge of its own.
    return cleaned


def _reward_hashes(recipe: Recipe) -> dict[str, str]:
    recipe = recipe.with_settings(eval={"rewards": _without_secrets(recipe.eval.rewards)})
    recipe = recipe.model_copy(update={"rewards": _without_secrets(recipe.rewards)})
    with ExitStack() as stack:
        return StageRewards(recipe, stack).fingerprint()


class _Checks:
    """Each public method returns a list of problems, or None if the run's folder lacks what it needs."""

    def __init__(self, run: Path, manifest: dict[str, Any], overrides: Sequence[str]) -> None:
        self.run, self.manifest, self.folder = run, manifest, RunFolder(run)
        self.recipe = read_recipe(run / "recipe.toml", overrides)
        self.stages = [stage.each_entry() for stage in self.recipe.each_stage()]
        self.tables = [to_table(entry) for entries in self.stages for entry in entries.values()]

    def _changed(self, now: dict[str, Any]) -> list[str]:
        changes = find_changes(self.manifest, now)
        return [f"{kind}: {text}" if "settings" in now else text for kind, text in changes.items()]

    def _came_from_python(self, *keys: str) -> bool:
        return any(PYTHON_OBJECT in str(table.get(key)) for table in self.tables for key in keys)

    def settings(self) -> list[str] | None:
        settings = guarded_settings(self.recipe)
        return None if PYTHON_OBJECT in str(settings) else self._changed({"settings": settings})

    def model(self) -> list[str]:
        return self._changed({"model": model_identity(self.recipe)})

    def data(self) -> list[str] | None:
        if self._came_from_python("data"):
            return None
        return self._changed({"data": hashes_of(self.stages, lambda own: read_tasks(own).fingerprint)})

    def rewards(self) -> list[str] | None:
        if self._came_from_python("rewards", "eval"):
            return None
        return self._changed({"rewards": hashes_of(self.stages, _reward_hashes)})

    def env(self) -> list[str] | None:
        if self._came_from_python("env", "env_options", "tools", "agent", *registry.names("section")):
            return None
        return self._changed({"env": hashes_of(self.stages, env_identity)})

    def records(self) -> list[str]:
        summary, metrics = read_json(self.run / "summary.json"), self.folder.lines("metrics.jsonl")
        problems = []
        if summary["status"] == "running":
            problems.append("the run was killed before it ended; the same command resumes it")
        else:
            if [line["step"] for line in metrics] != list(range(1, summary["steps"] + 1)):
                problems.append(f"metrics.jsonl does not hold steps 1 to {summary['steps']}, once each")
            evals = [line for line in self.folder.lines("evals.jsonl") if line["set"] == "held_out"]
            first, last = first_and_last(evals, 0, summary["steps"])
            for when, score in (("before", first), ("after", last)):
                if summary["eval"][when] != (score["mean"] if score else None):
                    problems.append(f"eval.{when} in summary.json is not the score in evals.jsonl")
        for line in metrics:
            name = f"episodes/train-{line['step']:06d}.jsonl"
            if not _episodes_agree(self.folder.lines(name), line):
                problems.append(f"{name} does not agree with step {line['step']} of metrics.jsonl")
        return problems

    def ledger(self) -> list[str]:
        account, summary = Account.read(self.run / "ledger.jsonl"), read_json(self.run / "summary.json")
        problems = [f"reservation {number} was never settled" for number in account.open]
        for unit, cap in self.manifest["budget"].items():
            if account.spent[unit] > cap and not math.isclose(account.spent[unit], cap):
                problems.append(f"{account.spent[unit]:g} {unit} were spent, over the cap of {cap:g}")
        for unit in sorted({*account.spent, *summary["spent"]}) if summary["status"] != "running" else ():
            if not math.isclose(account.spent[unit], summary["spent"].get(unit, 0)):
                problems.append(
                    f"ledger.jsonl adds up to {account.spent[unit]:g} {unit}, but summary.json says otherwise"
                )
        metrics = self.folder.lines("metrics.jsonl")
        for unit, key in (("sampled_tokens", "tokens_sampled"), ("optimizer_steps", "optimizer_steps")):
            if account.spent[unit] < (counted := sum(line[key] for line in metrics)):
                problems.append(f"metrics.jsonl counts {counted} {unit}, more than the ledger")
        return problems

    def checkpoints(self) -> list[str]:
        saved = Checkpoints(self.run)
        return [
            f"{saved.path(step).name}/{problem}" for step in saved.steps() for problem in saved.damage(step)
        ]

    def export(self) -> list[str] | None:
        if "export" not in self.manifest:
            return None
        folder, expected = self.run / "model", self.manifest["export"]
        added = [f"{name} was added" for name in additions(folder, expected)]
        return [f"model/{problem}" for problem in differences(folder, expected) + added]


def _episodes_agree(records: Sequence[dict[str, Any]], step_metrics: dict[str, Any]) -> bool:
    """Whether a step's episode records have the number and the mean reward that its metrics state."""
    episodes = [record for record in records if "branch_of" not in record]
    rewards = [episode["reward"] for episode in episodes if episode["reward"] is not None]
    if len(episodes) != step_metrics["episodes"]:
        return False
    if not rewards or step_metrics["reward"] is None:
        return True
    return math.isclose(math.fsum(rewards) / len(rewards), step_metrics["reward"])
