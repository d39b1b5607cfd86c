"""Plays the control policy's side of an episode of the optimizer environment."""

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
    """Yields the standard normal noise for each action of an episode. It is drawn in blocks, for speed."""
    generator = np.random.default_rng(seed)
    while True:
        yield from generator.standard_normal((64, OUTPUTS), np.float32)


def _features(controls: Controls, observation: Mapping[str, Any]) -> np.ndarray:
    features = controls.read(observation["loss"], observation["grad_norm"], observation["metadata"])
    return np.array(features, np.float32)


class ControlActor:
    """Turns each observation into the controller's features, and its outputs into an action."""

    def __init__(self, ask: Ask, noise: Iterator[np.ndarray]) -> None:
        self._ask = ask
        self._noise = noise
        self._controls = Controls()

    async def act(self, observation: Mapping[str, Any]) -> tuple[Turn, None]:
        features = _features(self._controls, observation)
        sample: ControlAction = await self._ask(ControlRequest(features, next(self._noise)))
        action = self._controls.act(sample.outputs.tolist()[0])
        payload = {"features": features}
        return Turn(observation, action, sample.outputs, sample.logprobs, sample.versions, payload), None

    def look(self, observation: Mapping[str, Any]) -> np.ndarray:
        """Returns an observation's features for the critic, without adding it to the history."""
        return _features(copy(self._controls), observation)


class ControlActorFactory:
    """Makes an actor for each episode. A greedy actor adds no noise, so it takes the mean action."""

    max_turn_tokens = 1

    def new(
        self, task: Task, options: ConversationOptions, ask: Ask, seed: int, greedy: bool
    ) -> ControlActor:
        noise = repeat(np.zeros(OUTPUTS, np.float32)) if greedy else _noise(seed)
        return ControlActor(ask, noise)
