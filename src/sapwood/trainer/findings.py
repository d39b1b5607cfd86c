"""The result type of the checks that `sapwood check` runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """One line of the report of `sapwood check`. A "problem" makes the command fail."""

    level: Literal["ok", "warning", "problem"]
    text: str
    # An episode to print below the text, as pieces that each say whether their tokens are trained on.
    shown: Sequence[tuple[str, bool]] = ()
