"""Chooses the held-out tasks by their content, and finds those that training has seen."""

import hashlib
import heapq
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TypeVar

from sapwood.data.columns import MISSING, is_blank, lookup
from sapwood.data.prompts import own_prompt
from sapwood.data.templates import as_text
from sapwood.episode import Task
from sapwood.errors import BadInput
from sapwood.settings import nearest

T = TypeVar("T")

_MOST_LISTED = 5


def _hash(text: str) -> bytes:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=16).digest()


def _prompt_key(task: Task) -> bytes:
    """The same for prompts that differ only in spacing, letter case or the system message."""
    text = own_prompt(task)
    if not isinstance(text, str):
        asked = [message for message in text if message["role"] != "system"] or text
        text = " ".join(message["content"] for message in asked)
    if isinstance(later := lookup(task.columns, "interactions"), list):  # many conversations begin alike
        text += str(later)
    return _hash(" ".join(text.casefold().split()))


def _whole_key(task: Task) -> bytes:
    """Also tells apart the same words after different histories."""
    history = lookup(task.columns, "history")
    return _prompt_key(task) + (_hash(str(history)) if isinstance(history, list) and history else b"")


def _value_key(task: Task, column: str) -> bytes:
    value = lookup(task.columns, column)
    if is_blank(value):
        hint = f"; {nearest(column, map(str, task.columns))}" if value is MISSING else ""
        raise BadInput(f"{task.place}: no value for `{column}` (data.split_by){hint}")
    return _hash(f"\0{as_text(value)}")


def _families(tasks: Sequence[Task], keys: list[bytes], split_by: str | None) -> list[bytes]:
    """A key for each task. Tasks that are linked by prompts or by `split_by` values share theirs."""
    if split_by is None:
        return keys
    parents: dict[bytes, bytes] = {}

    def root(key: bytes) -> bytes:
        while (parent := parents.get(key, key)) != key:
            parents[key] = key = parents.get(parent, parent)
        return key

    values = [_value_key(task, split_by) for task in tasks]
    first_value: dict[bytes, bytes] = {}
    for key, value in zip(keys, values, strict=True):
        low, high = sorted((root(first_value.setdefault(key, value)), root(value)))
        parents[high] = low
    return [root(value) for value in values]


def hold_out(
    tasks: Sequence[Task], written: Sequence[Task], fraction: float, limit: int, split_by: str | None
) -> list[bool]:
    """Whether each task is held out. `written` are the same tasks as their rows spell them."""
    target = min(limit, max(1, round(fraction * len(tasks))))
    keys = [_prompt_key(task) for task in written]
    if len(set(keys)) < 2:  # as when all rows share one instruction
        pairs = zip(keys, tasks, written, strict=True)
        keys = [key if task is spelt else _whole_key(task) for key, task, spelt in pairs]
    families = _families(tasks, keys, split_by)
    sizes = Counter(families)
    if len(sizes) < 2:
        shared = f"one prompt or value of `{split_by}`" if split_by else "one prompt"
        raise BadInput(
            f"data.train: nothing can be held out, because all its tasks ({len(tasks)}) share {shared}. "
            "Add tasks, give data.eval, or set data.eval_fraction = 0"
        )
    # A family far larger than the target would take its tasks from training for nothing.
    fitting = [key for key, size in sizes.items() if size <= 2 * target]
    fitting = fitting or [min(sizes, key=lambda key: (sizes[key], key))]
    chosen, count = set(), 0
    for key in heapq.nsmallest(min(target, len(sizes) - 1), fitting):
        if count < target:
            chosen.add(key)
            count += sizes[key]
    return [key in chosen for key in families]


def sample(tasks: list[T], limit: int) -> list[T]:
    """Chosen by hash, since even steps could fall in with a cycle in the file. Keeps the file's order."""
    if len(tasks) <= limit:
        return tasks
    chosen = heapq.nsmallest(limit, range(len(tasks)), key=lambda number: _hash(str(number)))
    return [tasks[number] for number in sorted(chosen)]


def overlaps(train: Sequence[Task], held_out: Mapping[str, list[Task]], split_by: str | None) -> list[str]:
    warnings = []
    tests = {"also occurs in training": _whole_key}
    if split_by is not None:
        tests[f"shares its `{split_by}` with training"] = lambda task: _value_key(task, split_by)
    for problem, key_of in tests.items() if held_out else ():
        wanted = {key_of(task) for tasks in held_out.values() for task in tasks}
        seen = {key: task.place for task in reversed(train) if (key := key_of(task)) in wanted}
        for name, tasks in held_out.items():
            found = [f"{task.place} (at {seen[key]})" for task in tasks if (key := key_of(task)) in seen]
            if found:
                more = f", and {len(found) - _MOST_LISTED} more" if len(found) > _MOST_LISTED else ""
                warnings.append(
                    f"{name}: a held-out task {problem} ({len(found)} of {len(tasks)}), "
                    f"which flatters the score: {', '.join(found[:_MOST_LISTED])}{more}"
                )
    return warnings
