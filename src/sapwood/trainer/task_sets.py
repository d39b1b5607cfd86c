"""Gets a stage's training and held-out tasks, from its data or from its environment."""

from typing import Any

from sapwood.config.recipe import Recipe
from sapwood.data.file_lists import is_file_list
from sapwood.data.tasks import DataConfig, TaskSets, load_tasks
from sapwood.envs.catalog import built_in_class
from sapwood.episode import Task
from sapwood.settings import Mark

_TASKS_WITHOUT_DATA = 1024
_HELD_OUT_WITHOUT_DATA = 64


def read_tasks(recipe: Recipe) -> TaskSets:
    data = recipe.data
    if data.train is not None or recipe.env is None:
        return load_tasks(data, need_prompt=recipe.env is None)

    prompt = [*data.opening, {"role": "user", "content": ""}]
    if env_class := built_in_class(recipe.env):  # Its held-out tasks differ by more than a seed.
        train, held_out = env_class.tasks(prompt, recipe.env_options)
    else:  # The user's environment makes its own problems, from each task's seed.
        train = [Task(f"episode {number + 1}", prompt) for number in range(_TASKS_WITHOUT_DATA)]
        numbers = range(1, _HELD_OUT_WITHOUT_DATA + 1)
        held_out = {"held_out": [Task(f"held-out episode {number}", prompt) for number in numbers]}
    limited = {name: tasks[: data.eval_limit] for name, tasks in held_out.items() if data.eval_fraction}
    return TaskSets(train, {name: tasks for name, tasks in limited.items() if tasks}, [])


def have_same_tasks(one: Recipe, other: Recipe) -> bool:
    """Whether two stages can share their tasks. They must, if an iterator gives the rows only once."""
    for key, value in one.data:
        other_value = getattr(other.data, key)
        may_hold_rows = bool(DataConfig.marks(key) & {Mark.ROWS, Mark.NAMED_ROWS})
        # Rows from Python are the same only if they are one object.
        is_comparable = not may_hold_rows or _names_files(value)
        if value is not other_value and not (is_comparable and value == other_value):
            return False
    return one.env is other.env and (one.data.train is not None or one.env_options == other.env_options)


def _names_files(source: Any) -> bool:
    if isinstance(source, dict):
        return all(map(_names_files, source.values()))
    return isinstance(source, str) or is_file_list(source)
