"""The recipe's [data]: rows become tasks, and tasks become a training set and held-out sets."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field, PositiveInt, model_validator

from sapwood.data import companions, identity, splits
from sapwood.data.columns import (
    ANSWERS,
    CONVERSATIONS,
    MISSING,
    PROMPTS,
    SIDES,
    first_of,
    fold,
    is_blank,
    lookup,
    prompt_column,
)
from sapwood.data.evidence import COLUMNS, as_prompt, read_evidence
from sapwood.data.file_lists import mistaken_for_prompts
from sapwood.data.files import read_rows
from sapwood.data.preferences import read_pair
from sapwood.data.prompts import checked_messages, wrap
from sapwood.data.rows import restored_row
from sapwood.data.templates import as_text, fields, fill
from sapwood.episode import Message, Task
from sapwood.errors import BadInput
from sapwood.settings import HASHED, Config, Mark, nearest

WORDING = ("prompt", "system", "examples", "chat")  # the settings that make a prompt of a row


class Example(Config):
    user: str
    assistant: str


class DataConfig(Config):
    # The sources are Any, so that pydantic leaves rows from Python alone.
    train: Annotated[Any, HASHED, Mark.ROWS] = Field(default=None, repr=False)
    eval: Annotated[Any, HASHED, Mark.ROWS] = Field(default=None, repr=False)
    extra_eval: Annotated[dict[str, Any], HASHED, Mark.NAMED_ROWS] = Field(default={}, repr=False)
    # These decide which tasks there are and how they read, so the tasks' hashes show a change to them.
    eval_fraction: Annotated[float, HASHED] = Field(default=0.1, ge=0, lt=1)
    eval_limit: Annotated[PositiveInt, HASHED] = 256
    split_by: Annotated[str | None, HASHED] = None
    prompt: Annotated[str | None, HASHED] = None
    answer: Annotated[str | None, HASHED] = None
    system: Annotated[str | None, HASHED] = None
    examples: Annotated[list[Example], HASHED] = Field(default=[])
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
    written: dict[str, list[Task]] = field(default_factory=dict)  # of each set whose rows were interpreted

    @cached_property
    def fingerprint(self) -> dict[str, str]:
        """A hash of each set as its rows spell it, which holds from one release to the next."""
        return {name: identity.fingerprint(self.written.get(name, tasks)) for name, tasks in self._sets()}

    @cached_property
    def reading(self) -> dict[str, str]:
        """A hash of each set as the model is shown it."""
        return {
            name: identity.fingerprint(tasks) if name in self.written else self.fingerprint[name]
            for name, tasks in self._sets()
        }

    def _sets(self) -> list[tuple[str, Sequence[Task]]]:
        return [("train", self.train), *self.held_out.items()]


class _Loaded(NamedTuple):
    task: Task
    written: Task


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
    sets = {"train": _load(config.train, "data.train", config, "train", need_prompt)}
    if config.eval_fraction > 0:
        if config.eval is None:
            sets = _split(sets["train"], config)
        else:
            sets["held_out"] = _load(config.eval, "data.eval", config, "test", need_prompt)
        for name, source in config.extra_eval.items():
            sets[name] = _load(source, f"data.extra_eval.{name}", config, "test", need_prompt)
    tasks, written = {}, {}
    for name, loaded in sets.items():
        used = loaded if name == "train" else splits.sample(loaded, config.eval_limit)
        tasks[name] = [one.task for one in used]
        if any(one.written is not one.task for one in used):
            written[name] = [one.written for one in used]
    every = (task for some in tasks.values() for task in some)
    warnings = companions.unseen(every, config.prompt, config.answer)
    warnings += mistaken_for_prompts({"train": config.train, "eval": config.eval, **config.extra_eval})
    train = tasks.pop("train")
    return TaskSets(train, tasks, warnings + splits.overlaps(train, tasks, config.split_by), written)


def _split(loaded: list[_Loaded], config: DataConfig) -> dict[str, list[_Loaded]]:
    tasks, written = [one.task for one in loaded], [one.written for one in loaded]
    held = splits.hold_out(tasks, written, config.eval_fraction, config.eval_limit, config.split_by)
    return {
        "train": [one for one, is_held in zip(loaded, held, strict=True) if not is_held],
        "held_out": [one for one, is_held in zip(loaded, held, strict=True) if is_held],
    }


def _load(source: Any, name: str, config: DataConfig, split: str, need_prompt: bool) -> list[_Loaded]:
    wanted = [*filter(None, (config.prompt, config.answer, config.split_by)), *fields(config.prompt or "")]
    wording = identity.Wording(config.prompt, config.answer, config.system, config.shots, need_prompt)
    loaded = []
    for place, row in read_rows(source, name, wanted, split):
        task = to_task(place, row, config, need_prompt)
        loaded.append(_Loaded(task, identity.as_written(task, row, wording)))
    if not loaded:
        raise BadInput(f"{name}: {source if isinstance(source, str) else 'the source'} holds no rows")
    if config.answer and all(lookup(one.task.columns, config.answer) is MISSING for one in loaded):
        raise _no_column(loaded[0].task.place, loaded[0].task.columns, "data.answer", config.answer)
    return loaded


def to_task(place: str, row: Mapping[str, Any], config: DataConfig, need_prompt: bool = True) -> Task:
    """Without `need_prompt`, a row that has no prompt gets an empty one."""
    row = restored_row(place, row, config.prompt)
    try:
        prompt = _find_prompt(place, row, config)
    except BadInput:
        if need_prompt:
            raise
        prompt = ""
    answer = find_answer(row, config)
    if isinstance(prompt, list):
        prompt = checked_messages(prompt, place)
        if prompt[-1]["role"] == "assistant":
            reply = prompt.pop()["content"]
            answer = reply if is_blank(answer) else answer
        if all(is_blank(message["content"]) for message in prompt):
            raise BadInput(f"{place}: the messages hold nothing to reply to")
    return Task(place, whole_prompt(place, prompt, row, config), answer, row)


def find_answer(row: Mapping[str, Any], config: DataConfig) -> Any:
    answer = lookup(row, config.answer) if config.answer else first_of(row, ANSWERS)[1]
    return None if answer is MISSING else answer


def final_reply(task: Task, config: DataConfig) -> Message | None:
    """The assistant's message that was taken off the end of the row's conversation."""
    own = lookup(task.columns, config.prompt) if config.prompt else prompt_column(task.columns)[1]
    last = checked_messages(own, task.place)[-1] if isinstance(own, list) and own else None
    return last if last and last["role"] == "assistant" else None


def whole_prompt(
    place: str, prompt: str | list[Message], row: Mapping[str, Any], config: DataConfig
) -> str | list[Message]:
    """With the system message, the recipe's examples and the row's history before it."""
    system, earlier = config.system, config.shots if config.examples else []
    if config.chat or isinstance(prompt, list):
        own_system, history = companions.opening(place, prompt, row, config.prompt)
        system, earlier = own_system if system is None else system, earlier + history
    if system is not None or earlier:
        prompt = wrap(prompt, system, earlier, place)
    try:
        (prompt if isinstance(prompt, str) else "".join(turn["content"] for turn in prompt)).encode()
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        raise BadInput(f"{place}: the prompt holds {half}, which is half of a character") from None
    return prompt


def _find_prompt(place: str, row: Mapping[str, Any], config: DataConfig) -> str | list[Message]:
    if config.prompt is None:
        column, value = prompt_column(row)
        if column is None:
            return _implicit_prompt(place, row, config)
        if column == "instruction" and not isinstance(value, list | dict):  # Alpaca's
            value = "\n\n".join(as_text(one) for one in (value, lookup(row, "input")) if not is_blank(one))
    elif fields(column := config.prompt):
        value = fill(config.prompt, row, place)
        if all(is_blank(lookup(row, path)) for path in fields(config.prompt)):
            raise BadInput(f"{place}: data.prompt takes no text from this row")
    elif (value := lookup(row, column)) is MISSING:
        raise _no_column(place, row, "data.prompt", column)
    elif isinstance(value, str) and fold(column) in SIDES:  # the whole side would give its reply away
        value = read_pair(place, row, config.chat, column).opening or value
    if is_blank(value):
        raise BadInput(f"{place}: the prompt (`{column}`) is empty")
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    if not isinstance(value, str | list):
        raise BadInput(f"{place}: `{column}` must be text or a list of messages (got {value!r:.60})")
    return value


def _implicit_prompt(place: str, row: Mapping[str, Any], config: DataConfig) -> str | list[Message]:
    if opening := read_pair(place, row, config.chat, None).opening:
        return opening
    if any(lookup(row, name) is not MISSING for name in COLUMNS):
        return as_prompt(read_evidence(place, row))
    name, value = first_of(row, CONVERSATIONS)
    if name is not None:
        raise BadInput(f"{place}: `{name}` must list messages with `from` and `value` (got {value!r:.60})")
    if null := [name for name in PROMPTS if lookup(row, name) is None]:
        raise BadInput(f"{place}: the prompt (`{null[0]}`) is empty")
    is_pair = all(lookup(row, side) is not MISSING for side in SIDES)
    raise BadInput(
        f"{place}: no prompt in a column with a usual name ({', '.join(PROMPTS)}, conversations)"
        f"{', and `chosen` and `rejected` do not begin with the same one' if is_pair else ''}. "
        f"Set data.prompt; the row has: {', '.join(map(str, row)):.200}"
    )


def _no_column(place: str, row: Mapping[str, Any], key: str, path: str) -> BadInput:
    nested = [f"{name}.{one}" for name, value in row.items() if isinstance(value, dict) for one in value]
    return BadInput(f"{place}: no column `{path}` ({key}); {nearest(path, [*map(str, row), *nested])}")
