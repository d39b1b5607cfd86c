"""Makes the settings that are sent to the workers. They leave out the dataset, and anything with a secret."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from ray import cloudpickle

from sapwood.cluster.code import as_module_reference
from sapwood.config.recipe import Recipe
from sapwood.data.tasks import PROMPT_SETTINGS, DataConfig
from sapwood.episode import Task
from sapwood.errors import BadInput
from sapwood.policies.teacher import named_teacher
from sapwood.rewards.catalog import built_in_reward
from sapwood.rewards.scorer import Scorer
from sapwood.settings import LAUNCHER_ONLY, Mark
from sapwood.utils.usercode import split_reference


class Played(NamedTuple):
    """What rollout workers play: a whole stage, or one entry of its mix."""

    recipe: Recipe
    scorers: Sequence[Scorer]  # The one for training and the one for evaluation.
    tasks: Sequence[Task]


@dataclass(frozen=True)
class WorkerConfig:
    recipe: Recipe
    threads: int | None  # The number of torch's threads, or None to leave it as the node has it.
    checkpoint: Path | None = None  # The checkpoint with which the stage began.

    # The other fields are set for rollout workers only.
    uses_server: bool = False  # An inference server samples, so this worker loads no model.
    reward_tables: Sequence[Mapping[Any, Any]] = ()  # A `[rewards]` table for each scorer of the launcher.
    example_tasks: Sequence[Task] = ()  # One task for each set of columns that occurs in the data.
    entries: Mapping[str, "WorkerConfig"] = field(default_factory=dict)  # Those of a mix, by name.

    @property
    def model_names(self) -> dict[str, str]:
        """The name or folder of each model that the recipe uses, by its key in the recipe."""
        recipe = self.recipe
        names = {
            "model": recipe.model,
            "lora.adapter": recipe.lora.adapter if recipe.lora else None,
            "critic.model": recipe.critic.model if recipe.critic else None,
            "algorithm.teacher": named_teacher(recipe),
        }
        return {key: name for key, name in names.items() if name}

    def user_code(self) -> Iterator[tuple[str, Any]]:
        """Yields the key and the value of each setting that may hold the user's code, or a name for it."""
        recipe = self.recipe
        for table in self.reward_tables:
            for reward in table:
                yield "rewards", reward
        for tool in recipe.tools:
            yield "tools", tool
        for key in recipe.algorithm.keys_marked(Mark.CODE):
            yield "algorithm", getattr(recipe.algorithm, key)
        yield "policy", recipe.policy
        yield "env", recipe.env
        yield "env_options", recipe.env_options
        yield "agent", recipe.agent
        for entry in self.entries.values():
            yield from entry.user_code()

    def user_modules(self) -> list[str]:
        """Returns the names of the modules in which the values of `user_code` are defined."""
        names = {_module_name(code) for _, code in self.user_code()}
        return sorted(name for name in names if name and name != "__main__")


def _module_name(code: Any) -> str | None:
    if isinstance(code, str):
        reference = split_reference(code)
        return reference[0] if reference else None
    function = getattr(code, "func", code)  # It may be a `functools.partial`.
    return getattr(function, "__module__", None)


def serialize(value: Any, label: str) -> bytes:
    """Pickles a value for the workers. If it cannot, it raises BadInput, which calls the value `label`."""
    try:
        return cloudpickle.dumps(value)
    except Exception as error:  # The user's objects may raise anything.
        raise BadInput(
            f"{label}: cannot be sent to the cluster's workers: {error}. Put what holds a lock, a file or a "
            "connection in a file of its own, and name it as file.py:name"
        ) from None


def make_learner_config(
    recipe: Recipe, device: str, threads: int | None, checkpoint: Path | None = None
) -> WorkerConfig:
    """Returns a learner's config, whose recipe lacks the settings that are marked LAUNCHER_ONLY."""
    settings = {key: value for key, value in recipe if LAUNCHER_ONLY not in recipe.marks(key)}
    algorithm = recipe.algorithm
    algorithm_code = {
        key: as_module_reference(getattr(algorithm, key)) for key in algorithm.keys_marked(Mark.CODE)
    }
    settings |= {
        "policy": as_module_reference(recipe.policy),
        "algorithm": algorithm.model_copy(update=algorithm_code),
        "device": device,
        "data": DataConfig(**{name: getattr(recipe.data, name) for name in PROMPT_SETTINGS}),
    }
    return WorkerConfig(Recipe.model_construct(**settings), threads, checkpoint)


def make_mix_config(
    learner_config: WorkerConfig, entries: Mapping[Any, Played], max_envs: int
) -> WorkerConfig:
    """Returns a rollout worker's config, which holds one of its own for each entry of a mix."""
    device, threads = learner_config.recipe.device, learner_config.threads
    configs = {
        name: make_rollout_config(make_learner_config(played.recipe, device, threads), *played, max_envs)
        for name, played in entries.items()
    }
    recipe = learner_config.recipe.with_settings(rollout={"max_envs": max_envs})
    uses_server = any(config.uses_server for config in configs.values())
    return replace(learner_config, recipe=recipe, uses_server=uses_server, entries=configs)


def make_rollout_config(
    learner_config: WorkerConfig,
    recipe: Recipe,
    scorers: Sequence[Scorer],
    tasks: Sequence[Task],
    max_envs: int,
) -> WorkerConfig:
    """Returns a rollout worker's config, which is a learner's with the environment, tools and rewards."""
    rollout_settings = {
        "env": as_module_reference(recipe.env),
        "env_options": recipe.env_options,
        "agent": as_module_reference(recipe.agent),
        "data": learner_config.recipe.data.model_copy(update={"answer": recipe.data.answer}),
        "tools": [as_module_reference(tool) for tool in recipe.tools],
        "rollout": recipe.rollout.model_copy(update={"max_envs": max_envs}),
    }
    eval_rewards = recipe.rewards if recipe.eval.rewards is None else recipe.eval.rewards
    reward_tables = [
        _rewards_for_workers(table, scorer)
        for table, scorer in zip([recipe.rewards, eval_rewards], scorers, strict=True)
    ]
    task_by_columns = {(tuple(task.columns), task.answer is None): task for task in tasks}
    config = replace(
        learner_config,
        recipe=learner_config.recipe.model_copy(update=rollout_settings),
        uses_server=recipe.engine is not None,
        reward_tables=reward_tables,
        example_tasks=list(task_by_columns.values()),
    )
    # Each value is tried alone, so that an error names the setting or the row that cannot be pickled.
    for key, code in config.user_code():
        serialize(code, key)
    for task in config.example_tasks:
        serialize(task, task.place)
    return config


def _rewards_for_workers(table: Mapping[Any, Any], scorer: Scorer) -> dict[Any, Any]:
    """Returns a `[rewards]` table without the rewards that spend a budget, which stay with the ledger.

    Each entry gets the name that it has in the launcher's scorer, so that the launcher can match the results.
    """
    for_workers = {}
    for (reward, entry), name in zip(table.items(), scorer.rewards, strict=True):
        built_in = built_in_reward(reward)
        if built_in and built_in.uses_ledger:
            continue
        options = entry if isinstance(entry, Mapping) else {"weight": entry}
        for_workers[as_module_reference(reward)] = {**options, "name": name}
    return for_workers
