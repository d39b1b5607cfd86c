"""Helpers for the public classes that generate from a trained policy outside a run."""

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
    """Returns the `model` folder of a run, or the folder itself if it has none and so is an export."""
    return Path(folder, "model") if Path(folder, "model").is_dir() else Path(folder)


def draw_seed(seed: int | None) -> int:
    """Returns a seed for one request. It is derived from `seed`, or is random if that is None."""
    return int(np.random.default_rng(seed).integers(2**32))


def complete(engine: Any, request: Request, decode: Callable[[list[int]], str]) -> Generation:
    """Runs the engine on one request until it has finished, and returns the generation."""
    if not request.temperature >= 0:
        raise BadInput(f"temperature: must not be negative (got {request.temperature})")
    sequence = SequenceState(request, decode)
    engine.waiting.append(sequence)
    while engine.busy:
        engine.step(0)
    return sequence.reply()
