"""What is served: an environment with typed actions as it is, and any other as a conversation."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from sapwood import registry
from sapwood.config.reading import read_last_stage, read_recipe
from sapwood.config.recipe import Recipe
from sapwood.data.tasks import to_task
from sapwood.envs.catalog import built_in_class, check_options, env_maker, find_env, find_tools
from sapwood.episode import Task
from sapwood.errors import BadInput
from sapwood.features.openenv.serving.episodes import ChatEpisode, Messages, Reply, TypedEpisode
from sapwood.recipes import bundled
from sapwood.rollout.env_agent import EnvAgent
from sapwood.settings import nearest
from sapwood.trainer.inputs import StageRewards
from sapwood.trainer.task_sets import read_tasks
from sapwood.utils.text import is_url
from sapwood.utils.usercode import split_reference


def _find_recipe(name: str, overrides: Sequence[str]) -> Recipe:
    if split_reference(name) or hasattr(built_in_class(name), "Action"):
        return read_recipe(None, overrides, env=name)
    if name not in bundled() and not Path(name).is_file():
        hint = nearest(name, {*registry.names("env"), *bundled()})
        raise BadInput(f"{name}: not a built-in environment, a file.py:Class or a recipe; {hint}")
    if name.endswith(".py"):
        raise BadInput(f"{name}: name the class too, as {name}:Class")
    return read_last_stage(name, overrides)


def _is_model(kind: Any) -> bool:
    return inspect.isclass(kind) and issubclass(kind, BaseModel)


class ServedEnv:
    def __init__(self, name: str, overrides: Sequence[str], stack: ExitStack) -> None:
        self._recipe = recipe = _find_recipe(name, overrides)
        if is_url(recipe.env):
            raise BadInput(f"{name}: its `env` is a server already")
        if not recipe.rewards and recipe.env is None:
            raise BadInput(f"{name}: has neither an `env` nor [rewards], so there is nothing to serve")
        kind = find_env(recipe.env)
        self.name = getattr(kind, "__name__", Path(name).stem)
        self.description = (kind and inspect.getdoc(kind)) or f"{self.name}, served by Sapwood."
        rewards = StageRewards(recipe, stack)
        self.background = rewards.background
        self._sets: dict[str, Sequence[Task]] = {}
        self.is_typed = all(_is_model(getattr(kind, form, None)) for form in ("Action", "Observation"))
        self.action: type[BaseModel] = kind.Action if self.is_typed else Reply
        self.observation: type[BaseModel] = kind.Observation if self.is_typed else Messages
        self.new_episode: partial[Any]
        if self.is_typed:
            factory = partial(kind, **recipe.env_options)
            check_options(kind, recipe.env_options)
            self.new_episode = partial(TypedEpisode, factory, (), recipe.rollout.timeout)
            self.background.run(self.new_episode().try_options())
            return
        tasks = read_tasks(recipe)
        if recipe.data.train is not None:
            self._sets = {"train": tasks.train, **tasks.held_out}
            rewards.check_tasks(rewards.scorer, [task for some in self._sets.values() for task in some])
        tools = find_tools(recipe.tools, recipe.sandbox)
        new_env = env_maker(recipe.env, recipe.env_options, tools, recipe.rollout.timeout)
        self.new_episode = partial(ChatEpisode, EnvAgent(new_env, recipe.max_turns), rewards.scorer)

    def task(self, seed: int, arguments: Mapping[str, Any]) -> Task:
        """A row of the recipe's data. Where it has none, the arguments of `reset` are the row."""
        if self.is_typed:
            return Task("reset", "", columns=arguments, seed=seed)
        if not self._sets:
            task = to_task("reset", arguments, self._recipe.data, need_prompt=False)
            return replace(task, seed=seed)
        if unknown := sorted(set(arguments) - {"task_id", "split"}):
            raise ValueError(f"reset: takes `seed`, `task_id` and `split`, and not `{unknown[0]:.40}`")
        split, number = arguments.get("split") or "train", arguments.get("task_id")
        if not isinstance(split, str) or split not in self._sets:
            raise ValueError(f"split: unknown set {split!r:.40}; choose from: {', '.join(self._sets)}")
        tasks = self._sets[split]
        if number is not None and (type(number) is not int or not 0 <= number < len(tasks)):
            raise ValueError(f"task_id: unknown task {number!r:.40}; `{split}` has 0 to {len(tasks) - 1}")
        return replace(tasks[seed % len(tasks) if number is None else number], seed=seed)
