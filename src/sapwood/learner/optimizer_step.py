"""Turns accumulated gradients into one optimizer step: learning rates, clipping, and reasons to skip it."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from sapwood.errors import RunFailed
from sapwood.learner import parameters
from sapwood.learner.memory import WEIGHT_ADVICE
from sapwood.learner.ranks import Ranks
from sapwood.protocols import NOT_FINITE, LearningRates, Metrics
from sapwood.utils.hardware import is_out_of_memory

ZERO_GRADIENT = "the gradient was zero"  # A value of the metric `skipped`.


class OptimizerStep:
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        trainable: Mapping[str, Tensor],
        max_grad_norm: float,
        ranks: Ranks,
    ) -> None:
        self.optimizer, self.max_grad_norm, self.ranks = optimizer, max_grad_norm, ranks
        self._trainable = trainable
        self._base_learning_rates = [group["lr"] for group in optimizer.param_groups]
        self._paused: list[Tensor] = []  # These have a learning rate of 0 in this step, and keep their state.
        self.has_stepped = False

    def set_learning_rates(self, rates: LearningRates) -> None:
        """Sets each parameter group's learning rate for this step, and notes the groups that are paused."""
        self._paused = []
        for group, base in zip(self.optimizer.param_groups, self._base_learning_rates, strict=True):
            part = group.get("part", "model")
            override = rates.own.get(part)
            scale = 1.0 if part == "critic" else rates.policy_scale
            group["lr"] = (base if override is None else override) * rates.factor * scale
            if override == 0:
                self._paused += group["params"]

    def take(self, metrics: Metrics) -> list[str]:
        """Clips the gradients, steps the optimizer, and returns the groups that changed.

        It adds the gradient norms, and any reason for skipping the step, to `metrics`. The policy and the
        critic are clipped separately, or a critic's large errors would shrink the policy's step.
        """
        for parameter in self._paused:
            parameter.grad = None
        members: dict[str, list[Any]] = defaultdict(list)
        for name, parameter in self._trainable.items():
            if parameter.grad is not None:
                members[parameters.group_of(name)].append(parameter)
        norms = {}
        for group in members:
            norms[group] = self.ranks.gradient_norm([parameter.grad for parameter in members[group]])
            metrics["grad_norm" if group == "policy" else f"{group}_grad_norm"] = norms[group]
        if not all(map(math.isfinite, [metrics["loss"], *norms.values()])):
            metrics["skipped"] = NOT_FINITE
            return []
        for group, norm in norms.items():
            if norm == 0:
                # Given a gradient of zeros, the optimizer would take a full-size step on leftover momentum.
                for parameter in members[group]:
                    parameter.grad = None
            elif 0 < self.max_grad_norm < norm:
                gradients = [self.ranks.part(parameter.grad) for parameter in members[group]]
                torch._foreach_mul_(gradients, self.max_grad_norm / norm)
        changed_groups = [group for group, norm in norms.items() if norm != 0]
        if changed_groups:
            self._take_optimizer_step()
            self.has_stepped = True
        else:
            metrics["skipped"] = ZERO_GRADIENT
        return changed_groups

    def _take_optimizer_step(self) -> None:
        try:
            self.optimizer.step()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise RunFailed(
                f"the optimizer's state does not fit in memory. To need less, {WEIGHT_ADVICE}"
            ) from None
