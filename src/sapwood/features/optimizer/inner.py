"""Trains the inner models, which are the small models that the agent learns to optimize, many at a time.

The agent and the baselines run the same loop, and differ only in their update rule.
"""

import math
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any, NamedTuple, Protocol

import numpy as np

from sapwood.features.optimizer.tasks import MAX_STEPS, Spec

_DIVERGED = 1000  # A loss this many times the first one counts as divergence.
_LARGEST_EXPONENT = 80.0
_STACK = 64  # More models at once would not fit the processor's cache.

# A model's state has four rows: its weights, their gradient, and two that belong to the update rule.
WEIGHTS, GRADIENT, FIRST, SECOND = range(4)
# An update rule takes a stack of states, a row of settings for each, and their trajectories. It changes the
# states in place.
Rule = Callable[[np.ndarray, np.ndarray, Sequence["Trajectory"]], None]


class Problem(Protocol):
    """An inner model to train. A task and a seed decide its initial weights and every batch."""

    family: str
    stacks: bool  # Whether `measure` can take several problems at once.
    threshold: float  # The validation loss below which the problem is solved.
    start: np.ndarray  # The initial weights, flattened.

    @property
    def spec(self) -> Spec: ...

    @staticmethod
    def measure(
        problems: Sequence[Any], weights: np.ndarray, steps: Sequence[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns each problem's validation loss at its row of `weights`, and its gradient at its step."""


class DotProducts(NamedTuple):
    """The dot products among a model's weights, gradient, velocity and previous gradient."""

    weights_squared: float
    gradient_squared: float
    velocity_squared: float
    previous_squared: float
    gradient_velocity: float
    gradient_previous: float

    def signals(self) -> dict[str, float]:
        """Returns the norms and cosines that the controller sees, which any training loop can measure."""
        velocity_scale = math.sqrt(self.gradient_squared * self.velocity_squared) + 1e-12
        previous_scale = math.sqrt(self.gradient_squared * self.previous_squared) + 1e-12
        return {
            "weight_norm": math.sqrt(self.weights_squared),
            "velocity_norm": math.sqrt(self.velocity_squared),
            "velocity_cosine": self.gradient_velocity / velocity_scale,
            "gradient_cosine": self.gradient_previous / previous_scale,
        }


def _products(states: np.ndarray) -> list[DotProducts]:
    """Returns the dot products of each state in a stack."""
    squares = np.einsum("bkp,bkp->bk", states, states)
    with_gradient = np.einsum("bp,bkp->bk", states[:, GRADIENT], states[:, FIRST:])
    return [DotProducts(*row) for row in np.concatenate([squares, with_gradient], 1).tolist()]


class Trajectory:
    """One training run of an inner model, with its current state and its validation losses so far."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        losses, gradients = problem.measure([problem], problem.start[None], [0])
        self.state = np.zeros((4, len(problem.start)), np.float32)
        self.state[WEIGHTS] = problem.start
        self.state[GRADIENT] = gradients[0]
        self.losses = [float(losses[0])]
        self.products = _products(self.state[None])[0]
        self.ceiling = _DIVERGED * self.losses[0]
        self.steps = 0
        self.solved = self.diverged = self.done = False

    def record(self, state: np.ndarray, loss: float, products: DotProducts) -> None:
        """Records a step's result, and whether the run has now been solved, diverged or run out of steps."""
        if loss < self.ceiling and sum(products) < math.inf:
            self.state = state
            self.products = products
            self.solved = loss < self.problem.threshold
        else:  # The last good state is kept, so that everything reported stays finite.
            self.diverged = True
            loss = self.ceiling
        self.losses.append(loss)
        self.steps += 1
        self.done = self.solved or self.diverged or self.steps == MAX_STEPS

    @property
    def grad_norm(self) -> float:
        return math.sqrt(self.products.gradient_squared)

    def signals(self) -> dict[str, float]:
        return self.products.signals()

    @property
    def perplexity(self) -> float | None:
        """The perplexity on the validation batch, or None if the task is not a language task."""
        return math.exp(min(self.losses[-1], _LARGEST_EXPONENT)) if self.problem.family == "slm" else None

    def measures(self) -> dict[str, float]:
        """Returns the run's summary metrics. A run that was not solved counts as having taken every step."""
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
    """Applies the agent's update rule, which is SGD with momentum, gradient clipping and weight decay.

    Each row of `actions` holds the learning rate, the momentum, the clipping threshold and the decay.
    """
    learning_rate, momentum, clip, decay = actions.T[..., None]
    squared_norms = [trajectory.products.gradient_squared for trajectory in trajectories]
    norms = np.sqrt(np.array(squared_norms, np.float32))[:, None]
    clip_factor = np.where((clip > 0) & (norms > clip), clip / norms, 1)
    velocity = momentum * state[:, FIRST] + clip_factor * state[:, GRADIENT]
    state[:, FIRST] = velocity
    state[:, WEIGHTS] = (1 - decay) * (state[:, WEIGHTS] - learning_rate * velocity)
    state[:, SECOND] = state[:, GRADIENT]  # The gradient is kept only to be compared with the next one.


def adam(state: np.ndarray, settings: np.ndarray, trajectories: Sequence[Trajectory]) -> None:
    """Applies AdamW. Each row of `settings` holds the learning rate, the two betas and the weight decay."""
    learning_rate, beta1, beta2, decay = settings.T[..., None]
    steps = np.array([[trajectory.steps + 1] for trajectory in trajectories], np.float64)
    state[:, FIRST] = beta1 * state[:, FIRST] + (1 - beta1) * state[:, GRADIENT]
    state[:, SECOND] = beta2 * state[:, SECOND] + (1 - beta2) * np.square(state[:, GRADIENT])
    correction1 = (1 - beta1**steps).astype(np.float32)
    correction2 = (1 - beta2**steps).astype(np.float32)
    change = state[:, FIRST] / correction1 / (np.sqrt(state[:, SECOND] / correction2) + 1e-8)
    state[:, WEIGHTS] = (1 - learning_rate * decay) * state[:, WEIGHTS] - learning_rate * change


@np.errstate(all="ignore")  # A model that overflows has diverged, which `record` notices.
def advance(trajectories: Sequence[Trajectory], settings: Sequence[Sequence[float]], rule: Rule) -> None:
    """Takes one step in each trajectory, with its own row of `settings`. All must be of one task family.

    A trajectory's result does not depend on which others it is stacked with.
    """
    size = _STACK if trajectories[0].problem.stacks else 1
    for start in range(0, len(trajectories), size):
        stack = trajectories[start : start + size]
        states = np.array([trajectory.state for trajectory in stack])
        rule(states, np.array(settings[start : start + size], np.float32), stack)
        problems = [trajectory.problem for trajectory in stack]
        next_steps = [trajectory.steps + 1 for trajectory in stack]
        losses, gradients = problems[0].measure(problems, states[:, WEIGHTS], next_steps)
        states[:, GRADIENT] = gradients
        results = zip(stack, states, losses.tolist(), _products(states), strict=True)
        for trajectory, state, loss, products in results:
            trajectory.record(state, loss, products)


def train(
    problems: Sequence[Problem],
    rule: Rule,
    schedule: Callable[[int], Sequence[float]],
    steps: int = MAX_STEPS,
) -> list[Trajectory]:
    """Trains on each problem until it is done, with the settings that `schedule` gives for each step."""
    trajectories = [Trajectory(problem) for problem in problems]
    for step in range(steps):
        if running := [trajectory for trajectory in trajectories if not trajectory.done]:
            advance(running, [schedule(step)] * len(running), rule)
    return trajectories
