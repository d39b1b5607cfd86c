"""The recipe's [data]: rows become tasks, and tasks become a training set and held-out sets."""

import gc
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date, time
from decimal import Decimal
from functools import cached_property
from typing import Any, Self

from pydantic import Field, PositiveInt, model_validator

from sapwood.config import Config, nearest
from sapwood.data import splits
from sapwood.data.columns import ANSWERS, MISSING, PROMPTS, first_of, is_blank, lookup
from sapwood.data.evidence import COLUMNS, as_prompt, read_evidence
from sapwood.data.files import read_rows
from sapwood.data.preferences import shared_opening
from sapwood.data.prompts import checked_messages, wrap
from sapwood.data.templates import fields, fill, unfilled
from sapwood.episode import Message, Task
from sapwood.errors import BadInput

# Columns without which a question usually cannot be answered.
_COMPANIONS = ("context", "passage", "input", "choices", "options", *COLUMNS)
WORDING = ("prompt", "system", "examples", "chat")  # the settings that make a prompt of a row


class Example(Config):
    user: str
    assistant: str


class DataConfig(Config):
    train: Any = Field(default=None, repr=False)  # sources are Any, so that pydantic leaves Python rows alone
    eval: Any = Field(default=None, repr=False)
    extra_eval: dict[str, Any] = Field(default={}, repr=False)
    eval_fraction: float = Field(default=0.1, ge=0, lt=1)
    eval_limit: PositiveInt = 256
    split_by: str | None = None
    prompt: str | None = None
    answer: str | None = None
    system: str | None = None
    examples: list[Example] = Field(default=[])
    chat: bool = True

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.chat and (self.system is not None or self.examples):
            raise ValueError("`system` and `examples` are chat messages, so they need chat = true")
        if self.eval is not None and self.eval_fraction not in (0, DataConfig().eval_fraction):
            raise ValueError("`eval_fraction` has no effect when `eval` is given; leave one of them out")
        if taken := {"train", "held_out"} & set(self.extra_eval):
            raise ValueError(f"extra_eval: the name `{taken.pop()}` is taken; choose another")
        return self

    @property
    def opening(self) -> list[Message]:
        """The system message and the examples."""
        system = [{"role": "system", "content": self.system}] if self.system else []
        return system + self.shots

    @property
    def shots(self) -> list[Message]:
        return [{"role": role, "content": text} for example in self.examples for role, text in example]


@dataclass(frozen=True)
class TaskSets:
    train: Sequence[Task]
    held_out: dict[str, list[Task]]
    warnings: list[str]

    @cached_property
    def fingerprint(self) -> dict[str, str]:
        return {name: _fingerprint(tasks) for name, tasks in {"train": self.train, **self.held_out}.items()}


@contextmanager
def _collector_paused() -> Iterator[None]:
    """The cycle collector would walk the growing list of rows again and again, and free nothing."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_collector_paused()
def load_tasks(config: DataConfig, need_prompt: bool = True) -> TaskSets:
    if config.train is None:
        raise BadInput("data.train is missing: name a file of tasks")
    train = _load(config.train, "data.train", config, "train", need_prompt)
    held_out = {}
    if config.eval_fraction > 0:
        if config.eval is None:
            train, held_out["held_out"] = splits.hold_out(
                train, config.eval_fraction, config.eval_limit, config.split_by
            )
        else:
            held_out["held_out"] = _load(config.eval, "data.eval", config, "test", need_prompt)
        for name, source in config.extra_eval.items():
            held_out[name] = _load(source, f"data.extra_eval.{name}", config, "test", need_prompt)
    held_out = {name: splits.sample(tasks, config.eval_limit) for name, tasks in held_out.items()}
    warnings = _unseen_columns(train[0], config) + splits.overlaps(train, held_out, config.split_by)
    return TaskSets(train, held_out, warnings)


def _load(source: Any, name: str, config: DataConfig, split: str, need_prompt: bool) -> list[Task]:
    wanted = [*filter(None, (config.prompt, config.answer, config.split_by)), *fields(config.prompt or "")]
    tasks = [
        to_task(place, row, config, need_prompt) for place, row in read_rows(source, name, wanted, split)
    ]
    if not tasks:
        raise BadInput(f"{name}: {source if isinstance(source, str) else 'the source'} holds no rows")
    if config.answer and all(lookup(task.columns, config.answer) is MISSING for task in tasks):
        raise _no_column(tasks[0].place, tasks[0].columns, "data.answer", config.answer)
    return tasks


def to_task(place: str, row: Mapping[str, Any], config: DataConfig, need_prompt: bool = True) -> Task:
    """Without `need_prompt`, a row that has no prompt gets an empty one."""
    try:
        prompt = _find_prompt(place, row, config)
    except BadInput:
        if need_prompt:
            raise
        prompt = ""
    answer = lookup(row, config.answer) if config.answer else first_of(row, ANSWERS)[1]
    if isinstance(prompt, list):
        prompt = checked_messages(prompt, place)
        if prompt[-1]["role"] == "assistant":
            reply = prompt.pop()["content"]
            answer = reply if is_blank(answer) else answer
        if all(is_blank(message["content"]) for message in prompt):
            raise BadInput(f"{place}: the messages hold nothing to reply to")
    try:
        (prompt if isinstance(prompt, str) else "".join(turn["content"] for turn in prompt)).encode()
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        raise BadInput(f"{place}: the prompt holds {half}, which is half of a character") from None
    if config.system is not None or config.examples:
        prompt = wrap(prompt, config.system, config.shots, place)
    return Task(place, prompt, None if answer is MISSING else answer, row)


def _find_prompt(place: str, row: Mapping[str, Any], config: DataConfig) -> str | list[Message]:
    if config.prompt is None:
        column, value = first_of(row, PROMPTS)
        if column is None and (opening := shared_opening(row)):
            return opening
        if column is None and any(lookup(row, name) is not MISSING for name in COLUMNS):
            return as_prompt(read_evidence(place, row))
        if column is None and (null := [name for name in PROMPTS if lookup(row, name) is None]):
            column = null[0]
        elif column is None:
            raise BadInput(
                f"{place}: no prompt in a column with a usual name ({', '.join(PROMPTS)}). "
                f"Set data.prompt; the row has: {', '.join(map(str, row)):.200}"
            )
    elif fields(column := config.prompt):
        value = fill(config.prompt, row, place)
        if all(is_blank(lookup(row, path)) for path in fields(config.prompt)):
            raise BadInput(f"{place}: data.prompt takes no text from this row")
    elif (value := lookup(row, column)) is MISSING:
        raise _no_column(place, row, "data.prompt", column)
    if is_blank(value):
        raise BadInput(f"{place}: the prompt (`{column}`) is empty")
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    if not isinstance(value, str | list):
        raise BadInput(f"{place}: `{column}` must be text or a list of messages (got {value!r:.60})")
    return value


def _no_column(place: str, row: Mapping[str, Any], key: str, path: str) -> BadInput:
    nested = [f"{name}.{field}" for name, value in row.items() if isinstance(value, dict) for field in value]
    return BadInput(f"{place}: no column `{path}` ({key}); {nearest(path, [*map(str, row), *nested])}")


def _unseen_columns(task: Task, config: DataConfig) -> list[str]:
    if config.prompt is not None:
        return [
            f"data.prompt: {{{name}}} follows a LaTeX command, so it stays as written. "
            f"To fill in the column, write {{{{{{{name}}}}}}}"
            for name in unfilled(config.prompt, task.columns)
        ]
    column, value = first_of(task.columns, PROMPTS)
    if not isinstance(value, str):
        return []
    return [
        f"{task.place}: the prompt is `{column}` alone, so the model does not see `{name}`. "
        f'To show it, set data.prompt = "{{{name}}}\\n\\n{{{column}}}"'
        for name in _COMPANIONS
        if name != column and not is_blank(other := lookup(task.columns, name)) and str(other) not in value
    ]


def _plain(value: Any) -> Any:
    """Stands in for what JSON cannot hold, with nothing that changes between processes."""
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, bytes | Decimal | date | time):
        return str(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    return type(value).__name__ if " at 0x" in repr(value) else repr(value)


def _fingerprint(tasks: Sequence[Task]) -> str:
    encode = json.JSONEncoder(default=_plain, skipkeys=True).encode
    digest = hashlib.sha256()
    for task in tasks:
        answer = repr(task.answer) if isinstance(task.answer, float) else task.answer
        digest.update(encode([task.prompt, answer, task.columns]).encode())
    return digest.hexdigest()
