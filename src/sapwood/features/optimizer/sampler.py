"""Samples the control policy's actions. A batch takes microseconds, so it runs on the event loop."""

import asyncio
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sapwood.features.optimizer.controller import mean_outputs


@dataclass(frozen=True, slots=True)
class ControlRequest:
    """Asks for one action. It brings its own noise, so batching does not affect the random draws."""

    features: np.ndarray
    noise: np.ndarray  # This is standard normal, or zeros to get the mean action.
    temperature: float | None = None  # None is the sampler's own.


class ControlAction(NamedTuple):
    """The controller's sampled outputs, their log-probability, and the version of the weights."""

    outputs: np.ndarray
    logprobs: np.ndarray
    versions: np.ndarray


class ControlSampler:
    """Samples from a Gaussian around the controller's outputs, using a NumPy copy of its weights."""

    def __init__(self, weights: Mapping[str, Any], temperature: float) -> None:
        self.forward_passes = 0
        self._temperature = temperature
        self._loaded: tuple[dict[str, np.ndarray], np.ndarray] = ({}, np.zeros(1))
        self.load(weights, 0)

    def submit(
        self, requests: Sequence[ControlRequest], fresh: bool = False
    ) -> list["asyncio.Future[ControlAction]"]:
        """Samples an action for each request in one forward pass. The futures are already done."""
        if not requests:
            return []
        weights, versions = self._loaded
        features = np.array([request.features for request in requests])
        noise = np.array([request.noise for request in requests])
        temperatures = [[request.temperature or self._temperature] for request in requests]
        std = np.array(temperatures, np.float32) * np.exp(weights["log_std"])
        outputs = mean_outputs(weights, features) + std * noise
        logprobs = -(np.square(noise) / 2 + np.log(std * math.sqrt(2 * math.pi))).sum(1, keepdims=True)
        self.forward_passes += 1
        loop = asyncio.get_running_loop()
        futures = [loop.create_future() for _ in requests]
        for future, row, logprob in zip(futures, outputs[:, None], logprobs, strict=True):
            future.set_result(ControlAction(row, logprob, versions))
        return futures

    def load(self, weights: Mapping[str, Any], version: int) -> None:
        """Copies the weights, and swaps them in all at once, because sampling may run during an update."""
        copies = {
            name.removeprefix("model."): weight.detach().numpy().copy() for name, weight in weights.items()
        }
        previous_weights, _ = self._loaded
        self._loaded = (previous_weights | copies, np.array([version]))

    def close(self) -> None:
        pass
