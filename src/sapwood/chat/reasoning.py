"""Separates a reply's reasoning from its answer, by the marks that model families put around reasoning."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

# Templates and data sets keep a message's reasoning under one of these keys.
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


@dataclass(frozen=True)
class Marks:
    """The text with which a family of models opens and closes its reasoning."""

    open: str
    close: str
    answer: str = ""  # This opens the answer in families, such as gpt-oss, that write a reply as channels.

    def prefill(self, prompt: str) -> str:
        """Returns the marks that the template put at the end of a prompt, such as "<think>", or else ""."""
        # With channels, the closing mark is also how every reply begins, so in a prompt it closes nothing.
        last_to_first = [self.open] if self.answer else [self.close, self.open]
        rest = prompt
        for mark in last_to_first:
            if rest.rstrip().endswith(mark):
                rest = rest.rstrip().removesuffix(mark)
        return prompt[len(rest) :]

    def opened_by(self, prompt: str) -> bool:
        """Returns whether the prompt ends with the opening mark, so that the reply starts as reasoning."""
        return prompt.rstrip().endswith(self.open)


THINK = Marks("<think>", "</think>")
# These are listed because some of their templates never render reasoning, so rendering would not show them.
KNOWN_MARKS = (
    Marks("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"),
    Marks("<|channel>thought", "<channel|>"),
    Marks("[THINK]", "[/THINK]"),
    Marks("<|START_THINKING|>", "<|END_THINKING|>"),
    Marks("<seed:think>", "</seed:think>"),
    THINK,
)


def after_reasoning(reply: str, marks: Marks = THINK) -> str:
    """Returns the text that follows the reasoning, or "" if the reply ends inside its reasoning."""
    rest = reply.rpartition(marks.close)[2]
    return "" if marks.open in rest else rest


def answer_of(message: Mapping[str, Any]) -> str:
    """Returns the text of an assistant's message without its reasoning.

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
    """Returns the reasoning that a message keeps in a field apart from its content, or "" if it has none."""
    for key in REASONING_FIELDS:
        text = message.get(key)
        if isinstance(text, str) and text:
            return text
    return ""


def has_stop_string(reply: str, strings: Sequence[str], marks: Marks, opened: bool) -> bool:
    """Returns whether a partly sampled reply holds one of the stop strings outside its reasoning.

    A stop string that includes the closing mark counts anywhere. `opened` says that the prompt has already
    opened the reasoning.
    """
    _, closed, after_close = reply.rpartition(marks.close)
    if opened and not closed:
        return False
    answer = after_close.lstrip() if closed else after_close
    outside_reasoning = answer.partition(marks.open)[0]
    for string in strings:
        closes_open_call = string.startswith("</") and string.replace("</", "<", 1) in outside_reasoning
        if marks.close in string:
            searched = reply
        elif closes_open_call:  # A tool call in tags may hold the opening mark as plain text.
            searched = after_close
        else:
            searched = outside_reasoning
        if string in searched:
            return True
    return False
