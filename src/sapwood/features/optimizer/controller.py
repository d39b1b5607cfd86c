"""Reads and runs a trained controller in numpy. A controller is the small network that sets the optimizer."""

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
    """Returns the controller's checked weights by name, from an export or a run folder that holds one."""
    path = folder / "model" / FILE
    if not path.is_file():
        path = folder / FILE
    try:
        weights = safetensors.numpy.load_file(path)
    except (OSError, TypeError, safetensors.SafetensorError) as error:
        raise BadInput(f"{folder}: holds no trained controller: {error}") from None
    shapes: dict[str, tuple[int, ...]] = {"log_std": (OUTPUTS,)}
    for number, (inputs, outputs) in enumerate(pairwise(WIDTHS)):
        shapes |= {f"layers.{number}.weight": (outputs, inputs), f"layers.{number}.bias": (outputs,)}
    if {name: weight.shape for name, weight in weights.items()} != shapes:
        raise BadInput(f"{path}: its tensors are not those of a controller")
    if not all(np.isfinite(weight).all() for weight in weights.values()):
        raise BadInput(f"{path}: holds weights that are not finite")
    return weights


def mean_outputs(weights: Mapping[str, np.ndarray], features: np.ndarray) -> np.ndarray:
    """Returns the mean of the controller's action distribution for each row of features.

    Each row is multiplied separately, so that its rounding does not depend on the batch.
    """
    x = features[:, None]
    for number in range(len(WIDTHS) - 1):
        if number > 0:
            x = np.tanh(x)
        x = x @ weights[f"layers.{number}.weight"].T
        x += weights[f"layers.{number}.bias"]
    return x[:, 0]
