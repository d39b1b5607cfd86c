"""Loads the environment that `sapwood serve` is given, with its tasks, tools and rewards."""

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
    """Returns the recipe that `name` refers to, or a minimal recipe if `name` is an environment."""
    if split_reference(name) or hasattr(built_in_class(name), "Action"):
        return read_recipe(None, overrides, env=name)
    if name not in bundled() and not Path(name).is_file():
        hint = nearest(name, {*registry.names("env"), *bundled()})
        raise BadInput(f"{name}: not a built-in environment, a file.py:Class or a recipe; {hint}")
    if name.endswith(".py"):
        raise BadInput(f"{name}: name the class too, as {name}:Class")
    return read_last_stage(name, overrides)


def _is_pydantic_model(value: Any) -> bool:
    return inspect.isclass(value) and issubclass(value, BaseModel)


class ServedEnv:
    """What all of a server's sessions share: the schemas, the tasks, and a function that makes an episode.

    An environment that declares pydantic `Action` and `Observation` models is served with those schemas. Any
    other is served as a conversation.
    """

    def __init__(self, name: str, overrides: Sequence[str], stack: ExitStack) -> None:
        recipe = _find_recipe(name, overrides)
        self._recipe = recipe
        if recipe.mix:
            raise BadInput(f"{name}: a mix cannot be served; serve a recipe with one of its entries")
        if is_url(recipe.env):
            raise BadInput(f"{name}: its `env` is a server already")
        if not recipe.rewards and recipe.env is None:
            raise BadInput(f"{name}: has neither an `env` nor [rewards], so there is nothing to serve")
        env_class = find_env(recipe.env)
        self.name = getattr(env_class, "__name__", Path(name).stem)
        self.description = (env_class and inspect.getdoc(env_class)) or f"{self.name}, served by Sapwood."
        rewards = StageRewards(recipe, stack)
        self.background = rewards.background
        self._task_sets: dict[str, Sequence[Task]] = {}
        action_model = getattr(env_class, "Action", None)
        observation_model = getattr(env_class, "Observation", None)
        self.is_typed = _is_pydantic_model(action_model) and _is_pydantic_model(observation_model)
        self.action: type[BaseModel] = env_class.Action if self.is_typed else Reply
        self.observation: type[BaseModel] = env_class.Observation if self.is_typed else Messages
        self.new_episode: partial[Any]
        if self.is_typed:
            factory = partial(env_class, **recipe.env_options)
            check_options(env_class, recipe.env_options)
            self.new_episode = partial(TypedEpisode, factory, (), recipe.rollout.timeout)
            self.background.run(self.new_episode().try_options())
            return
        tasks = read_tasks(recipe)
        if recipe.data.train is not None:
            self._task_sets = {"train": tasks.train, **tasks.held_out}
            all_tasks = [task for task_set in self._task_sets.values() for task in task_set]
            rewards.check_tasks(rewards.scorer, all_tasks)
        tools = find_tools(recipe.tools, recipe.sandbox)
        new_env = env_maker(
            recipe.env, recipe.env_options, tools, recipe.rollout.timeout, sandbox=recipe.sandbox
        )
        self.new_episode = partial(ChatEpisode, EnvAgent(new_env, recipe.max_turns), rewards.scorer)

    def task(self, seed: int, arguments: Mapping[str, Any]) -> Task:
        """Returns the task for a client's `reset`, or raises ValueError if its arguments are wrong.

        The arguments select a row of the recipe's data. If it has no data, they are the row's columns.
        """
        if self.is_typed:
            return Task("reset", "", columns=arguments, seed=seed)
        if not self._task_sets:
            task = to_task("reset", arguments, self._recipe.data, need_prompt=False)
            return replace(task, seed=seed)
        if unknown := sorted(set(arguments) - {"task_id", "split"}):
            raise ValueError(f"reset: takes `seed`, `task_id` and `split`, and not `{unknown[0]:.40}`")
        split = arguments.get("split") or "train"
        task_id = arguments.get("task_id")
        if not isinstance(split, str) or split not in self._task_sets:
            raise ValueError(f"split: unknown set {split!r:.40}; choose from: {', '.join(self._task_sets)}")
        tasks = self._task_sets[split]
        if task_id is not None and (type(task_id) is not int or not 0 <= task_id < len(tasks)):
            raise ValueError(f"task_id: unknown task {task_id!r:.40}; `{split}` has 0 to {len(tasks) - 1}")
        index = seed % len(tasks) if task_id is None else task_id
        return replace(tasks[index], seed=seed)
