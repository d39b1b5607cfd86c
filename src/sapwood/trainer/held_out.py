"""Sorts the rows of a held-out set: by their value in `eval.by`, and by whether they repeat one task."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from sapwood.data.columns import MISSING, is_blank, lookup
from sapwood.data.identity import fingerprint
from sapwood.data.templates import as_text
from sapwood.episode import Episode, Group, Stop, Task
from sapwood.errors import BadInput
from sapwood.runs.journal import MAIN_SET
from sapwood.runs.scores import RowsByValue
from sapwood.settings import nearest

_MOST_VALUES = 50
_LONGEST_VALUE = 100
_NO_VALUE = "(none)"
_ROW_NUMBERS = {"id", "_id", "idx", "index", "row_id", "uid", "uuid"}  # These columns do not make a new task.


def rows_by_value(held_out: Mapping[str, Sequence[Task]], column: str | None) -> dict[str, RowsByValue]:
    """Returns, for each set, the rows that have each value of the column. Only a further set may lack it."""
    result: dict[str, RowsByValue] = {}
    for name, tasks in held_out.items():
        values = [lookup(task.columns, column) for task in tasks] if column else []
        if any(value is not MISSING for value in values):
            result[name] = _sort_by_value(name, tasks, values)
        elif column and name == MAIN_SET:
            columns = {str(key) for task in tasks for key in task.columns}
            hint = nearest(column, columns) if columns else "the tasks have no columns"
            raise BadInput(
                f"eval.by: no held-out row, such as {tasks[0].place}, has a column `{column}` "
                f"(eval.by=none removes the setting); {hint}"
            )
        else:
            result[name] = {}
    return result


def _sort_by_value(name: str, tasks: Sequence[Task], values: Sequence[Any]) -> RowsByValue:
    rows = defaultdict(list)
    for row, (task, value) in enumerate(zip(tasks, values, strict=True)):
        text = _NO_VALUE if is_blank(value) else as_text(value)
        if len(text) > _LONGEST_VALUE:
            raise BadInput(
                f"eval.by: its value in {task.place} has over {_LONGEST_VALUE} characters. "
                "Name a column that holds a category"
            )
        rows[text].append(row)
    if len(rows) > _MOST_VALUES:
        raise BadInput(
            f"eval.by: the column has {len(rows)} values in `{name}`, and the most is {_MOST_VALUES}. "
            "Name a column that holds a category"
        )
    return dict(sorted(rows.items()))


def repeated_rows(tasks: Sequence[Task], groups: Sequence[Group], has_env: bool) -> list[list[int]]:
    """Returns the indices of each set of rows that are one task. `groups` has the episodes of each row.

    An environment may make another problem from each row's seed, so equal rows are then repeats only if it
    never told them apart.
    """
    rows_by_content = defaultdict(list)
    for row, task in enumerate(tasks):
        columns = {key: value for key, value in task.columns.items() if str(key).lower() not in _ROW_NUMBERS}
        rows_by_content[fingerprint([replace(task, columns=columns)])].append(row)
    equal_rows = [rows for rows in rows_by_content.values() if len(rows) > 1]
    if has_env and any(
        _were_told_apart([episode for row in rows for episode in groups[row].episodes]) for rows in equal_rows
    ):
        return []
    return equal_rows


def _were_told_apart(episodes: Sequence[Episode]) -> bool:
    """Whether the environment ever gave two of these episodes different answers to the same actions."""
    answers: dict[int, int] = {}
    for episode in episodes:
        if episode.stop is Stop.ERROR:
            continue
        observations = [*(turn.observation for turn in episode.turns), episode.last_observation]
        paid = [0.0, *(turn.reward for turn in episode.turns)]
        actions = [None, *(turn.action for turn in episode.turns)]
        history = 0
        for action, reward, observation in zip(actions, paid, observations, strict=True):
            history, answer = hash((history, repr(action))), hash(repr((reward, observation)))
            if answers.setdefault(history, answer) != answer:
                return True
    return False
