"""Columns that belong in the prompt: `system` and `history` are put there, and the rest are warned of."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from sapwood.data.columns import CONVERSATIONS, first_of, fold, is_blank, lookup, present, prompt_column
from sapwood.data.evidence import COLUMNS
from sapwood.data.messages import speaker
from sapwood.data.preferences import read_pair
from sapwood.data.prompts import checked_messages
from sapwood.data.templates import as_text, fields, unfilled
from sapwood.episode import Message, Task

_SYSTEMS = ("system", "system_prompt", "system_message")
_OPENINGS = (*_SYSTEMS, "history")
# Columns without which a question usually cannot be answered.
_CONTEXTS = (
    *("context", "contexts", "passage", "passages", "paragraph", "paragraphs", "document", "documents"),
    *("article", "story", "table", "instruction", "input", "choices", "options", "chat_history"),
    "starter_code",
    *CONVERSATIONS,
    *COLUMNS,
)
_WATCHED = (*_OPENINGS, *_CONTEXTS, "chosen")


def opening(
    place: str, prompt: str | list[Message], row: Mapping[str, Any], template: str | None
) -> tuple[str | None, list[Message]]:
    """The system message and the earlier turns that the row's columns add to its prompt."""
    if not (names := present(row, _OPENINGS)):
        return None, []
    given = {name: lookup(row, name) for name in names if name not in _used_by(template)}
    systems = [
        one for name, one in given.items() if name in _SYSTEMS and isinstance(one, str) and one.strip()
    ]
    history, turns = _history(place, given.get("history")), prompt if isinstance(prompt, list) else []
    if history and history[0]["role"] == "system":
        systems.append(history.pop(0)["content"])
    if turns and turns[0]["role"] in ("system", "developer"):
        systems, turns = [], turns[1:]
    is_repeated = turns[: len(history)] == history
    return next(iter(systems), None), [] if is_repeated else history


def _used_by(template: str | None) -> set[str]:
    paths = [] if template is None else fields(template) or [template]
    return {fold(path.partition(".")[0].partition("[")[0]) for path in paths}


def _history(place: str, history: Any) -> list[Message]:
    """A column of that name that holds no turns, such as a patient's history, gives none."""
    if not isinstance(history, list | tuple):
        return []
    if all(isinstance(one, list | tuple) and len(one) == 2 for one in history):
        if not all(isinstance(text, str) for one in history for text in one):
            return []
        roles = ("user", "assistant")
        return [{"role": roles[side], "content": one[side]} for one in history for side in (0, 1)]
    return checked_messages(history, f"{place}: `history`") if all(map(speaker, history)) else []


def fuller_conversation(row: Mapping[str, Any]) -> str | None:
    """The column with the whole conversation, of which a prompt beside it is only the start."""
    if isinstance(listed := lookup(row, "messages"), list) and listed:
        return "messages"
    name, listed = first_of(row, CONVERSATIONS)
    if not isinstance(listed, list) or not listed or not all(map(speaker, listed)):
        return None
    column, prompt = prompt_column(row)
    if isinstance(prompt, list):
        prompt = [first_of(one, ("content", "value"))[1] for one in prompt if isinstance(one, Mapping)]
    return name if column == name or _is_shown(prompt, list(_texts(listed))) else None


def unseen(tasks: Iterable[Task], template: str | None, answer: str | None) -> list[str]:
    """One warning for each column that some prompt leaves out, with the first such row."""
    first: dict[str, Task] = {}
    counts: Counter[str] = Counter()
    warnings = []
    # A template is the user's own choice of columns.
    names = _OPENINGS if template and fields(template) else _WATCHED
    watched = tuple(name for name in names if name not in _used_by(template) | _used_by(answer))
    for number, task in enumerate(tasks):
        if number == 0 and template is not None:
            warnings += [
                f"data.prompt: {{{name}}} follows a LaTeX command, so it stays as written. "
                f"To fill in the column, write {{{{{{{name}}}}}}}"
                for name in unfilled(template, task.columns)
            ]
        for name in present(task.columns, watched):
            if _is_left_out(task, name, template):
                counts[name] += 1
                first.setdefault(name, task)
    for name, task in first.items():
        more = f" (and {counts[name] - 1} more)" if counts[name] > 1 else ""
        warnings.append(f"{task.place}{more}: {_problem(task, name, template)}")
    return warnings


def _is_left_out(task: Task, name: str, template: str | None) -> bool:
    row, column = task.columns, template or prompt_column(task.columns)[0]
    if is_blank(value := lookup(row, name)) or name == column or is_blank(task.prompt):
        return False
    if name == "chosen":
        is_implicit = column is None and isinstance(value, str)
        return is_implicit and read_pair(task.place, row, False, None).is_guess
    if (name in COLUMNS and column is None) or (name in CONVERSATIONS and fuller_conversation(row) == name):
        return False
    if name == "history" and isinstance(value, list) and (turns := _history(task.place, value)):
        value = [turn["content"] for turn in turns]
    elif name == "input" and column == "instruction" and template is None:
        value = as_text(value)
    return not _is_shown(value, [message["content"].strip() for message in task.messages])


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list | tuple):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _texts(member)
    elif not is_blank(value):
        yield str(value).strip()


def _is_shown(value: Any, said: list[str]) -> bool:
    whole = "\n".join(said)
    return all(text in whole for text in set(_texts(value)).difference(said))


def _problem(task: Task, name: str, template: str | None) -> str:
    column = template or prompt_column(task.columns)[0]
    if name == "chosen":
        return (
            f"nothing marks where the prompt ends, so it is taken to be the start that "
            f"`chosen` and `rejected` share: {task.messages[-1]['content']!r:.80}. "
            "If a column holds the prompt, set data.prompt"
        )
    if name in _SYSTEMS:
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
