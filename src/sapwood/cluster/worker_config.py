"""What a worker is told of the run. It leaves out the data, and whatever may hold a key."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray import cloudpickle

from sapwood.cluster.code import by_module
from sapwood.config.recipe import Recipe
from sapwood.data.tasks import WORDING, DataConfig
from sapwood.episode import Task
from sapwood.errors import BadInput
from sapwood.rewards.base import Reward
from sapwood.rewards.catalog import built_in_reward
from sapwood.rewards.scorer import Scorer
from sapwood.settings import LAUNCHER_ONLY, Mark
from sapwood.utils.usercode import split_reference


@dataclass(frozen=True)
class WorkerConfig:
    recipe: Recipe
    threads: int | None
    start: Path | None = None  # the checkpoint with which the stage began
    relay: bool = False  # the launcher passes requests on to a server
    rewards: Sequence[Sequence[tuple[Any, Any]]] = ()  # for each of the launcher's scorers
    kinds_of_task: Sequence[Task] = ()  # one for each set of columns

    @property
    def model_names(self) -> dict[str, str]:
        assert self.recipe.model is not None
        adapter = self.recipe.lora and self.recipe.lora.adapter
        critic = self.recipe.critic and self.recipe.critic.model
        names = {"model": self.recipe.model, "lora.adapter": adapter, "critic.model": critic}
        return {key: name for key, name in names.items() if name}

    def user_code(self) -> Iterator[tuple[str, Any]]:
        """Each piece, with its place in the recipe."""
        algorithm = self.recipe.algorithm
        yield from (("rewards", key) for table in self.rewards for key, _ in table)
        yield from (("tools", tool) for tool in self.recipe.tools)
        yield from (("algorithm", getattr(algorithm, key)) for key in algorithm.keys_marked(Mark.CODE))
        yield ("policy", self.recipe.policy)
        yield from (("env", self.recipe.env), ("env_options", self.recipe.env_options))

    def modules(self) -> list[str]:
        names = set()
        for _, code in self.user_code():
            if not isinstance(code, str):
                names.add(getattr(getattr(code, "func", code), "__module__", None))
            elif reference := split_reference(code):
                names.add(reference[0])
        return sorted(name for name in names if name and name != "__main__")


def pack(value: Any, place: str) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except Exception as error:  # whatever the user's objects raise
        raise BadInput(
            f"{place}: cannot be sent to the cluster's workers: {error}. Put what holds a lock, a file or a "
            "connection in a file of its own, and name it as file.py:name"
        ) from None


def for_learning(recipe: Recipe, device: str, threads: int | None, start: Path | None = None) -> WorkerConfig:
    """Returns what a learner is told, which is the recipe without its settings marked LAUNCHER_ONLY."""
    settings = {key: value for key, value in recipe if LAUNCHER_ONLY not in recipe.marks(key)}
    algorithm = recipe.algorithm
    code = {key: by_module(getattr(algorithm, key)) for key in algorithm.keys_marked(Mark.CODE)}
    settings |= {
        "policy": by_module(recipe.policy),
        "algorithm": algorithm.model_copy(update=code),
        "device": device,
        "data": DataConfig(**{name: getattr(recipe.data, name) for name in WORDING}),
    }
    return WorkerConfig(Recipe.model_construct(**settings), threads, start)


def for_playing(
    learning: WorkerConfig, recipe: Recipe, scorers: Sequence[Scorer], tasks: Sequence[Task], max_envs: int
) -> WorkerConfig:
    changes = {
        "env": by_module(recipe.env),
        "env_options": recipe.env_options,
        "tools": [by_module(tool) for tool in recipe.tools],
        "rollout": recipe.rollout.model_copy(update={"max_envs": max_envs}),
    }
    tables = [recipe.rewards, recipe.rewards if recipe.eval.rewards is None else recipe.eval.rewards]
    order = WorkerConfig(
        learning.recipe.model_copy(update=changes),
        learning.threads,
        learning.start,
        recipe.engine is not None,
        [_travelling(table, scorer) for table, scorer in zip(tables, scorers, strict=True)],
        list({(tuple(task.columns), task.answer is None): task for task in tasks}.values()),
    )
    for place, code in (*order.user_code(), *((task.place, task) for task in order.kinds_of_task)):
        pack(code, place)
    return order


def _travelling(table: Mapping[Any, Any], scorer: Scorer) -> list[tuple[Any, Any]]:
    """Under the names that the launcher gave them. A reward that spends stays there, with the ledger."""
    return [
        (by_module(key), (dict(entry) if isinstance(entry, Mapping) else {"weight": entry}) | {"name": name})
        for (key, entry), name in zip(table.items(), scorer.rewards, strict=True)
        if not (built_in_reward(key) or Reward).uses_ledger
    ]
