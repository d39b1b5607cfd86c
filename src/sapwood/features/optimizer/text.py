"""The text that language tasks read, as numbered characters."""

import random
from functools import lru_cache
from pathlib import Path

import numpy as np

from sapwood.errors import BadInput

MAX_CHARACTERS = 10_000_000
_MIN_CHARACTERS = 10_000
_MAX_ALPHABET = 128

_WORDS = [
    "the a every that one no",
    "old young tall bare green hollow crooked quiet",
    "oak birch willow alder rowan larch hazel spruce",
    "shades outgrows shelters feeds hides faces crowds follows",
    "our their some this another each",
    "river meadow path orchard valley hedge village marsh",
]


def read_text(path: str | None) -> np.ndarray:
    """Without a file, made-up sentences. A short text is repeated, and rare characters share a number."""
    try:
        return _numbered(path, Path(path).stat().st_mtime_ns if path is not None else 0)
    except (OSError, UnicodeDecodeError, TypeError) as error:
        raise BadInput(f"env_options.text: {path} cannot be read as UTF-8 text: {error}") from None


@lru_cache(maxsize=4)
def _numbered(path: str | None, _changed: int) -> np.ndarray:
    if path is None:
        draw, lists = random.Random(0).random, [words.split() for words in _WORDS]
        text = ". ".join(" ".join(one[int(draw() * len(one))] for one in lists) for _ in range(3000))
    elif not Path(path).is_file():
        raise OSError("it is not a file")
    else:
        with Path(path).open(encoding="utf-8") as file:
            text = file.read(MAX_CHARACTERS)
    codes = np.frombuffer(text.encode("utf-32-le"), np.uint32)
    counts = np.bincount(codes)
    if np.count_nonzero(counts) < 2:
        raise BadInput(f"env_options.text: {path} needs at least two different characters")
    ranks = np.argsort(np.argsort(-counts, kind="stable"))
    numbers = np.minimum(ranks, _MAX_ALPHABET - 1).astype(np.uint8)[codes]
    return np.resize(numbers, max(len(numbers), _MIN_CHARACTERS))
