"""Finds the prompt in two texts that begin alike, such as the transcripts of Anthropic's hh-rlhf."""

import os
import re
from typing import NamedTuple

from sapwood.episode import Message

_OPENING = re.compile(r"\s*(Human|User|System):")
_TURNS = [re.compile(rf"(?:\A|{gap})(Human|User|System|Assistant):") for gap in ("\n\n", "\n")]
# All up to the last mark that opens a reply. The surest come first, since a reply may itself say "Answer:".
_UP_TO_REPLY = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        r".*(?:<\|im_start\|>assistant\n|<\|assistant\|>\n?|assistant<\|end_header_id\|>\n\n|\[/INST\])",
        r".*\n\nAssistant:",
        r".*(?:\bAssistant|\bASSISTANT|### Response):",
        r".*\n(?:Response|Answer|AI):",
        r"\s*Q:.*\sA:",
    )
]
_WORD_ENDS = " \t。，！？："  # noqa: RUF001 (Chinese and Japanese put no spaces between words)


class CommonStart(NamedTuple):
    text: str
    is_marked: bool  # or else nothing says where the reply begins, and this is a guess


def is_transcript(text: str) -> bool:
    return bool(_OPENING.match(text)) and "\nAssistant:" in text


def as_messages(transcript: str) -> list[Message]:
    turns = _TURNS[0] if "\n\nAssistant:" in transcript else _TURNS[1]
    _, *pieces = turns.split(transcript.lstrip())
    return [
        {"role": "user" if name == "Human" else name.lower(), "content": text.strip()}
        for name, text in zip(pieces[::2], pieces[1::2], strict=True)
    ]


def common_start(chosen: str, rejected: str) -> CommonStart:
    """It ends where the first reply that differs begins, or else with a whole line, or a whole word."""
    shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 (these are no paths)
    for pattern in _UP_TO_REPLY:
        if found := pattern.match(shared):
            return CommonStart(found[0], True)
    shared = shared[: max(0, min(len(chosen.rstrip()), len(rejected.rstrip())) - 1)]  # each side keeps a word
    end = shared.rfind("\n")
    if not shared[: end + 1].strip():
        end = max(map(shared.rfind, _WORD_ENDS))
    start = shared[: end + 1].rstrip(" ")  # tokenizers join a space to the word after it
    return CommonStart(start if start.strip() else "", False)
