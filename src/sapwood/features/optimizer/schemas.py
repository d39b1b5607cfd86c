"""Defines the optimizer environment's action and observation.

Their names, docstrings and field descriptions are published to clients and to language models.
"""

from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError


class StrictModel(BaseModel):
    """A frozen model that refuses unknown fields, values of the wrong type, infinities and NaN."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, strict=True)


class Action(StrictModel):
    """Takes one step of gradient descent with these settings."""

    lr_scale: float = Field(ge=1e-4, le=1, description="The learning rate, from 0.0001 to 1.")
    momentum_coef: float = Field(ge=0, lt=1, description="The momentum, from 0 to below 1.")
    grad_clip_threshold: float = Field(0.0, ge=0, description="The gradient's largest norm. 0 is off.")
    weight_decay_this_step: float = Field(0.0, ge=0, description="The share by which the weights shrink.")


class Observation(BaseModel):
    loss: float = Field(description="On the task's validation batch.")
    step_count: int
    grad_norm: float = Field(description="Of the gradient that the next action will apply, before clipping.")
    steps_to_threshold: int | None = Field(description="Null until the threshold is reached.")
    perplexity: float | None = Field(description="Null for a sinusoid.")
    done: bool
    reward: float
    metadata: dict[str, Any] = Field(description="More signals, and at the end the whole trajectory.")


ModelT = TypeVar("ModelT", bound=StrictModel)


def validate(model_class: type[ModelT], values: Any, what: str) -> ModelT:
    """Parses `values`, or raises ValueError that begins with `what` and names the first few problems."""
    try:
        return model_class.model_validate(values)
    except ValidationError as error:
        problems = []
        for problem in error.errors()[:5]:
            got = "" if problem["type"] == "missing" else f" (got {problem['input']!r:.40})"
            location = [str(key)[:40] for key in problem["loc"]]
            problems.append(": ".join([*location, problem["msg"] + got]))
        raise ValueError(f"{what}: {'; '.join(problems)}") from None
