"""Marks up a reply for the episode records, to show where a distillation's teacher disagreed with it."""

from collections.abc import Callable
from itertools import groupby

import numpy as np

from sapwood.episode import Episode

_LEAST_SHOWN_KL = 0.1

# A text, or where the teacher disagreed: a token's text, the KL divergence there, and the teacher's choice.
Piece = str | tuple[str, float, str]


def mark_replies(
    episode: Episode, kl: np.ndarray, choices: np.ndarray, decode: Callable[[list[int]], str]
) -> list[list[Piece]]:
    """Returns the pieces of each turn's reply. `kl` and `choices` have an entry for each action token."""
    by_turn, start = [], 0
    for turn in episode.turns:
        end = start + len(turn.decisions)
        columns = (turn.decisions.tolist(), kl[start:end].tolist(), choices[start:end].tolist())
        pieces: list[Piece] = []
        for disagrees, run in groupby(zip(*columns, strict=True), lambda row: row[1] >= _LEAST_SHOWN_KL):
            if disagrees:
                pieces += [(decode([token]), round(gap, 3), decode([int(best)])) for token, gap, best in run]
            else:
                pieces.append(decode([token for token, _, _ in run]))
        by_turn.append(pieces)
        start = end
    return by_turn
