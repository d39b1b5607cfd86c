"""The two verdicts that carry no number: the reward failed, or it does not apply."""

import traceback
from dataclasses import dataclass
from pathlib import Path

from sapwood.rewards.base import Verdict
from sapwood.utils.text import redact


@dataclass(frozen=True)
class Abstention(Verdict):
    """The reward does not apply to this episode, which a function says by returning None."""

    value: None = None


@dataclass(frozen=True)
class FailedVerdict(Verdict):
    """The reward raised, timed out or returned something unusable. `trace` is its traceback, if any."""

    trace: str = ""

    @classmethod
    def of(cls, error: BaseException) -> "FailedVerdict":
        """Returns the verdict for an exception, with its message and place as the note and no URL secrets."""
        frames = traceback.extract_tb(error.__traceback__)
        place = f" ({Path(frames[-1].filename).name} line {frames[-1].lineno})" if frames else ""
        note = f"{type(error).__name__}: {redact(str(error)):.300}{place}"
        return cls(None, note=note, trace=redact("".join(traceback.format_exception(error))))
