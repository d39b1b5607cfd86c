"""The settings of `[cluster]`, which runs the learners and the rollouts on Ray."""

import re
from typing import Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from sapwood.settings import Config


class ClusterConfig(Config):
    address: str | None = None  # Ray's head node. By default, a cluster is started on this machine.
    learners: PositiveInt = 1
    samplers: PositiveInt | None = None  # By default, each learner also samples, on its own device.
    sampler_restarts: NonNegativeInt = 0  # How many dead samplers may be replaced in a stage.
    timeout: PositiveFloat = 1800.0  # The seconds that a worker may go without answering or making progress.

    @field_validator("address")
    @classmethod
    def _check_address(cls, address: str | None) -> str | None:
        if address not in (None, "auto") and not re.fullmatch(r"[^/\s]+:\d{1,5}", address or ""):
            raise ValueError('must be "auto" or the HOST:PORT of the head, seen from a node of its cluster')
        return address

    @model_validator(mode="after")
    def _has_effect(self) -> Self:
        if self.sampler_restarts and self.samplers is None:
            raise ValueError("`sampler_restarts` needs `samplers`: one beside a learner dies with it")
        return self
