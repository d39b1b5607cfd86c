"""Helpers for the rewards that compare a completion with a reference answer."""

from sapwood.episode import Task
from sapwood.errors import BadInput


def tagged_answer(text: str) -> str | None:
    """Returns the content of the last closed <answer> tag, or None if there is none."""
    _, opened, content = text.rpartition("</answer>")[0].rpartition("<answer>")
    return content.strip() if opened else None


def missing_answer_error(task: Task, reward: str) -> BadInput:
    """Returns the error for a row that lacks the reference answer that `reward` needs."""
    return BadInput(
        f"{task.place}: the reward `{reward}` needs an answer, and this row has none. "
        f"data.answer names the column; the row has: {', '.join(map(str, task.columns)):.200}"
    )
