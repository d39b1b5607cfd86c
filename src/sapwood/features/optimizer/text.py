"""Reads the text that the language tasks train on, and encodes it as character ids."""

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
    """Returns the character ids of a text file, or of made-up sentences if there is no path.

    A short text is repeated, and the rarest characters share one id.
    """
    try:
        return _encode_text(path, Path(path).stat().st_mtime_ns if path is not None else 0)
    except (OSError, UnicodeDecodeError, TypeError) as error:
        raise BadInput(f"env_options.text: {path} cannot be read as UTF-8 text: {error}") from None


def _made_up_text() -> str:
    """Returns the same 3000 sentences every time, each with one word from every line of `_WORDS`."""
    draw = random.Random(0).random
    word_lists = [words.split() for words in _WORDS]
    sentences = [" ".join(words[int(draw() * len(words))] for words in word_lists) for _ in range(3000)]
    return ". ".join(sentences)


@lru_cache(maxsize=4)
def _encode_text(path: str | None, _modified_time: int) -> np.ndarray:
    """Numbers the text's characters by frequency. `_modified_time` only keeps the cache from going stale."""
    if path is None:
        text = _made_up_text()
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
    ids = np.minimum(ranks, _MAX_ALPHABET - 1).astype(np.uint8)[codes]
    return np.resize(ids, max(len(ids), _MIN_CHARACTERS))
