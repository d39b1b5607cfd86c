"""The learner, which turns an objective's loss into optimizer steps. Nothing else in a run calls backward."""

import gc
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from sapwood.episode import Episode
from sapwood.errors import RunFailed
from sapwood.learner import parameters, state
from sapwood.learner.epochs import BaseLearner, StepResult, Update
from sapwood.learner.memory import MemoryPlan
from sapwood.learner.minibatches import Minibatch, TokenValues
from sapwood.learner.optimizer_step import OptimizerStep
from sapwood.learner.peak_memory import peak_memory
from sapwood.learner.ranks import AssignedBatch, Ranks
from sapwood.learner.step_size import Distance
from sapwood.models.base import MicroBatch, Policy, Scores, episode_logprobs, in_float32
from sapwood.models.prefix import sharing_prefixes
from sapwood.models.teacher import TeacherModel
from sapwood.protocols import NOT_FINITE, Metrics, Target
from sapwood.utils.hardware import is_out_of_memory
from sapwood.utils.stopwatch import Stopwatch
from sapwood.utils.transfer import tensor_like

T = TypeVar("T")

# The `skipped` metric gives this as one reason why no optimizer step was taken.
NO_SIGNAL = "no signal: no episode did better or worse than its group"

_TEACHER_FIELDS = ("teacher_kl", "teacher_choice")  # The episodes' records show these fields of `Scores`.


def _in_order(assigned: Sequence[AssignedBatch]) -> Iterator[AssignedBatch]:
    return sharing_prefixes(assigned, lambda batch: batch.micro_batch.prefix)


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
    teacher: TeacherModel | None = None
    _update_plan: Update
    _minibatches: list[Minibatch]
    _known: dict[str, TokenValues]  # What the update has computed for each token, by its field in `Scores`.
    _teacher_states: dict[int, Tensor]  # By the target's index, for this rank's targets.
    _weights_at_start: list[Tensor]
    _extra_passes: int  # The passes that `step` does not count, over all ranks.
    _is_estimate: bool  # The scores only estimate the sampler's log-probabilities, so no gap is reported.
    _is_exact: bool  # The scores cover every token, and are the same however the episodes are packed.

    def __init__(
        self,
        policy: Policy,
        optimizer: torch.optim.Optimizer,
        max_grad_norm: float,
        ranks: Ranks | None = None,
    ) -> None:
        self.policy = policy
        self.optimizer = optimizer
        self.ranks = ranks or Ranks()
        self._trainable = parameters.trainable(policy.model)
        self._checkpointed = parameters.kept(policy.model)
        self.parameters = parameters.only("policy", self._trainable)  # A sampler needs only these.
        self._optimizer_step = OptimizerStep(optimizer, self._trainable, max_grad_norm, self.ranks)

    def begin(self, update: Update) -> Metrics:
        self._optimizer_step.set_learning_rates(update.rates)
        metrics: Metrics = {
            "loss": None,
            "grad_norm": None,
            "logprob_gap": None,
            "kl": None,
            "update_kl": None,
            "clip_share": None,
            "lr": self.optimizer.param_groups[0]["lr"],
            "skipped": None if update.targets else NO_SIGNAL,
            "tokens_trained": 0,
            "optimizer_steps": 0,
            "update_passes": 0,
            "seconds_optimizer": 0.0,
        }
        if not update.targets:
            return metrics
        self._update_plan, self._minibatches, self._known = update, [], {}
        self._teacher_states, self._extra_passes = {}, 0
        self._fitting_in_memory(self._pack, repacks=False)
        self._weights_at_start = (
            [rows.clone() for rows in self._local_rows()] if update.may_be_rescaled else []
        )
        self._fitting_in_memory(self._score_before_update)
        if update.objective.needs_critic:
            values = self._fitting_in_memory(lambda: self._collect(self._minibatches, self._values, spare=1))
            targets, critic_metrics = update.objective.use_values(update.targets, values.arrays())
            metrics |= critic_metrics | {"advantages": [target.advantage for target in targets]}
            self._update_plan = replace(update, targets=targets)
        return metrics

    def _pack(self) -> None:
        self._minibatches = [self._packed(members) for members in self._update_plan.minibatches]
        if self.memory_plan:
            self.memory_plan.prepare_for(max(minibatch.largest for minibatch in self._minibatches))

    def _packed(self, members: Sequence[int]) -> Minibatch:
        """Packs the episodes of these targets into micro-batches, and takes this rank's share of them."""
        episodes = [self._update_plan.targets[index].episode for index in members]
        micro_batches = [
            replace(batch, members=[members[index] for index in batch.members])
            for batch in self.policy.pack(episodes, self.ranks.size)
        ]
        sizes = [micro_batch.size for micro_batch in micro_batches]
        return Minibatch(list(members), self.ranks.share(micro_batches), len(sizes), sum(sizes), max(sizes))

    def _fitting_in_memory(self, work: Callable[[], T], repacks: bool = True) -> T:
        """Does the work. Whenever memory runs out, it makes room, packs anew and starts again."""
        is_retry = False
        while True:
            try:
                if is_retry and repacks:
                    self._pack()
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
            batches = [batch.micro_batch for part in self._minibatches for batch in part.assigned]
            divisible = [batch.size for batch in batches if len(batch.members) > 1]
            self.memory_plan.make_room(max(divisible, default=0), can_be_cut=bool(divisible))
            if self.teacher:
                self.teacher.pack_tokens = self.memory_plan.pack_tokens
            is_retry = True

    def _local_rows(self) -> list[Tensor]:
        """Returns views of this rank's rows of the policy's trainable weights."""
        return [self.ranks.part(parameter.detach()) for parameter in self.parameters.values()]

    def _score_before_update(self) -> None:
        """Makes the passes of the reference and the teacher, and any that need the present weights."""
        update, minibatches = self._update_plan, self._minibatches
        if update.objective.needs_reference:
            self._known["reference"] = self._references(minibatches)
        if len(minibatches) > 1:  # Otherwise the first pass of the update gives these.
            if update.objective.needs_start:
                self._known["start"] = self._collect(minibatches, self._logprobs)
            elif update.probe:
                self._known["start"] = self._collect([self._packed(update.probe)], self._logprobs)
        if update.objective.needs_teacher:
            assert self.teacher is not None
            batches = [batch.micro_batch for minibatch in minibatches for batch in minibatch.assigned]
            own = sorted({index for batch in batches for index in batch.members})
            self.teacher.passes = 0
            states = self.teacher.read([update.targets[index].episode for index in own])
            self._teacher_states = dict(zip(own, states, strict=True))

    def _references(self, minibatches: Sequence[Minibatch]) -> TokenValues:
        return self._collect(minibatches, self.policy.score_reference)

    def _logprobs(self, micro_batch: MicroBatch) -> Tensor:
        return self.policy.score(micro_batch).logprobs

    def _values(self, micro_batch: MicroBatch) -> Tensor:
        return self.policy.values(micro_batch)

    def _new_values(self, spare: int = 0) -> TokenValues:
        lengths = [target.episode.length + spare for target in self._update_plan.targets]
        return TokenValues(lengths, self._device)

    @torch.no_grad()
    def _collect(
        self, minibatches: Sequence[Minibatch], compute: Callable[[MicroBatch], Tensor], spare: int = 0
    ) -> TokenValues:
        """Computes a value for each action token, and `spare` more for each episode, over all ranks."""
        values = self._new_values(spare)
        for minibatch in minibatches:
            for batch in _in_order(minibatch.assigned):
                values.put(batch, compute(batch.micro_batch))
            self._extra_passes += minibatch.passes
        values.share(self.ranks)
        return values

    def step(self, epoch: int, minibatch: int) -> StepResult:
        self.optimizer.zero_grad()
        metrics: Metrics = self._fitting_in_memory(
            lambda: self._backward(self._minibatches[minibatch], epoch)
        )
        update, packed = self._update_plan, self._minibatches[minibatch]
        metrics |= {"update_passes": packed.passes, "tokens_trained": packed.tokens}
        gap = metrics.pop("logprob_gap")
        is_first = epoch == minibatch == 0
        # After the first step the weights have moved, so the gap no longer tests the sampler.
        if is_first and any(update.targets[index].episode.sampled for index in packed.members):
            self._check_agreement(gap)
            metrics["logprob_gap"] = None if self._is_estimate else gap
        target_kl = update.objective.kl_limit
        is_past_target_kl = False
        if target_kl and not is_first:
            is_past_target_kl = metrics["step_kl"] > target_kl and math.isfinite(metrics["loss"])
        with Stopwatch() as stopwatch:
            changed_groups = [] if is_past_target_kl else self._optimizer_step.take(metrics)
            self.optimizer.zero_grad()
            torch.get_device_module(self._device).synchronize()
        metrics["optimizer_steps"] = 1 if changed_groups else 0
        metrics["seconds_optimizer"] = stopwatch.seconds
        return StepResult(metrics, changed_groups, is_past_target_kl or metrics.get("skipped") == NOT_FINITE)

    def _backward(self, minibatch: Minibatch, epoch: int) -> dict[str, float]:
        """Accumulates the gradients of this rank's micro-batches, and returns the metrics of all ranks.

        The objective's sums become means over the sampled action tokens. One that is named `mean:NAME` is
        a mean already.
        """
        update = self._update_plan
        count = len(update.minibatches)  # The targets' weights add up to 1 only over all mini-batches.
        first_pass = self._new_values() if epoch == 0 and count == 1 else None
        totals: dict[str, Tensor | int] = defaultdict(int)
        for batch in _in_order(minibatch.assigned):
            # A filler runs its backward pass too, since the other ranks wait for it.
            weight = 0 if batch.is_filler else 1
            targets = [update.targets[index] for index in batch.micro_batch.members]
            scores = self._score(batch, epoch)
            if first_pass:
                first_pass.put(batch, scores.logprobs)
                scores = replace(scores, start=scores.logprobs.detach())
            loss, sums = update.objective.compute_loss(targets, scores)
            (loss * (weight * count)).backward()
            self._is_estimate = scores.old is not None
            self._is_exact = scores.old is None and scores.weights is None
            gap = _logprob_gap(targets, scores)
            for name, value in {"mean:loss": loss.detach(), "logprob_gap": gap, **sums}.items():
                totals[name] += value.float() * weight
        if first_pass:
            first_pass.share(self.ranks)
            self._known["start"] = first_pass
        stacked = torch.stack([torch.as_tensor(total) for total in totals.values()])
        sampled_tokens = sum(update.targets[index].episode.sampled for index in minibatch.members) or 1
        metrics = {}
        for name, total in zip(totals, self.ranks.add_up(stacked).tolist(), strict=True):
            if name.startswith("mean:"):
                metrics[name.removeprefix("mean:")] = total * count
            else:
                metrics[name] = total / sampled_tokens
        return metrics

    def _score(self, batch: AssignedBatch, epoch: int) -> Scores:
        """Scores a micro-batch with gradients, and adds what the objective needs from the earlier passes."""
        objective, micro_batch = self._update_plan.objective, batch.micro_batch
        if self.teacher and objective.needs_teacher:
            states = [self._teacher_states[index] for index in micro_batch.members]
            micro_batch = self.teacher.attach(micro_batch, states)
        scores = self.policy.score(micro_batch, objective.needs_entropy)
        for name in _TEACHER_FIELDS if objective.needs_teacher and epoch == 0 else ():
            if name not in self._known:
                self._known[name] = self._new_values()
            self._known[name].put(batch, getattr(scores, name))
        if objective.needs_reference:
            scores = replace(scores, reference=self._known["reference"].of(micro_batch.members))
        if objective.needs_start and "start" in self._known:
            scores = replace(scores, start=self._known["start"].of(micro_batch.members))
        return scores

    def distance(self) -> Distance | None:
        """Estimates each KL divergence as half the sum of the squared changes in the log-probabilities."""
        if not self._is_exact:
            return None
        probe = self._update_plan.probe
        after = self._fitting_in_memory(lambda: self._collect([self._packed(probe)], self._logprobs)).of(
            probe
        )
        before = self._known["start"].of(probe)
        turns = [turn for index in probe for turn in self._update_plan.targets[index].episode.turns]
        was_sampled = np.repeat([not turn.given for turn in turns], [len(turn.logprobs) for turn in turns])
        sampler, mask = tensor_like(
            before, np.stack([np.concatenate([t.logprobs for t in turns]), was_sampled])
        )
        changes = torch.stack([after - before, (sampler - before) * mask])
        return Distance(*(changes.square().sum(1) / (2 * len(probe))).tolist())

    @torch.no_grad()
    def rescale_update(self, factor: float) -> None:
        torch._foreach_lerp_(self._local_rows(), self._weights_at_start, 1 - factor)

    def finish(self) -> Metrics:
        metrics: Metrics = {"update_passes": self._extra_passes}
        if self.teacher and self._update_plan.objective.needs_teacher:
            passes = self.ranks.add_up(torch.tensor([self.teacher.passes], device=self._device))
            metrics["teacher_passes"] = int(passes.item())
            for name in _TEACHER_FIELDS:
                self._known[name].share(self.ranks)
            columns = (self._known[name].arrays() for name in _TEACHER_FIELDS)
            metrics["teacher_scores"] = list(zip(*columns, strict=True))
        self._minibatches, self._known, self._teacher_states, self._weights_at_start = [], {}, {}, []
        return metrics

    def _check_agreement(self, gap: float) -> None:
        """Raises `RunFailed` if the sampler and the learner disagree by more than rounding explains.

        The check applies only before the first optimizer step, when both are sure to have the same weights.
        """
        if not self._optimizer_step.has_stepped and gap > self.policy.gap_tolerance:
            raise RunFailed(
                f"the sampler and the learner disagree before any update: their log-probabilities differ by "
                f"{gap:.3g} on average, and rounding explains {self.policy.gap_tolerance:.3g}. "
                'Try precision = "float32"; with a server, check its model and its log-probability settings'
            )

    def weights(self) -> Mapping[str, Tensor]:
        """Returns the policy's trainable weights by name, for the sampler."""
        return {name: parameter.detach() for name, parameter in self.parameters.items()}

    def logprobs(self, episodes: Sequence[Episode], float32: bool = False) -> list[np.ndarray]:
        """Returns the log-probabilities of each episode's action tokens under the current weights."""
        with in_float32(self.policy) if float32 else nullcontext():
            return episode_logprobs(self.policy, episodes)

    def teacher_kl(self, episodes: Sequence[Episode]) -> tuple[list[np.ndarray], int]:
        assert self.teacher is not None
        return self.teacher.divergences(self.policy, episodes)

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
