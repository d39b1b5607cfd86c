"""Handles the columns that accompany a prompt.

`system` and `history` are added to the prompt. Columns such as `context` are not, so the user is warned when
the model would never see them.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from sapwood.data.columns import (
    CONVERSATIONS,
    first_of,
    is_blank,
    lookup,
    normalise_name,
    present_columns,
    prompt_column,
)
from sapwood.data.evidence import COLUMNS as EVIDENCE_COLUMNS
from sapwood.data.messages import written_role
from sapwood.data.preferences import read_pair
from sapwood.data.prompts import checked_messages
from sapwood.data.templates import as_text, fields, unfilled_columns
from sapwood.episode import Message, Task

_SYSTEM_COLUMNS = ("system", "system_prompt", "system_message")
_OPENING_COLUMNS = (*_SYSTEM_COLUMNS, "history")
# A question usually cannot be answered without these columns.
_CONTEXT_COLUMNS = (
    "context",
    "contexts",
    "passage",
    "passages",
    "paragraph",
    "paragraphs",
    "document",
    "documents",
    "article",
    "story",
    "table",
    "instruction",
    "input",
    "choices",
    "options",
    "chat_history",
    "starter_code",
    *CONVERSATIONS,
    *EVIDENCE_COLUMNS,
)
_WATCHED_COLUMNS = (*_OPENING_COLUMNS, *_CONTEXT_COLUMNS, "chosen")


def opening(
    place: str, prompt: str | list[Message], row: Mapping[str, Any], template: str | None
) -> tuple[str | None, list[Message]]:
    """Returns the system message and the earlier turns that the row's columns add before its prompt.

    Nothing is added twice: what the prompt or the template (`data.prompt`) already holds is left out.
    """
    names = present_columns(row, _OPENING_COLUMNS)
    if not names:
        return None, []
    values = {name: lookup(row, name) for name in names if name not in _columns_used_by(template)}
    system_texts = [
        value
        for name, value in values.items()
        if name in _SYSTEM_COLUMNS and isinstance(value, str) and value.strip()
    ]
    history = _read_history(place, values.get("history"))
    if history and history[0]["role"] == "system":
        system_texts.append(history.pop(0)["content"])
    system = system_texts[0] if system_texts else None

    prompt_turns = prompt if isinstance(prompt, list) else []
    if prompt_turns and prompt_turns[0]["role"] in ("system", "developer"):
        system = None
        prompt_turns = prompt_turns[1:]
    if prompt_turns[: len(history)] == history:
        return system, []
    return system, history


def _columns_used_by(setting: str | None) -> set[str]:
    """Returns the top-level columns that a setting reads, whether it is a template or a column's name."""
    if setting is None:
        return set()
    paths = fields(setting) or [setting]
    return {normalise_name(path.partition(".")[0].partition("[")[0]) for path in paths}


def _read_history(place: str, history: Any) -> list[Message]:
    """Reads a `history` column of messages, or of [user, assistant] pairs.

    A column that holds anything else, such as a patient's history, gives no messages.
    """
    if not isinstance(history, list | tuple):
        return []
    if all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
        if not all(isinstance(text, str) for pair in history for text in pair):
            return []
        messages: list[Message] = []
        for user_text, assistant_text in history:
            messages.append({"role": "user", "content": user_text})
            messages.append({"role": "assistant", "content": assistant_text})
        return messages
    if all(map(written_role, history)):
        return checked_messages(history, f"{place}: `history`")
    return []


def full_conversation_column(row: Mapping[str, Any]) -> str | None:
    """Returns the name of the column with the whole conversation, if the row has one.

    Many data sets also have a `prompt` column, which repeats only the conversation's start.
    """
    messages = lookup(row, "messages")
    if isinstance(messages, list) and messages:
        return "messages"
    name, messages = first_of(row, CONVERSATIONS)
    if not isinstance(messages, list) or not messages or not all(map(written_role, messages)):
        return None
    column, prompt = prompt_column(row)
    if isinstance(prompt, list):
        prompt = [first_of(turn, ("content", "value"))[1] for turn in prompt if isinstance(turn, Mapping)]
    if column == name or _occurs_in(prompt, list(_leaf_texts(messages))):
        return name
    return None


def unseen_column_warnings(tasks: Iterable[Task], template: str | None, answer: str | None) -> list[str]:
    """Returns a warning for each column that seems to belong in the prompt but is left out of it.

    `template` and `answer` are the recipe's `data.prompt` and `data.answer`.
    """
    # A user who wrote a template has chosen the context columns on purpose.
    candidates = _OPENING_COLUMNS if template and fields(template) else _WATCHED_COLUMNS
    used = _columns_used_by(template) | _columns_used_by(answer)
    watched = tuple(name for name in candidates if name not in used)

    warnings = []
    first_tasks: dict[str, Task] = {}
    counts: Counter[str] = Counter()
    for number, task in enumerate(tasks):
        if number == 0 and template is not None:
            warnings += [
                f"data.prompt: {{{name}}} follows a LaTeX command, so it stays as written. "
                f"To fill in the column, write {{{{{{{name}}}}}}}"
                for name in unfilled_columns(template, task.columns)
            ]
        for name in present_columns(task.columns, watched):
            if _is_left_out(task, name, template):
                counts[name] += 1
                first_tasks.setdefault(name, task)
    for name, task in first_tasks.items():
        more = f" (and {counts[name] - 1} more)" if counts[name] > 1 else ""
        warnings.append(f"{task.place}{more}: {_warning_text(task, name, template)}")
    return warnings


def _is_left_out(task: Task, name: str, template: str | None) -> bool:
    """Returns whether the column `name` holds text that the task's prompt does not show.

    The column `chosen` counts when the prompt had to be guessed from the start of a preference pair.
    """
    row = task.columns
    column = template or prompt_column(row)[0]
    value = lookup(row, name)
    if is_blank(value) or name == column or is_blank(task.prompt):
        return False
    if name == "chosen":
        is_implicit = column is None and isinstance(value, str)
        return is_implicit and read_pair(task.place, row, chat=False, prompt=None).is_guess
    if name in EVIDENCE_COLUMNS and column is None:  # The prompt was made from the evidence.
        return False
    if name in CONVERSATIONS and full_conversation_column(row) == name:
        return False
    if name == "history" and isinstance(value, list) and (turns := _read_history(task.place, value)):
        value = [turn["content"] for turn in turns]
    elif name == "input" and column == "instruction" and template is None:
        value = as_text(value)
    return not _occurs_in(value, [message["content"].strip() for message in task.messages])


def _leaf_texts(value: Any) -> Iterator[str]:
    """Yields, as text, every value that is not blank inside nested lists and dicts."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for member in value:
            yield from _leaf_texts(member)
    elif not is_blank(value):
        yield str(value).strip()


def _occurs_in(value: Any, texts: list[str]) -> bool:
    """Returns whether all the text inside `value` can be found in `texts`."""
    joined = "\n".join(texts)
    return all(text in joined for text in set(_leaf_texts(value)).difference(texts))


def _warning_text(task: Task, name: str, template: str | None) -> str:
    column = template or prompt_column(task.columns)[0]
    if name == "chosen":
        return (
            f"nothing marks where the prompt ends, so it is taken to be the start that "
            f"`chosen` and `rejected` share: {task.messages[-1]['content']!r:.80}. "
            "If a column holds the prompt, set data.prompt"
        )
    if name in _SYSTEM_COLUMNS:
        return (
            f"the model does not see `{name}`. It is the system message only if it is text, "
            "data.chat is true, and neither data.system nor the row's messages give another"
        )
    if name == "history":
        return (
            "the model does not see `history`. It gives earlier turns only if it is a list of "
            "[user, assistant] pairs or of messages, and data.chat is true. Or put {history} in data.prompt"
        )
    if column is None or isinstance(lookup(task.columns, column), list):
        return f"the model does not see `{name}`. To show it, put it in one of the row's messages"
    return (
        f"the prompt is `{column}` alone, so the model does not see `{name}`. "
        f'To show it, set data.prompt = "{{{name}}}\\n\\n{{{column}}}"'
    )
