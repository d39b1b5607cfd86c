"""The learner, which turns an objective's loss into optimizer steps. Nothing else in a run calls backward."""

import gc
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from sapwood.episode import Episode
from sapwood.errors import RunFailed
from sapwood.learner import parameters, state
from sapwood.learner.epochs import BaseLearner
from sapwood.learner.memory import WEIGHT_ADVICE, MemoryPlan
from sapwood.learner.peak_memory import peak_memory
from sapwood.learner.ranks import AssignedBatch, Ranks
from sapwood.models.base import MicroBatch, Policy, Scores, episode_logprobs, in_float32
from sapwood.models.prefix import sharing_prefixes
from sapwood.protocols import NOT_FINITE, LearningRates, Metrics, Objective, Target
from sapwood.utils.hardware import is_out_of_memory
from sapwood.utils.stopwatch import Stopwatch
from sapwood.utils.transfer import tensor_like

T = TypeVar("T")

# The `skipped` metric gives one of these, or NOT_FINITE, as the reason why no optimizer step was taken.
NO_SIGNAL = "no signal: no episode did better or worse than its group"
ZERO_GRADIENT = "the gradient was zero"


@dataclass(frozen=True)
class _PreparedUpdate:
    """What `begin` computes once, and every epoch of the update then uses."""

    objective: Objective
    targets: Sequence[Target]
    assigned: Sequence[AssignedBatch] = ()  # This rank's micro-batches.
    references: Sequence[
        Tensor | None
    ] = ()  # Each one's reference log-probabilities, if the loss needs them.
    passes: int = 0  # The number of micro-batches in one epoch, over all ranks.
    tokens: int = 0  # The distinct tokens in all of those.


def _logprob_gap(targets: Sequence[Target], scores: Scores) -> Tensor:
    """Sums the absolute difference between the learner's and the sampler's log-probabilities.

    Tokens that a demonstration or a teacher wrote are left out, since no sampler scored them.
    """
    turns = [turn for target in targets for turn in target.episode.turns]
    was_sampled = np.repeat([not turn.given for turn in turns], [len(turn.logprobs) for turn in turns])
    sampler_logprobs = np.concatenate([turn.logprobs for turn in turns])
    old_logprobs, mask = tensor_like(scores.logprobs, np.stack([sampler_logprobs, was_sampled]))
    if scores.old is not None:
        old_logprobs = scores.old
    difference = scores.weighted(scores.logprobs.detach() - old_logprobs)
    return (difference.abs() * mask).sum()


class LocalLearner(BaseLearner):
    """Trains a policy in this process, with gradients accumulated over micro-batches."""

    memory_plan: MemoryPlan | None = None  # Without one, running out of memory ends the run.
    _prepared: _PreparedUpdate
    _is_estimate: bool  # The scores only estimate the sampler's log-probabilities, so no gap is reported.
    _paused: list[Tensor]  # These parameters have a learning rate of 0 in this step, and keep their state.

    def __init__(
        self,
        policy: Policy,
        optimizer: torch.optim.Optimizer,
        max_grad_norm: float,
        ranks: Ranks | None = None,
    ) -> None:
        self.policy = policy
        self.optimizer = optimizer
        self.max_grad_norm = max_grad_norm
        self.ranks = ranks or Ranks()
        self._trainable = parameters.trainable(policy.model)
        self._checkpointed = parameters.kept(policy.model)
        self.parameters = parameters.only("policy", self._trainable)  # A sampler needs only these.
        self._base_learning_rates = [group["lr"] for group in optimizer.param_groups]
        self._has_stepped = False

    def begin(self, objective: Objective, targets: Sequence[Target], rates: LearningRates | float) -> Metrics:
        self._set_learning_rates(rates if isinstance(rates, LearningRates) else LearningRates(rates))
        metrics: Metrics = {
            "loss": None,
            "grad_norm": None,
            "logprob_gap": None,
            "kl": None,
            "clip_share": None,
            "lr": self.optimizer.param_groups[0]["lr"],
            "skipped": None if targets else NO_SIGNAL,
            "tokens_trained": 0,
            "optimizer_steps": 0,
            "update_passes": 0,
            "seconds_optimizer": 0.0,
        }
        if not targets:
            return metrics
        self._prepared = _PreparedUpdate(objective, targets)
        self._fitting_in_memory(lambda: self._prepare(objective, targets), repacks=False)
        prepared = self._prepared
        metrics["update_passes"] += prepared.passes * (objective.needs_reference + objective.needs_critic)
        if objective.needs_critic:
            values = self._fitting_in_memory(lambda: self._values(targets, self._prepared.assigned))
            targets, critic_metrics = objective.use_values(targets, values)
            metrics |= critic_metrics
            metrics["advantages"] = [target.advantage for target in targets]
            self._prepared = replace(self._prepared, targets=targets)
        return metrics

    def _prepare(self, objective: Objective, targets: Sequence[Target]) -> None:
        """Packs the episodes into micro-batches, and scores them with the reference policy if need be."""
        micro_batches = self.policy.pack([target.episode for target in targets], self.ranks.size)
        assigned = self.ranks.share(micro_batches)
        tokens = sum(micro_batch.size for micro_batch in micro_batches)
        unscored = [None] * len(assigned)
        self._prepared = _PreparedUpdate(objective, targets, assigned, unscored, len(micro_batches), tokens)
        if self.memory_plan:
            self.memory_plan.prepare_for(max(micro_batch.size for micro_batch in micro_batches))
        if objective.needs_reference:
            references = self._references([batch.micro_batch for batch in assigned])
            self._prepared = replace(self._prepared, references=references)

    def _fitting_in_memory(self, work: Callable[[], T], repacks: bool = True) -> T:
        """Does the work. Whenever memory runs out, it makes room, packs anew and starts again."""
        is_retry = False
        while True:
            try:
                if is_retry and repacks:
                    self._prepare(self._prepared.objective, self._prepared.targets)
                return work()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            # This is outside the handler, whose traceback holds the activations.
            self.optimizer.zero_grad()
            gc.collect()
            if self.memory_plan is None:  # Several ranks could not agree to start again.
                raise RunFailed(
                    "the update ran out of memory. Lower update.pack_tokens, or set "
                    "update.activation_checkpointing = true"
                )
            batches = [batch.micro_batch for batch in self._prepared.assigned]
            divisible = [batch.size for batch in batches if len(batch.members) > 1]
            self.memory_plan.make_room(max(divisible, default=0), can_be_cut=bool(divisible))
            is_retry = True

    def _set_learning_rates(self, rates: LearningRates) -> None:
        """Sets each parameter group's learning rate for this step, and notes the groups that are paused."""
        self._paused = []
        for group, base in zip(self.optimizer.param_groups, self._base_learning_rates, strict=True):
            override = rates.own.get(group.get("part", "model"))
            group["lr"] = (base if override is None else override) * rates.factor
            if override == 0:
                self._paused += group["params"]

    def _references(self, micro_batches: Sequence[MicroBatch]) -> list[Tensor]:
        """Returns the reference policy's log-probabilities for each micro-batch."""
        in_order = sharing_prefixes(micro_batches, lambda micro_batch: micro_batch.prefix)
        return [self.policy.score_reference(micro_batch) for micro_batch in in_order]

    @torch.no_grad()
    def _values(self, targets: Sequence[Target], assigned: Sequence[AssignedBatch]) -> list[np.ndarray]:
        """Returns the critic's values for each target.

        Every rank gets the values of all episodes, since advantages are normalised over the whole step.
        """
        ends = np.cumsum([target.episode.length + 1 for target in targets])
        positions = np.split(np.arange(ends[-1]), ends[:-1])
        all_values = torch.zeros(int(ends[-1]), device=self._device)
        for batch in sharing_prefixes(assigned, lambda batch: batch.micro_batch.prefix):
            values = self.policy.values(batch.micro_batch)
            if not batch.is_filler:
                all_values[np.concatenate([positions[index] for index in batch.micro_batch.members])] = values
        return np.split(self.ranks.add_up(all_values).cpu().numpy(), ends[:-1])

    def epoch(self, number: int) -> tuple[Metrics, list[str]]:
        self.optimizer.zero_grad()
        metrics: Metrics = self._fitting_in_memory(lambda: self._backward(self._prepared))
        prepared = self._prepared
        metrics |= {"update_passes": prepared.passes, "tokens_trained": prepared.tokens}
        gap = metrics.pop("logprob_gap")
        # After the first epoch the weights have moved, so the gap no longer tests the sampler.
        if number == 0 and any(target.episode.sampled for target in prepared.targets):
            self._check_agreement(gap)
            metrics["logprob_gap"] = None if self._is_estimate else gap
        target_kl = prepared.objective.kl_limit
        is_past_target_kl = False
        if number > 0 and target_kl:
            is_past_target_kl = metrics["step_kl"] > target_kl and math.isfinite(metrics["loss"])
        with Stopwatch() as stopwatch:
            changed_groups = [] if is_past_target_kl else self._step(metrics)
            self.optimizer.zero_grad()
            torch.get_device_module(self._device).synchronize()
        metrics["optimizer_steps"] = 1 if changed_groups else 0
        metrics["seconds_optimizer"] = stopwatch.seconds
        return metrics, changed_groups

    def _backward(self, prepared: _PreparedUpdate) -> dict[str, float]:
        """Accumulates the gradients of this rank's micro-batches, and returns the metrics of all ranks.

        The objective's sums become means over the sampled action tokens. One that is named `mean:NAME` is
        a mean already.
        """
        objective = prepared.objective
        totals: dict[str, Tensor | int] = defaultdict(int)
        pairs = zip(prepared.assigned, prepared.references, strict=True)
        for batch, reference in sharing_prefixes(pairs, lambda pair: pair[0].micro_batch.prefix):
            # A filler runs its backward pass too, since the other ranks wait for it.
            weight = 0 if batch.is_filler else 1
            targets = [prepared.targets[index] for index in batch.micro_batch.members]
            scores = self.policy.score(batch.micro_batch, objective.needs_entropy)
            scores = replace(scores, reference=reference)
            loss, sums = objective.compute_loss(targets, scores)
            (loss * weight).backward()
            self._is_estimate = scores.old is not None
            gap = _logprob_gap(targets, scores)
            for name, value in {"mean:loss": loss.detach(), "logprob_gap": gap, **sums}.items():
                totals[name] += value.float() * weight
        stacked = torch.stack([torch.as_tensor(total) for total in totals.values()])
        sampled_tokens = sum(target.episode.sampled for target in prepared.targets) or 1
        metrics = {}
        for name, total in zip(totals, self.ranks.add_up(stacked).tolist(), strict=True):
            if name.startswith("mean:"):
                metrics[name.removeprefix("mean:")] = total
            else:
                metrics[name] = total / sampled_tokens
        return metrics

    def _check_agreement(self, gap: float) -> None:
        """Raises `RunFailed` if the sampler and the learner disagree by more than rounding explains.

        The check applies only before the first optimizer step, when both are sure to have the same weights.
        """
        if not self._has_stepped and gap > self.policy.gap_tolerance:
            raise RunFailed(
                f"the sampler and the learner disagree before any update: their log-probabilities differ by "
                f"{gap:.3g} on average, and rounding explains {self.policy.gap_tolerance:.3g}. "
                'Try precision = "float32"; with a server, check its model and its log-probability settings'
            )

    def _step(self, metrics: Metrics) -> list[str]:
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
            self._has_stepped = True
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

    def weights(self) -> Mapping[str, Tensor]:
        """Returns the policy's trainable weights by name, for the sampler."""
        return {name: parameter.detach() for name, parameter in self.parameters.items()}

    def logprobs(self, episodes: Sequence[Episode], float32: bool = False) -> list[np.ndarray]:
        """Returns the log-probabilities of each episode's action tokens under the current weights."""
        with in_float32(self.policy) if float32 else nullcontext():
            return episode_logprobs(self.policy, episodes)

    def save(self, folder: Path) -> None:
        """Writes the weights and the optimizer's state to a checkpoint folder."""
        state.save(folder, self._checkpointed, self.optimizer, self.ranks)

    def load(self, folder: Path) -> None:
        """Restores the weights and the optimizer's state from a checkpoint folder."""
        state.load_weights(folder, self._checkpointed, self.ranks)
        state.load_optimizer(folder, self._checkpointed, self.optimizer, self.ranks)

    def export(self, folder: Path, adapter: bool = False, prove: bool = True, bfloat16: bool = False) -> None:
        self.policy.export(folder, adapter, prove, **({"bfloat16": True} if bfloat16 else {}))

    @property
    def _device(self) -> torch.device:
        return next(iter(self._checkpointed.values())).device

    def memory(self) -> tuple[int, int]:
        """Returns the most memory that was in use on the learner's device, and its total, in bytes."""
        return peak_memory(self._device)
