"""What the classes that generate from a trained policy share."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from sapwood.engines.base import Generation, Request
from sapwood.engines.decoding import SequenceState
from sapwood.errors import BadInput

Location = str | os.PathLike[str]


def find_export(folder: Location) -> Path:
    """In a run, or the folder itself."""
    return Path(folder, "model") if Path(folder, "model").is_dir() else Path(folder)


def draw_seed(seed: int | None) -> int:
    return int(np.random.default_rng(seed).integers(2**32))


def complete(engine: Any, request: Request, decode: Callable[[list[int]], str]) -> Generation:
    if not request.temperature >= 0:
        raise BadInput(f"temperature: must not be negative (got {request.temperature})")
    engine.waiting.append(draft := SequenceState(request, decode))
    while engine.busy:
        engine.step(0)
    return draft.reply()
