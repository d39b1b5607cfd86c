"""Finds the prompt in two texts that begin alike, such as the transcripts of Anthropic's hh-rlhf."""

import os
import re
from typing import NamedTuple

from sapwood.episode import Message

_OPENING = re.compile(r"\s*(Human|User|System):")
_TURN_AFTER_BLANK_LINE = re.compile(r"(?:\A|\n\n)(Human|User|System|Assistant):")
_TURN_ON_NEW_LINE = re.compile(r"(?:\A|\n)(Human|User|System|Assistant):")
# Each pattern matches everything up to the last marker that opens a reply. The most reliable come first,
# because a reply may itself say "Answer:".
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
    """The prompt that two texts share."""

    text: str
    is_marked: bool  # This is false if no marker says where the reply begins, so that the cut is a guess.


def is_transcript(text: str) -> bool:
    """Returns whether the text is a conversation of the form "Human: ... Assistant: ..."."""
    return bool(_OPENING.match(text)) and "\nAssistant:" in text


def transcript_messages(transcript: str) -> list[Message]:
    """Splits a "Human: ... Assistant: ..." transcript into messages."""
    turn_start = _TURN_AFTER_BLANK_LINE if "\n\nAssistant:" in transcript else _TURN_ON_NEW_LINE
    _, *pieces = turn_start.split(transcript.lstrip())
    return [
        {"role": "user" if name == "Human" else name.lower(), "content": text.strip()}
        for name, text in zip(pieces[::2], pieces[1::2], strict=True)
    ]


def common_start(chosen: str, rejected: str) -> CommonStart:
    """Returns the prompt that two texts share.

    The prompt ends where the first reply that differs begins. If nothing marks the replies, it ends after
    the last whole line that the texts share, or else after the last whole word.
    """
    shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 (these are not paths)
    for pattern in _UP_TO_REPLY:
        if match := pattern.match(shared):
            return CommonStart(match[0], is_marked=True)
    # The prompt must stop short of the shorter text's end, so that each side keeps a word as its reply.
    shorter_length = min(len(chosen.rstrip()), len(rejected.rstrip()))
    shared = shared[: max(0, shorter_length - 1)]
    end = shared.rfind("\n")
    if not shared[: end + 1].strip():
        end = max(map(shared.rfind, _WORD_ENDS))
    start = shared[: end + 1].rstrip(" ")  # Tokenizers join a space to the word after it.
    return CommonStart(start if start.strip() else "", is_marked=False)
