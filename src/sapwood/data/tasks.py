"""The recipe's `[data]` section, which turns rows into tasks and splits them into train and held-out sets."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, PositiveInt, model_validator

from sapwood.data import companions, identity, splits
from sapwood.data.columns import (
    ANSWERS,
    CONVERSATIONS,
    MISSING,
    PROMPTS,
    SIDES,
    first_of,
    is_blank,
    lookup,
    normalise_name,
    prompt_column,
)
from sapwood.data.evidence import COLUMNS, as_prompt, read_evidence
from sapwood.data.file_lists import mistaken_for_prompts
from sapwood.data.files import read_rows
from sapwood.data.preferences import read_pair
from sapwood.data.prompts import checked_messages, wrap
from sapwood.data.rows import decoded_row
from sapwood.data.templates import as_text, fields, fill
from sapwood.episode import Message, Task
from sapwood.errors import BadInput
from sapwood.settings import HASHED, Config, Mark, nearest

PROMPT_SETTINGS = ("prompt", "system", "examples", "chat")  # The settings that turn a row into a prompt.


class Example(Config):
    """A few-shot example, which is put before every prompt."""

    user: str
    assistant: str


class DataConfig(Config):
    """Says where the rows come from, which are held out, and how a row becomes a prompt and an answer."""

    # The sources are Any, so that pydantic leaves rows from Python alone.
    train: Annotated[Any, HASHED, Mark.ROWS] = Field(default=None, repr=False)
    eval: Annotated[Any, HASHED, Mark.ROWS] = Field(default=None, repr=False)
    extra_eval: Annotated[dict[str, Any], HASHED, Mark.NAMED_ROWS] = Field(default={}, repr=False)
    # These decide which tasks there are and what they say, so a resume notices a change by the tasks' hashes.
    eval_fraction: Annotated[float, HASHED] = Field(default=0.1, ge=0, lt=1)
    eval_limit: Annotated[PositiveInt, HASHED] = 256
    split_by: Annotated[str | None, HASHED] = None
    prompt: Annotated[str | None, HASHED] = None
    answer: Annotated[str | None, HASHED] = None
    system: Annotated[str | None, HASHED] = None
    examples: Annotated[list[Example], HASHED] = Field(default=[])
    chat: bool = True
    no_call_reply: str | None = None  # What supervised training teaches on a row that expects no tool call.
    sampling: Literal["uniform", "adaptive", "balanced"] = "uniform"
    call_share: float = Field(default=0.5, gt=0, lt=1)  # Of the balanced draws, those that expect tool calls.

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.chat and (self.system is not None or self.examples):
            raise ValueError("`system` and `examples` are chat messages, so they need chat = true")
        if self.eval is not None and self.eval_fraction not in (0, DataConfig().eval_fraction):
            raise ValueError("`eval_fraction` has no effect when `eval` is given; leave one of them out")
        if self.sampling != "balanced" and self.call_share != 0.5:
            raise ValueError('`call_share` needs sampling = "balanced"; set it to none')
        if reserved := {"train", "held_out"} & set(self.extra_eval):
            raise ValueError(f"extra_eval: the name `{reserved.pop()}` is taken; choose another")
        return self

    @property
    def opening(self) -> list[Message]:
        """The messages that come before every prompt: the system message, and then the few-shot examples."""
        system = [{"role": "system", "content": self.system}] if self.system else []
        return system + self.shots

    @property
    def shots(self) -> list[Message]:
        """The few-shot examples, as alternating messages of the user and the assistant."""
        messages = []
        for example in self.examples:
            messages.append({"role": "user", "content": example.user})
            messages.append({"role": "assistant", "content": example.assistant})
        return messages


@dataclass(frozen=True)
class TaskSets:
    """A stage's training tasks and its held-out sets by name, with any warnings about the data."""

    train: Sequence[Task]
    held_out: dict[str, list[Task]]
    warnings: list[str]
    # The tasks as their rows literally spell them, for each set in which that differs from the real tasks.
    written: dict[str, list[Task]] = field(default_factory=dict)

    @cached_property
    def fingerprint(self) -> dict[str, str]:
        """A hash of each set as its rows literally spell it, which stays the same between releases."""
        return {
            name: identity.fingerprint(self.written.get(name, tasks)) for name, tasks in self._named_sets()
        }

    @cached_property
    def reading(self) -> dict[str, str]:
        """A hash of each set as the model sees it, which changes if a release reads the rows differently."""
        return {
            name: identity.fingerprint(tasks) if name in self.written else self.fingerprint[name]
            for name, tasks in self._named_sets()
        }

    def _named_sets(self) -> list[tuple[str, Sequence[Task]]]:
        return [("train", self.train), *self.held_out.items()]


class _LoadedRow(NamedTuple):
    task: Task
    written: Task  # The task as the row literally spells it. It is `task` itself if they are the same.


@contextmanager
def _garbage_collection_paused() -> Iterator[None]:
    """Pauses Python's cycle collector, which would scan the growing list of rows often and free nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_garbage_collection_paused()
def load_tasks(config: DataConfig, need_prompt: bool = True) -> TaskSets:
    """Reads the training set and the held-out sets. Raises BadInput for a row that cannot become a task."""
    if config.train is None:
        raise BadInput("data.train is missing: name a file of tasks")
    sets = {"train": _load_rows(config.train, "data.train", config, "train", need_prompt)}
    if config.eval_fraction > 0:
        if config.eval is None:
            sets = _split_off_held_out(sets["train"], config)
        else:
            sets["held_out"] = _load_rows(config.eval, "data.eval", config, "test", need_prompt)
        for name, source in config.extra_eval.items():
            sets[name] = _load_rows(source, f"data.extra_eval.{name}", config, "test", need_prompt)
    tasks, written = {}, {}
    for name, rows in sets.items():
        used = rows if name == "train" else splits.sample(rows, config.eval_limit)
        tasks[name] = [row.task for row in used]
        if any(row.written is not row.task for row in used):
            written[name] = [row.written for row in used]
    all_tasks = (task for set_tasks in tasks.values() for task in set_tasks)
    warnings = companions.unseen_column_warnings(all_tasks, config.prompt, config.answer)
    warnings += mistaken_for_prompts({"train": config.train, "eval": config.eval, **config.extra_eval})
    train = tasks.pop("train")
    return TaskSets(train, tasks, warnings + splits.overlap_warnings(train, tasks, config.split_by), written)


def _split_off_held_out(rows: list[_LoadedRow], config: DataConfig) -> dict[str, list[_LoadedRow]]:
    tasks = [row.task for row in rows]
    written = [row.written for row in rows]
    held_out_mask = splits.hold_out(tasks, written, config.eval_fraction, config.eval_limit, config.split_by)
    return {
        "train": [row for row, is_held_out in zip(rows, held_out_mask, strict=True) if not is_held_out],
        "held_out": [row for row, is_held_out in zip(rows, held_out_mask, strict=True) if is_held_out],
    }


def _load_rows(source: Any, name: str, config: DataConfig, split: str, need_prompt: bool) -> list[_LoadedRow]:
    """Reads one source. `name` is its key in the recipe, and `split` is the split to take if it has many."""
    wanted_columns = [column for column in (config.prompt, config.answer, config.split_by) if column]
    wanted_columns += fields(config.prompt or "")
    wording = identity.PromptSettings(config.prompt, config.answer, config.system, config.shots, need_prompt)
    loaded = []
    for place, row in read_rows(source, name, wanted_columns, split):
        task = to_task(place, row, config, need_prompt)
        loaded.append(_LoadedRow(task, identity.as_written(task, row, wording)))
    if not loaded:
        raise BadInput(f"{name}: {source if isinstance(source, str) else 'the source'} holds no rows")
    if config.answer and all(lookup(entry.task.columns, config.answer) is MISSING for entry in loaded):
        raise _missing_column_error(
            loaded[0].task.place, loaded[0].task.columns, "data.answer", config.answer
        )
    return loaded


def to_task(place: str, row: Mapping[str, Any], config: DataConfig, need_prompt: bool = True) -> Task:
    """Turns a row into a task. `place` says where the row came from, for error messages.

    If the row's conversation ends with an assistant's message, that is removed from the prompt, and is the
    answer unless the row has another. A row with no prompt is an error, unless `need_prompt` is false, in
    which case its prompt is empty.
    """
    row = decoded_row(place, row, config.prompt)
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
            if is_blank(answer):
                answer = reply
        if all(is_blank(message["content"]) for message in prompt):
            raise BadInput(f"{place}: the messages hold nothing to reply to")
    return Task(place, whole_prompt(place, prompt, row, config), answer, row)


def find_answer(row: Mapping[str, Any], config: DataConfig) -> Any:
    """Returns the row's reference answer, from `data.answer` or a column with a usual name, or else None."""
    answer = lookup(row, config.answer) if config.answer else first_of(row, ANSWERS)[1]
    return None if answer is MISSING else answer


def final_reply(task: Task, config: DataConfig) -> Message | None:
    """Returns the assistant's message that ends the row's conversation, which the prompt leaves out."""
    conversation = lookup(task.columns, config.prompt) if config.prompt else prompt_column(task.columns)[1]
    if not isinstance(conversation, list) or not conversation:
        return None
    last = checked_messages(conversation, task.place)[-1]
    return last if last["role"] == "assistant" else None


def whole_prompt(
    place: str, prompt: str | list[Message], row: Mapping[str, Any], config: DataConfig
) -> str | list[Message]:
    """Returns the prompt with the system message, the few-shot examples and the row's history before it."""
    system = config.system
    earlier = config.shots if config.examples else []
    if config.chat or isinstance(prompt, list):
        row_system, history = companions.opening(place, prompt, row, config.prompt)
        if system is None:
            system = row_system
        earlier = earlier + history
    if system is not None or earlier:
        prompt = wrap(prompt, system, earlier, place)
    text = prompt if isinstance(prompt, str) else "".join(message["content"] for message in prompt)
    try:
        text.encode()
    except UnicodeEncodeError as error:  # JSON can hold a lone surrogate, which is not valid Unicode text.
        surrogate = ascii(error.object[error.start])
        raise BadInput(f"{place}: the prompt holds {surrogate}, which is half of a character") from None
    return prompt


def _find_prompt(place: str, row: Mapping[str, Any], config: DataConfig) -> str | list[Message]:
    """Returns the row's prompt, from the column or template in `data.prompt`, or else from a usual column."""
    if config.prompt is None:
        column, value = prompt_column(row)
        if column is None:
            return _implicit_prompt(place, row, config)
        if column == "instruction" and not isinstance(value, list | dict):
            # The Alpaca format splits a prompt into `instruction` and `input`.
            pieces = (value, lookup(row, "input"))
            value = "\n\n".join(as_text(piece) for piece in pieces if not is_blank(piece))
    elif fields(column := config.prompt):
        value = fill(config.prompt, row, place)
        if all(is_blank(lookup(row, path)) for path in fields(config.prompt)):
            raise BadInput(f"{place}: data.prompt takes no text from this row")
    elif (value := lookup(row, column)) is MISSING:
        raise _missing_column_error(place, row, "data.prompt", column)
    elif isinstance(value, str) and normalise_name(column) in SIDES:
        # `chosen` and `rejected` include the reply, so only the start that they share is the prompt.
        value = read_pair(place, row, config.chat, column).opening or value
    if is_blank(value):
        raise BadInput(f"{place}: the prompt (`{column}`) is empty")
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    if not isinstance(value, str | list):
        raise BadInput(f"{place}: `{column}` must be text or a list of messages (got {value!r:.60})")
    return value


def _implicit_prompt(place: str, row: Mapping[str, Any], config: DataConfig) -> str | list[Message]:
    """Returns the prompt of a row with no prompt column: a preference pair's shared start, or the evidence.

    If the row has neither, it raises BadInput with the most likely cause.
    """
    if opening := read_pair(place, row, config.chat, None).opening:
        return opening
    if any(lookup(row, name) is not MISSING for name in COLUMNS):
        return as_prompt(read_evidence(place, row))
    name, value = first_of(row, CONVERSATIONS)
    if name is not None:
        raise BadInput(f"{place}: `{name}` must list messages with `from` and `value` (got {value!r:.60})")
    if null_columns := [name for name in PROMPTS if lookup(row, name) is None]:
        raise BadInput(f"{place}: the prompt (`{null_columns[0]}`) is empty")
    is_pair = all(lookup(row, side) is not MISSING for side in SIDES)
    pair_hint = ", and `chosen` and `rejected` do not begin with the same one" if is_pair else ""
    raise BadInput(
        f"{place}: no prompt in a column with a usual name ({', '.join(PROMPTS)}, conversations){pair_hint}. "
        f"Set data.prompt; the row has: {', '.join(map(str, row)):.200}"
    )


def _missing_column_error(place: str, row: Mapping[str, Any], key: str, path: str) -> BadInput:
    nested = [f"{name}.{child}" for name, value in row.items() if isinstance(value, dict) for child in value]
    return BadInput(f"{place}: no column `{path}` ({key}); {nearest(path, [*map(str, row), *nested])}")
