"""Describes the optimizer environment's two families of tasks, and generates the numbered tasks of each."""

import math
import random
from functools import cache
from typing import Any

from pydantic import Field

from sapwood.features.optimizer.schemas import StrictModel, validate
from sapwood.utils.seeds import keyed_seed

BATCH = 32
MAX_STEPS = 100
MAX_HIDDEN = 64
PASSAGE = 0.1  # The share of the text that one language task reads.
TRAINING = range(50)
HELD_OUT = range(50, 150)


class SinusoidSpec(StrictModel):
    """A task of fitting a sine wave with `hidden` units, which is solved at a loss below `threshold`."""

    amplitude: float = Field(1.0, gt=0, le=10)
    frequency: float = Field(1.0, gt=0, le=10)
    phase: float = Field(0.0, ge=-100, le=100)
    hidden: int = Field(32, ge=1, le=MAX_HIDDEN)
    threshold: float = Field(default=0.1, gt=0)


class LanguageSpec(StrictModel):
    """A task of predicting characters with a transformer of that width and context length."""

    width: int = Field(32, ge=8, le=128, multiple_of=4)
    context: int = Field(16, ge=2, le=64)
    start: float = Field(0.0, ge=0, le=1 - PASSAGE)  # Where its passage begins, as a share of the text.
    threshold: float | None = Field(default=None, gt=0)  # By default, what AdamW reaches in 60 steps.


Spec = SinusoidSpec | LanguageSpec
FAMILIES: dict[str, type[Spec]] = {"sinusoid": SinusoidSpec, "slm": LanguageSpec}


@cache
def numbered(family: str, number: int) -> Spec:
    """Returns the family's task of that number, which is the same on every machine."""
    # Only `random()` is promised to give the same numbers in every version of Python.
    draw = random.Random(keyed_seed("optimizer", family, number)).random
    if family == "sinusoid":
        return SinusoidSpec(
            amplitude=round(0.5 + 1.5 * draw(), 3),
            frequency=round(0.5 + draw(), 3),
            phase=round(2 * math.pi * draw(), 3),
            hidden=32 + int(33 * draw()),
        )
    # Held-out tasks read the second half of the text, so they share no passage with a training task.
    half_start = 0.0 if number in TRAINING else 0.5
    return LanguageSpec(
        width=16 + 4 * int(5 * draw()),
        context=6 + int(7 * draw()),
        start=round(half_start + (0.5 - PASSAGE) * draw(), 4),
    )


def check_family(family: Any) -> str:
    """Returns the name of a task family, or raises `ValueError` if there is no such family."""
    if not isinstance(family, str) or family not in FAMILIES:
        raise ValueError(f'type: unknown kind of task {family!r:.40}; choose "sinusoid" or "slm"')
    return family


def find_spec(family: Any, task_id: Any, task_spec: Any, seed: int) -> Spec:
    """Returns the task that a caller asked for, by its number or by its description.

    With neither, the seed picks a training task. Invalid values raise `ValueError`.
    """
    if task_spec is None:
        number = seed % len(TRAINING) if task_id is None else task_id
        if type(number) is not int or not 0 <= number < HELD_OUT.stop:
            raise ValueError(
                f"task_id: unknown task {number!r:.40}; 0 to {TRAINING[-1]} are for training, "
                f"and {HELD_OUT[0]} to {HELD_OUT[-1]} are held out"
            )
        return numbered(check_family(family), number)
    if task_id is not None:
        raise ValueError("give `task_id` or `task_spec`, not both")
    if isinstance(task_spec, dict):
        family = task_spec.get("type", family)
        task_spec = {key: value for key, value in task_spec.items() if key != "type" and value is not None}
    spec: Any = validate(FAMILIES[check_family(family)], task_spec, "task_spec")
    return spec
