"""`sapwood verify`: whether a run's files, and what it was made from, still agree with its manifest."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from sapwood.config.reading import PYTHON_OBJECT, read_recipe
from sapwood.config.record import to_table
from sapwood.errors import BadInput, RunFailed
from sapwood.runs.checkpoints import Checkpoints
from sapwood.runs.files import read_json
from sapwood.runs.folder import RunFolder, is_live, read_manifest
from sapwood.runs.hashes import additions, differences
from sapwood.runs.ledger import Account
from sapwood.trainer import provenance
from sapwood.trainer.env_identity import env_identity
from sapwood.trainer.inputs import StageRewards, read_tasks
from sapwood.trainer.summary import first_and_last


class Verified(NamedTuple):
    subject: str
    problems: list[str] | None  # None where it cannot be checked


def verify_run(run: Path, overrides: Sequence[str] = ()) -> list[Verified]:
    manifest = read_manifest(run)
    if is_live(run):
        raise BadInput(f"{run}: is still being trained; verify it when it has stopped")
    checks = _Checks(run, manifest, overrides)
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


def _without_key(rewards: dict[Any, Any] | None) -> dict[Any, Any] | None:
    """The judge's secrets are no part of its identity, and whoever verifies a run may not have them."""
    for name in ("search", "grounding"):  # which may have a judge of their own
        if rewards and isinstance(rewards.get(name), dict):
            rewards = rewards | {name: _without_key(rewards[name])}
    if not rewards or not isinstance(rewards.get("judge"), dict):
        return rewards
    judge = rewards["judge"] | {"key_env": None}
    if isinstance(judge.get("url"), str):
        judge["url"] = judge["url"].replace("***", "hidden")
    return rewards | {"judge": judge}


class _Checks:
    def __init__(self, run: Path, manifest: dict[str, Any], overrides: Sequence[str]) -> None:
        self.run, self.manifest, self.folder = run, manifest, RunFolder(run)
        self.recipe = read_recipe(run / "recipe.toml", overrides)
        self.stages = self.recipe.each_stage()
        self.tables = [to_table(stage) for stage in self.stages]

    def _changed(self, now: dict[str, Any]) -> list[str]:
        found = provenance.changes(self.manifest, now)
        return [f"{kind}: {text}" if "settings" in now else text for kind, text in found.items()]

    def _from_python(self, *keys: str) -> bool:
        return any(PYTHON_OBJECT in str(table.get(key)) for table in self.tables for key in keys)

    def settings(self) -> list[str]:
        return self._changed({"settings": provenance.settings(self.recipe)})

    def model(self) -> list[str]:
        return self._changed({"model": provenance.model_identity(self.recipe)})

    def data(self) -> list[str] | None:
        return (
            None
            if self._from_python("data")
            else self._changed(
                {"data": provenance.by_stage([read_tasks(one).fingerprint for one in self.stages])}
            )
        )

    def rewards(self) -> list[str] | None:
        if self._from_python("rewards", "eval"):
            return None
        found = []
        for stage in self.stages:
            held_out = stage.eval.model_copy(update={"rewards": _without_key(stage.eval.rewards)})
            recipe = stage.model_copy(update={"rewards": _without_key(stage.rewards), "eval": held_out})
            with ExitStack() as stack:
                found.append(StageRewards(recipe, stack).fingerprint())
        return self._changed({"rewards": provenance.by_stage(found)})

    def env(self) -> list[str] | None:
        return (
            None
            if self._from_python("env", "env_options", "tools", "teacher")
            else self._changed({"env": provenance.by_stage([env_identity(one) for one in self.stages])})
        )

    def records(self) -> list[str]:
        summary, metrics = read_json(self.run / "summary.json"), self.folder.lines("metrics.jsonl")
        problems = []
        if summary["status"] == "running":
            problems.append("the run was killed before it ended; the same command resumes it")
        elif [line["step"] for line in metrics] != list(range(1, summary["steps"] + 1)):
            problems.append(f"metrics.jsonl does not hold steps 1 to {summary['steps']}, once each")
        evals = [line for line in self.folder.lines("evals.jsonl") if line["set"] == "held_out"]
        for when, score in zip(("before", "after"), first_and_last(evals, 0, summary["steps"]), strict=True):
            if summary["status"] != "running" and summary["eval"][when] != (score and score["mean"]):
                problems.append(f"eval.{when} in summary.json is not the score in evals.jsonl")
        for line in metrics:
            records = self.folder.lines(name := f"episodes/train-{line['step']:06d}.jsonl")
            episodes = [record for record in records if "branch_of" not in record]
            rewards = [episode["reward"] for episode in episodes if episode["reward"] is not None]
            if len(episodes) != line["episodes"] or (
                rewards
                and line["reward"] is not None
                and not math.isclose(math.fsum(rewards) / len(rewards), line["reward"])
            ):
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
