"""The two ways in which a reward gives no number: it failed, or it does not apply."""

import traceback
from dataclasses import dataclass
from pathlib import Path

from sapwood.rewards.base import Verdict
from sapwood.utils.text import redact


@dataclass(frozen=True)
class Abstention(Verdict):
    """The reward has nothing to say about this row."""

    value: None = None


@dataclass(frozen=True)
class FailedVerdict(Verdict):
    trace: str = ""

    @classmethod
    def of(cls, error: BaseException) -> "FailedVerdict":
        frames = traceback.extract_tb(error.__traceback__)
        place = f" ({Path(frames[-1].filename).name} line {frames[-1].lineno})" if frames else ""
        note = f"{type(error).__name__}: {redact(str(error)):.300}{place}"
        return cls(None, note=note, trace=redact("".join(traceback.format_exception(error))))
