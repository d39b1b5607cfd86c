"""Chooses the held-out tasks by their content, and finds those that training has seen."""

import hashlib
import heapq
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TypeVar

from sapwood.data.columns import MISSING, is_blank, lookup
from sapwood.data.prompts import unwrapped_prompt
from sapwood.data.templates import as_text
from sapwood.episode import Task
from sapwood.errors import BadInput
from sapwood.settings import nearest

T = TypeVar("T")

_MAX_LISTED = 5


def _hash(text: str) -> bytes:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=16).digest()


def _prompt_key(task: Task) -> bytes:
    """Returns a hash of the prompt that ignores spacing, letter case and the system message."""
    text = unwrapped_prompt(task)
    if not isinstance(text, str):
        messages = [message for message in text if message["role"] != "system"] or text
        text = " ".join(message["content"] for message in messages)
    later_turns = lookup(task.columns, "interactions")
    if isinstance(later_turns, list):  # Many conversations begin alike, so the later turns count too.
        text += str(later_turns)
    return _hash(" ".join(text.casefold().split()))


def _prompt_and_history_key(task: Task) -> bytes:
    """Returns a hash of the prompt together with the row's `history` column."""
    history = lookup(task.columns, "history")
    if isinstance(history, list) and history:
        return _prompt_key(task) + _hash(str(history))
    return _prompt_key(task)


def _question_key(task: Task) -> bytes:
    """Returns a hash of all that the row asks. With other tools, the same words are another question."""
    tools = lookup(task.columns, "tools")
    return _prompt_and_history_key(task) + (b"" if is_blank(tools) else _hash(str(tools)))


def _value_key(task: Task, column: str) -> bytes:
    """Returns a hash of the task's value in the `data.split_by` column."""
    value = lookup(task.columns, column)
    if is_blank(value):
        hint = f"; {nearest(column, map(str, task.columns))}" if value is MISSING else ""
        raise BadInput(f"{task.place}: no value for `{column}` (data.split_by){hint}")
    return _hash(f"\0{as_text(value)}")


def _cluster_keys(tasks: Sequence[Task], prompt_keys: list[bytes], split_by: str | None) -> list[bytes]:
    """Returns the key of each task's cluster, which must stay on one side of the split.

    Tasks are in one cluster if a chain of equal prompts or equal `split_by` values links them.
    """
    if split_by is None:
        return prompt_keys
    parents: dict[bytes, bytes] = {}  # This is a union-find forest of the `split_by` values.

    def root(key: bytes) -> bytes:
        while (parent := parents.get(key, key)) != key:
            grandparent = parents.get(parent, parent)
            parents[key] = grandparent
            key = grandparent
        return key

    value_keys = [_value_key(task, split_by) for task in tasks]
    first_value_keys: dict[bytes, bytes] = {}
    for prompt_key, value_key in zip(prompt_keys, value_keys, strict=True):
        first_value_key = first_value_keys.setdefault(prompt_key, value_key)
        low, high = sorted((root(first_value_key), root(value_key)))
        parents[high] = low
    return [root(value_key) for value_key in value_keys]


def hold_out(
    tasks: Sequence[Task], written: Sequence[Task], fraction: float, limit: int, split_by: str | None
) -> list[bool]:
    """Returns, for each task, whether it belongs to the held-out set.

    About `fraction` of the tasks are chosen, up to about `limit`, by the hash of their content and not by
    their order. `written` holds the same tasks as `identity.as_written` reads them.
    """
    target = min(limit, max(1, round(fraction * len(tasks))))
    keys = [_prompt_key(task) for task in written]
    if len(set(keys)) < 2:
        # All rows share one instruction, so only the columns that were added to it can tell them apart.
        keys = [
            key if task is written_task else _prompt_and_history_key(task)
            for key, task, written_task in zip(keys, tasks, written, strict=True)
        ]
    cluster_keys = _cluster_keys(tasks, keys, split_by)
    sizes = Counter(cluster_keys)
    if len(sizes) < 2:
        shared = f"one prompt or value of `{split_by}`" if split_by else "one prompt"
        raise BadInput(
            f"data.train: nothing can be held out, because all its tasks ({len(tasks)}) share {shared}. "
            "Add tasks, give data.eval, or set data.eval_fraction = 0"
        )
    # A cluster far larger than the target would take its tasks from training for nothing.
    candidates = [key for key, size in sizes.items() if size <= 2 * target]
    if not candidates:
        candidates = [min(sizes, key=lambda key: (sizes[key], key))]
    chosen = set()
    held_out_count = 0
    for key in heapq.nsmallest(min(target, len(sizes) - 1), candidates):
        if held_out_count < target:
            chosen.add(key)
            held_out_count += sizes[key]
    return [key in chosen for key in cluster_keys]


def sample(tasks: list[T], limit: int) -> list[T]:
    """Returns at most `limit` of the tasks, in their original order, and the same ones every time.

    They are chosen by a hash of their index, because every n-th task could follow a pattern in the file.
    """
    if len(tasks) <= limit:
        return tasks
    chosen = heapq.nsmallest(limit, range(len(tasks)), key=lambda number: _hash(str(number)))
    return [tasks[number] for number in sorted(chosen)]


def overlap_warnings(
    train: Sequence[Task], held_out: Mapping[str, list[Task]], split_by: str | None
) -> list[str]:
    """Returns warnings about held-out tasks whose prompt or `split_by` value also occurs in training."""
    if not held_out:
        return []
    key_functions = {"also occurs in training": _question_key}
    if split_by is not None:
        key_functions[f"shares its `{split_by}` with training"] = lambda task: _value_key(task, split_by)
    warnings = []
    for problem, key_of in key_functions.items():
        held_out_keys = {key_of(task) for tasks in held_out.values() for task in tasks}
        # Going backwards leaves the first training row for each key.
        places = {key: task.place for task in reversed(train) if (key := key_of(task)) in held_out_keys}
        for name, tasks in held_out.items():
            leaks = [f"{task.place} (at {places[key]})" for task in tasks if (key := key_of(task)) in places]
            if leaks:
                more = f", and {len(leaks) - _MAX_LISTED} more" if len(leaks) > _MAX_LISTED else ""
                warnings.append(
                    f"{name}: a held-out task {problem} ({len(leaks)} of {len(tasks)}), "
                    f"which flatters the score: {', '.join(leaks[:_MAX_LISTED])}{more}"
                )
    return warnings
