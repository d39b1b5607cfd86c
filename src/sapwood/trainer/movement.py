"""Measures how far a stage's first updates move the policy, to warn of a learning rate that is too small."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from sapwood.episode import Episode
from sapwood.protocols import Metrics, Plan

if TYPE_CHECKING:
    from sapwood.trainer.runtime import StageRuntime

_EPISODES = 4
_UPDATES = 3
_SHORTEST_HORIZON = 100  # A short trial of a good recipe is judged as if it had this many steps.
_LEAST_MOVEMENT = 0.3  # In nats, so a change of about a third in the probability of a token.


class MovementCheck:
    """Scores a few trained episodes twice, some updates apart. That is its whole cost in a stage.

    It takes the token that moved most, and assumes that it keeps its pace. Both flatter the learning rate,
    so a warning is seldom false.
    """

    def __init__(self, runtime: "StageRuntime", start: int) -> None:
        """`start` is the step after which the stage began."""
        self._runtime, self._start = runtime, start
        self._episodes: list[Episode] = []
        self._before = np.zeros(0)
        self._lr_factors: list[float] = []  # The schedule's factor at each update since `_before` was taken.
        self._is_done = False

    def after_update(self, step: int, plan: Plan, metrics: Metrics) -> Iterator[tuple[str, str]]:
        """Yields a kind and a message, at most once, if the policy hardly moves."""
        if self._is_done or not metrics["optimizer_steps"] or not metrics["grad_norm"]:
            return
        recipe, step_in_stage = self._runtime.recipe, step - self._start
        if not self._episodes:
            if step_in_stage + _UPDATES <= recipe.steps:
                trained = [target.episode for target in plan.targets]
                trained.sort(key=lambda episode: -abs(plan.advantages.get(episode, 0.0)))
                self._episodes = trained[:_EPISODES]
                self._before = self._logprobs()
            return
        self._lr_factors.append(recipe.optimizer.lr_factor(step_in_stage, recipe.steps))
        if len(self._lr_factors) < _UPDATES:
            return
        moved = float(np.abs(self._logprobs() - self._before).max())
        self._is_done, self._episodes = True, []

        # The horizon is taken at the full rate, so that neither warm-up nor decay counts against it.
        horizon = max(recipe.steps, _SHORTEST_HORIZON)
        projected = moved * horizon / sum(self._lr_factors)
        if projected < _LEAST_MOVEMENT:
            advice = "Raise it tenfold or more"
            if recipe.lora:
                advice += "; LoRA needs a far higher rate than training all the weights does"
            yield (
                "lr_too_small",
                f"The policy hardly moves: in a few trained episodes, {_UPDATES} updates changed no token's "
                f"probability by more than {100 * math.expm1(moved):.2g}%. At that pace, {horizon} steps "
                f"would change it by {100 * math.expm1(projected):.2g}%, so optimizer.lr = "
                f"{recipe.optimizer.lr:g} is too small. {advice}.",
            )

    def _logprobs(self) -> np.ndarray:
        # In bfloat16, rounding alone would move them further than a small learning rate does.
        return np.concatenate(self._runtime.learner.logprobs(self._episodes, float32=True))
