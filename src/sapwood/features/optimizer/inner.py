"""The training of inner models, many at a time. The agent and the baselines differ only in their rule."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any, Protocol

import numpy as np

from sapwood.features.optimizer.tasks import MAX_STEPS, Spec

_DIVERGED = 1000  # times the first loss
_LARGEST_EXPONENT = 80.0
_STACK = 64  # more rows would not fit the processor's cache

# A row of a state holds the weights, their gradient and two moments. A rule changes it in place.
WEIGHTS, GRADIENT, FIRST, SECOND = range(4)
Rule = Callable[[np.ndarray, np.ndarray, Sequence["Trajectory"]], None]


class Problem(Protocol):
    """A task and a seed, which decide the first weights and every batch."""

    family: str
    stacks: bool
    threshold: float
    start: np.ndarray

    @property
    def spec(self) -> Spec: ...

    @staticmethod
    def measure(
        problems: Sequence[Any], weights: np.ndarray, steps: Sequence[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each row's validation loss, and its gradient on that step's batch."""


def _products(state: np.ndarray) -> list[list[float]]:
    """For each row: the squares of its four vectors, and the gradient's products with the last two."""
    squares = np.einsum("bkp,bkp->bk", state, state)
    return np.concatenate(
        [squares, np.einsum("bp,bkp->bk", state[:, GRADIENT], state[:, FIRST:])], 1
    ).tolist()


def signals(
    weights: float, gradient: float, velocity: float, previous: float, along: float, again: float
) -> dict[str, float]:
    """What any training loop can tell beyond its loss, from the numbers that `_products` gives."""
    return {
        "weight_norm": math.sqrt(weights),
        "velocity_norm": math.sqrt(velocity),
        "velocity_cosine": along / (math.sqrt(gradient * velocity) + 1e-12),
        "gradient_cosine": again / (math.sqrt(gradient * previous) + 1e-12),
    }


class Trajectory:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        losses, gradients = problem.measure([problem], problem.start[None], [0])
        self.state = np.zeros((4, len(problem.start)), np.float32)
        self.state[WEIGHTS], self.state[GRADIENT] = problem.start, gradients[0]
        self.losses, (self.products,) = [float(losses[0])], _products(self.state[None])
        self.ceiling = _DIVERGED * self.losses[0]
        self.steps = 0
        self.solved = self.diverged = self.done = False

    def record(self, state: np.ndarray, loss: float, products: list[float]) -> None:
        if loss < self.ceiling and sum(products) < math.inf:
            self.state, self.products, self.solved = state, products, loss < self.problem.threshold
        else:  # what is reported stays finite
            self.diverged, loss = True, self.ceiling
        self.losses.append(loss)
        self.steps += 1
        self.done = self.solved or self.diverged or self.steps == MAX_STEPS

    @property
    def grad_norm(self) -> float:
        return math.sqrt(self.products[GRADIENT])

    def signals(self) -> dict[str, float]:
        return signals(*self.products)

    @property
    def perplexity(self) -> float | None:
        return math.exp(min(self.losses[-1], _LARGEST_EXPONENT)) if self.problem.family == "slm" else None

    def measures(self) -> dict[str, float]:
        """A trajectory that failed counts as all the steps that it could have taken."""
        losses = self.losses[1:] or self.losses
        measures = {
            "steps_to_threshold": self.steps if self.solved else MAX_STEPS,
            "success": float(self.solved),
            "diverged": float(self.diverged),
            "final_loss": losses[-1],
            "mean_last_10": fmean(losses[-10:]),
            "area_under_curve": sum(self.losses) - (self.losses[0] + self.losses[-1]) / 2,
        }
        return measures if self.perplexity is None else measures | {"perplexity": self.perplexity}


def descend(state: np.ndarray, actions: np.ndarray, trajectories: Sequence[Trajectory]) -> None:
    """The agent's rule. Its settings are the four fields of an action."""
    rate, momentum, clip, decay = actions.T[..., None]
    norms = np.sqrt(np.array([one.products[GRADIENT] for one in trajectories], np.float32))[:, None]
    shrink = np.where((clip > 0) & (norms > clip), clip / norms, 1)
    state[:, FIRST] = velocity = momentum * state[:, FIRST] + shrink * state[:, GRADIENT]
    state[:, WEIGHTS] = (1 - decay) * (state[:, WEIGHTS] - rate * velocity)
    state[:, SECOND] = state[:, GRADIENT]  # kept only to be compared with the next


def adam(state: np.ndarray, settings: np.ndarray, trajectories: Sequence[Trajectory]) -> None:
    """Its settings are the rate, the two betas, and AdamW's weight decay."""
    rate, beta1, beta2, decay = settings.T[..., None]
    counts = np.array([[one.steps + 1] for one in trajectories], np.float64)
    state[:, FIRST] = beta1 * state[:, FIRST] + (1 - beta1) * state[:, GRADIENT]
    state[:, SECOND] = beta2 * state[:, SECOND] + (1 - beta2) * np.square(state[:, GRADIENT])
    unbias1, unbias2 = ((1 - beta**counts).astype(np.float32) for beta in (beta1, beta2))
    change = state[:, FIRST] / unbias1 / (np.sqrt(state[:, SECOND] / unbias2) + 1e-8)
    state[:, WEIGHTS] = (1 - rate * decay) * state[:, WEIGHTS] - rate * change


@np.errstate(all="ignore")  # a model that overflows has diverged, which `record` sees
def advance(trajectories: Sequence[Trajectory], settings: Sequence[Sequence[float]], rule: Rule) -> None:
    """One step of each, all of one family. A row's result does not depend on what it is stacked with."""
    size = _STACK if trajectories[0].problem.stacks else 1
    for start in range(0, len(trajectories), size):
        some = trajectories[start : start + size]
        state = np.array([one.state for one in some])
        rule(state, np.array(settings[start : start + size], np.float32), some)
        losses, state[:, GRADIENT] = some[0].problem.measure(
            [one.problem for one in some], state[:, WEIGHTS], [one.steps + 1 for one in some]
        )
        for one, row, loss, products in zip(some, state, losses.tolist(), _products(state), strict=True):
            one.record(row, loss, products)


def train(
    problems: Sequence[Problem],
    rule: Rule,
    schedule: Callable[[int], Sequence[float]],
    steps: int = MAX_STEPS,
) -> list[Trajectory]:
    """Runs each to its end, with settings that depend only on the step."""
    trajectories = [Trajectory(problem) for problem in problems]
    for step in range(steps):
        if going := [one for one in trajectories if not one.done]:
            advance(going, [schedule(step)] * len(going), rule)
    return trajectories
