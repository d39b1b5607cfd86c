"""The update. Only this calls backward."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sapwood.episode import Episode
from sapwood.errors import RunFailed
from sapwood.learner import parameters, state
from sapwood.learner.epochs import BaseLearner
from sapwood.learner.peak_memory import peak_memory
from sapwood.learner.ranks import Ranks
from sapwood.models.base import MicroBatch, Policy, episode_logprobs
from sapwood.protocols import LearningRates, Metrics, Objective, Target
from sapwood.utils.stopwatch import Stopwatch

NO_SIGNAL = "no signal: no episode did better or worse than its group"
NOT_FINITE = "the loss or the gradient was not finite"
ZERO_GRADIENT = "the gradient was zero"


@dataclass(frozen=True)
class _Work:
    objective: Objective
    targets: Sequence[Target]
    packs: Sequence[tuple[MicroBatch, bool]]  # this rank's, each with whether it counts
    references: Sequence[Tensor | None]
    passes: int  # of all ranks, in one epoch


class LocalLearner(BaseLearner):
    _work: _Work
    _is_estimate: bool  # the scores are not the sampler's probabilities, so their gap is not reported
    _held: list[Tensor]  # frozen for this step, with their optimizer state kept

    def __init__(
        self,
        policy: Policy,
        optimizer: torch.optim.Optimizer,
        max_grad_norm: float,
        ranks: Ranks | None = None,
    ) -> None:
        self.policy, self.optimizer, self.max_grad_norm = policy, optimizer, max_grad_norm
        self.ranks = ranks or Ranks()
        self._trainable, self._kept = parameters.trainable(policy.model), parameters.kept(policy.model)
        self.parameters = parameters.only("policy", self._trainable)  # what a sampler needs
        self._rates = [group["lr"] for group in optimizer.param_groups]
        self._has_stepped = False

    def begin(self, objective: Objective, targets: Sequence[Target], rates: LearningRates | float) -> Metrics:
        self._set_rates(rates if isinstance(rates, LearningRates) else LearningRates(rates))
        metrics: Metrics = dict.fromkeys(("loss", "grad_norm", "logprob_gap", "kl", "clip_share"))
        metrics |= {"lr": self.optimizer.param_groups[0]["lr"], "skipped": None if targets else NO_SIGNAL}
        metrics |= {"tokens_trained": 0, "optimizer_steps": 0, "update_passes": 0, "seconds_optimizer": 0.0}
        if not targets:
            return metrics
        packs = self.policy.pack([target.episode for target in targets], self.ranks.size)
        own = self.ranks.share(packs)
        references = self._references([pack for pack, _ in own]) if objective.needs_reference else None
        if objective.needs_critic:
            targets, measured = objective.use_values(targets, self._values(targets, own))
            metrics |= measured | {"advantages": [target.advantage for target in targets]}
        metrics["tokens_trained"] = sum(pack.size for pack in packs)
        metrics["update_passes"] = len(packs) * (objective.needs_reference + objective.needs_critic)
        self._work = _Work(objective, targets, own, references or [None] * len(own), len(packs))
        return metrics

    def _set_rates(self, rates: LearningRates) -> None:
        self._held = []
        for group, usual in zip(self.optimizer.param_groups, self._rates, strict=True):
            own = rates.own.get(group.get("part", "model"))
            group["lr"] = (usual if own is None else own) * rates.factor
            if own == 0:
                self._held += group["params"]

    def _references(self, packs: Sequence[MicroBatch]) -> list[Tensor]:
        return [self.policy.score_reference(pack) for pack in packs]

    @torch.no_grad()
    def _values(
        self, targets: Sequence[Target], packs: Sequence[tuple[MicroBatch, bool]]
    ) -> list[np.ndarray]:
        """Every rank gets those of all episodes, since advantages are normalised over the whole step."""
        ends = np.cumsum([target.episode.length + 1 for target in targets])
        places = np.split(np.arange(ends[-1]), ends[:-1])
        found = torch.zeros(int(ends[-1]), device=self._device)
        for pack, counts in packs:
            values = self.policy.values(pack)
            if counts:
                found[np.concatenate([places[index] for index in pack.members])] = values
        return np.split(self.ranks.add_up(found).cpu().numpy(), ends[:-1])

    def epoch(self, number: int) -> tuple[Metrics, list[str]]:
        work = self._work
        self.optimizer.zero_grad()
        metrics: Metrics = self._backward(work) | {"update_passes": work.passes}
        gap = metrics.pop("logprob_gap")
        if not number and any(
            target.episode.sampled for target in work.targets
        ):  # later, the gap no longer tests the sampler
            self._check_agreement(gap)
            metrics["logprob_gap"] = None if self._is_estimate else gap
        limit = work.objective.kl_limit
        too_far = number and limit and metrics["step_kl"] > limit and math.isfinite(metrics["loss"])
        with Stopwatch() as stepping:
            changed = [] if too_far else self._step(metrics)
            self.optimizer.zero_grad()
            torch.get_device_module(self._device).synchronize()
        return metrics | {
            "optimizer_steps": int(bool(changed)),
            "seconds_optimizer": stepping.seconds,
        }, changed

    def _backward(self, work: _Work) -> dict[str, float]:
        totals: dict[str, Tensor | int] = defaultdict(int)
        for (pack, counts), reference in zip(work.packs, work.references, strict=True):
            members = [work.targets[index] for index in pack.members]
            scores = replace(self.policy.score(pack, work.objective.needs_entropy), reference=reference)
            loss, sums = work.objective.compute_loss(members, scores)
            (loss * counts).backward()
            turns = [turn for target in members for turn in target.episode.turns]
            is_own = np.repeat([not turn.given for turn in turns], [len(turn.logprobs) for turn in turns])
            sampled = np.concatenate([turn.logprobs for turn in turns])
            old, own = scores.logprobs.new_tensor(np.stack([sampled, is_own]))
            self._is_estimate = scores.old is not None
            gap = scores.weighted(scores.logprobs.detach() - (old if scores.old is None else scores.old))
            gap = (gap.abs() * own).sum()
            for name, value in {"mean:loss": loss.detach(), "logprob_gap": gap, **sums}.items():
                totals[name] += value.float() * counts
        values = self.ranks.add_up(
            torch.stack([torch.as_tensor(value) for value in totals.values()])
        ).tolist()
        decisions = sum(target.episode.sampled for target in work.targets) or 1
        return {
            name.removeprefix("mean:"): value if name.startswith("mean:") else value / decisions
            for name, value in zip(totals, values, strict=True)
        }

    def _check_agreement(self, gap: float) -> None:
        """Until its first step the learner has the very weights that the sampler was given."""
        if not self._has_stepped and gap > self.policy.gap_tolerance:
            raise RunFailed(
                f"the sampler and the learner disagree before any update: their log-probabilities differ by "
                f"{gap:.3g} on average, and rounding explains {self.policy.gap_tolerance:.3g}. "
                'Try precision = "float32"; with a server, check its model and its log-probability settings'
            )

    def _step(self, metrics: Metrics) -> list[str]:
        """Each group is clipped by itself, or a critic's large errors would shrink the policy's step."""
        for parameter in self._held:
            parameter.grad = None
        members: dict[str, list[Any]] = defaultdict(list)
        for name, parameter in self._trainable.items():
            if parameter.grad is not None:
                members[parameters.group_of(name)].append(parameter)
        norms = {group: self.ranks.gradient_norm([p.grad for p in own]) for group, own in members.items()}
        metrics |= {
            "grad_norm" if group == "policy" else f"{group}_grad_norm": n for group, n in norms.items()
        }
        if not all(map(math.isfinite, [metrics["loss"], *norms.values()])):
            metrics["skipped"] = NOT_FINITE
            return []
        for group, norm in norms.items():
            if norm == 0:  # or leftover momentum would take a full-size step
                for parameter in members[group]:
                    parameter.grad = None
            elif 0 < self.max_grad_norm < norm:
                torch._foreach_mul_(
                    [self.ranks.part(p.grad) for p in members[group]], self.max_grad_norm / norm
                )
        if changed := [group for group, norm in norms.items() if norm]:
            self.optimizer.step()
            self._has_stepped = True
        else:
            metrics["skipped"] = ZERO_GRADIENT
        return changed

    def weights(self) -> Mapping[str, Tensor]:
        return {name: parameter.detach() for name, parameter in self.parameters.items()}

    def logprobs(self, episodes: Sequence[Episode]) -> list[np.ndarray]:
        return episode_logprobs(self.policy, episodes)

    def save(self, folder: Path) -> None:
        state.save(folder, self._kept, self.optimizer, self.ranks)

    def load(self, folder: Path) -> None:
        state.load_weights(folder, self._kept, self.ranks)
        state.load_optimizer(folder, self._kept, self.optimizer, self.ranks)

    def export(self, folder: Path, adapter: bool = False, prove: bool = True) -> None:
        self.policy.export(folder, adapter, prove)

    @property
    def _device(self) -> torch.device:
        return next(iter(self._kept.values())).device

    def memory(self) -> tuple[int, int]:
        return peak_memory(self._device)
