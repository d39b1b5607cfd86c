"""The control policy's sampler. A batch takes microseconds, so it is answered on the event loop."""

import asyncio
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sapwood.features.optimizer.controller import mean_outputs


class ControlRequest(NamedTuple):
    features: np.ndarray
    noise: np.ndarray  # standard normal, or zeros for the likeliest action


class ControlAction(NamedTuple):
    outputs: np.ndarray
    logprobs: np.ndarray
    versions: np.ndarray


class ControlSampler:
    def __init__(self, weights: Mapping[str, Any], temperature: float) -> None:
        self.forward_passes, self._temperature = 0, temperature
        self._loaded: tuple[dict[str, np.ndarray], np.ndarray] = ({}, np.zeros(1))
        self.load(weights, 0)

    def submit(
        self, requests: Sequence[ControlRequest], fresh: bool = False
    ) -> list["asyncio.Future[ControlAction]"]:
        if not requests:
            return []
        weights, versions = self._loaded
        features, noise = map(np.array, zip(*requests, strict=True))
        std = self._temperature * np.exp(weights["log_std"])
        outputs = mean_outputs(weights, features) + std * noise
        logprobs = -(np.square(noise) / 2 + np.log(std * math.sqrt(2 * math.pi))).sum(1, keepdims=True)
        self.forward_passes += 1
        loop = asyncio.get_running_loop()
        futures = [loop.create_future() for _ in requests]
        for future, row, logprob in zip(futures, outputs[:, None], logprobs, strict=True):
            future.set_result(ControlAction(row, logprob, versions))
        return futures

    def load(self, weights: Mapping[str, Any], version: int) -> None:
        """Copies them, and swaps them in whole, since sampling may be running ahead of the update."""
        copies = {name.removeprefix("model."): one.detach().numpy().copy() for name, one in weights.items()}
        self._loaded = (self._loaded[0] | copies, np.array([version]))

    def close(self) -> None:
        pass
