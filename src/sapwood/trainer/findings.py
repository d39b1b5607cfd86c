"""What `sapwood check` reports."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "warning", "problem"]
    text: str
    shown: Sequence[tuple[str, bool]] = ()  # pieces of an episode, each with whether it is trained
