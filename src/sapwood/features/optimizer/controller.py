"""The control policy's actor as plain arrays, for playing, and its file."""

from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path

import numpy as np
import safetensors.numpy

from sapwood.errors import BadInput
from sapwood.features.optimizer.controls import INPUTS, OUTPUTS

FILE = "controller.safetensors"
WIDTHS = (INPUTS, 64, 64, OUTPUTS)


def read_controller(folder: Path) -> dict[str, np.ndarray]:
    """From an export, or from the run folder that holds one."""
    path = folder / "model" / FILE if (folder / "model" / FILE).is_file() else folder / FILE
    try:
        weights = safetensors.numpy.load_file(path)
    except (OSError, TypeError, safetensors.SafetensorError) as error:
        raise BadInput(f"{folder}: holds no trained controller: {error}") from None
    shapes: dict[str, tuple[int, ...]] = {"log_std": (OUTPUTS,)}
    for number, (inputs, outputs) in enumerate(pairwise(WIDTHS)):
        shapes |= {f"layers.{number}.weight": (outputs, inputs), f"layers.{number}.bias": (outputs,)}
    if {name: one.shape for name, one in weights.items()} != shapes:
        raise BadInput(f"{path}: its tensors are not those of a controller")
    if not all(np.isfinite(one).all() for one in weights.values()):
        raise BadInput(f"{path}: holds weights that are not finite")
    return weights


def mean_outputs(weights: Mapping[str, np.ndarray], features: np.ndarray) -> np.ndarray:
    """Each row is multiplied by itself, so that its rounding does not depend on the batch."""
    x = features[:, None]
    for number in range(len(WIDTHS) - 1):
        x = (np.tanh(x) if number else x) @ weights[f"layers.{number}.weight"].T
        x += weights[f"layers.{number}.bias"]
    return x[:, 0]
