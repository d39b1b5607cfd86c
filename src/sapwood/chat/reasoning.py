"""How a model marks its reasoning, and which part of a reply is its answer."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

# The names under which templates and data sets keep a message's reasoning.
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


@dataclass(frozen=True)
class Marks:
    """The text with which a family of models opens and closes its reasoning."""

    open: str
    close: str
    answer: str = ""  # opens the answer, in families that write a reply as several channels

    def prefill(self, prompt: str) -> str:
        """The marks with which a prompt ends, where the template begins the reply for the model."""
        rest = prompt
        # Between channels stands the same text that begins every reply, so it closes nothing there.
        for mark in [self.open] if self.answer else [self.close, self.open]:
            if rest.rstrip().endswith(mark):
                rest = rest.rstrip().removesuffix(mark)
        return prompt[len(rest) :]

    def opened_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.open)


THINK = Marks("<think>", "</think>")
# Some of these families' templates never write reasoning, so the marks cannot be learned from them.
KNOWN_MARKS = (
    Marks("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"),
    Marks("<|channel>thought", "<channel|>"),
    Marks("[THINK]", "[/THINK]"),
    Marks("<|START_THINKING|>", "<|END_THINKING|>"),
    Marks("<seed:think>", "</seed:think>"),
    THINK,
)


def after_reasoning(reply: str, marks: Marks = THINK) -> str:
    """The text that follows the reasoning. A reply that ends inside its reasoning has none."""
    rest = reply.rpartition(marks.close)[2]
    return "" if marks.open in rest else rest


def answer_of(message: Mapping[str, Any]) -> str:
    """An assistant's message without its reasoning.

    A sampled message has an `answer` wherever that differs from its content. A message from a file was read
    by no template, so the marks of every known family count in it.
    """
    if isinstance(answer := message.get("answer"), str):
        return answer
    text = message.get("content") or ""
    for marks in KNOWN_MARKS:
        if marks.answer and marks.answer in text:
            text = re.split(r"<\|\w+\|>", text.rpartition(marks.answer)[2])[0]
        text = after_reasoning(text, marks)
    return text


def reasoning_of(message: Mapping[str, Any]) -> str:
    """The reasoning that a message keeps apart from its content."""
    return next((text for key in REASONING_FIELDS if isinstance(text := message.get(key), str) and text), "")


def has_stop_string(reply: str, strings: Sequence[str], marks: Marks, opened: bool) -> bool:
    """A stop string inside reasoning does nothing, unless it is the mark that closes the reasoning."""
    _, closed, rest = reply.rpartition(marks.close)
    if opened and not closed:
        return False
    outside = (rest.lstrip() if closed else rest).partition(marks.open)[0]
    for string in strings:
        # A call in tags may hold the marks of reasoning as text.
        in_call = string.startswith("</") and string.replace("</", "<", 1) in outside
        if string in (reply if marks.close in string else rest if in_call else outside):
            return True
    return False
