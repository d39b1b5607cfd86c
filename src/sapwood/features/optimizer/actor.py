"""The control policy's side of an episode."""

from collections.abc import Iterator, Mapping
from copy import copy
from itertools import repeat
from typing import Any

import numpy as np

from sapwood.episode import Task, Turn
from sapwood.features.optimizer.controls import OUTPUTS, Controls
from sapwood.features.optimizer.sampler import ControlAction, ControlRequest
from sapwood.rollout.actor import Ask, ConversationOptions


def _noise(seed: int) -> Iterator[np.ndarray]:
    generator = np.random.default_rng(seed)
    while True:
        yield from generator.standard_normal((64, OUTPUTS), np.float32)


def _features(controls: Controls, observation: Mapping[str, Any]) -> np.ndarray:
    return np.array(
        controls.read(observation["loss"], observation["grad_norm"], observation["metadata"]), np.float32
    )


class ControlActor:
    def __init__(self, ask: Ask, noise: Iterator[np.ndarray]) -> None:
        self._ask, self._noise, self._controls = ask, noise, Controls()

    async def act(self, observation: Mapping[str, Any]) -> tuple[Turn, None]:
        features = _features(self._controls, observation)
        choice: ControlAction = await self._ask(ControlRequest(features, next(self._noise)))
        action = self._controls.act(choice.outputs.tolist()[0])
        return Turn(observation, action, *choice, {"features": features}), None

    def look(self, observation: Mapping[str, Any]) -> np.ndarray:
        return _features(copy(self._controls), observation)


class ControlActorFactory:
    decisions_per_turn = 1

    def new(
        self, task: Task, options: ConversationOptions, ask: Ask, seed: int, greedy: bool
    ) -> ControlActor:
        return ControlActor(ask, repeat(np.zeros(OUTPUTS, np.float32)) if greedy else _noise(seed))
