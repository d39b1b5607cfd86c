"""The update. Only this calls backward."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from sapwood.episode import Episode
from sapwood.errors import RunFailed
from sapwood.learner import state
from sapwood.learner.memory import peak_memory
from sapwood.learner.ranks import Ranks
from sapwood.policies.base import Pack, Policy
from sapwood.seams import Metrics, Objective, Target

NO_SIGNAL = "no signal: no episode did better or worse than its group"
NOT_FINITE = "the loss or the gradient was not finite"
ZERO_GRADIENT = "the gradient was zero"


class LocalLearner:
    def __init__(
        self,
        policy: Policy,
        optimizer: torch.optim.Optimizer,
        max_grad_norm: float,
        ranks: Ranks | None = None,
    ) -> None:
        self.policy, self.optimizer, self.max_grad_norm = policy, optimizer, max_grad_norm
        self.ranks = ranks or Ranks()
        self.parameters = {name: p for name, p in policy.model.named_parameters() if p.requires_grad}
        self._rates = [group["lr"] for group in optimizer.param_groups]
        self._has_stepped = False

    def update(self, objective: Objective, targets: Sequence[Target], rate_factor: float) -> Metrics:
        for group, rate in zip(self.optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * rate_factor
        metrics: Metrics = dict.fromkeys(("loss", "grad_norm", "logprob_gap", "kl", "clip_share"))
        metrics |= {"lr": self._rates[0] * rate_factor, "skipped": None if targets else NO_SIGNAL}
        metrics |= {"tokens_trained": 0, "optimizer_steps": 0, "update_passes": 0}
        if not targets:
            return metrics
        packs = self.policy.pack([target.episode for target in targets], self.ranks.size)
        metrics["tokens_trained"] = sum(pack.size for pack in packs)
        own = self.ranks.share(packs)
        references = self._references([pack for pack, _ in own]) if objective.needs_reference else None
        metrics["update_passes"] = len(packs) * objective.needs_reference
        for epoch in range(objective.epochs):
            self.optimizer.zero_grad()
            measured = self._backward(objective, targets, own, references or [None] * len(own))
            metrics["update_passes"] += len(packs)
            if epoch:  # by now the policy has moved, so the gap no longer tests the sampler
                del measured["logprob_gap"]
            metrics |= measured
            self._check_agreement(metrics["logprob_gap"])
            metrics["grad_norm"], problem = self._step(measured["loss"])
            if problem:
                metrics["skipped"] = problem
                break
            metrics["optimizer_steps"] += 1
        self.optimizer.zero_grad()
        return metrics

    def _references(self, packs: Sequence[Pack]) -> list[Tensor]:
        return [self.policy.score_reference(pack) for pack in packs]

    def _backward(
        self,
        objective: Objective,
        targets: Sequence[Target],
        packs: Sequence[tuple[Pack, bool]],
        references: Sequence[Tensor | None],
    ) -> dict[str, float]:
        totals: dict[str, Tensor | int] = defaultdict(int)
        for (pack, counts), reference in zip(packs, references, strict=True):
            members = [targets[index] for index in pack.members]
            scores = replace(self.policy.score(pack, objective.needs_entropy), reference=reference)
            loss, sums = objective.loss(members, scores)
            (loss * counts).backward()
            sampled = np.concatenate([turn.logprobs for target in members for turn in target.episode.turns])
            gap = (scores.logprobs.detach() - scores.logprobs.new_tensor(sampled)).abs().sum()
            for name, value in {"loss": loss.detach(), "logprob_gap": gap, **sums}.items():
                totals[name] += value.float() * counts
        values = self.ranks.add_up(
            torch.stack([torch.as_tensor(value) for value in totals.values()])
        ).tolist()
        decisions = sum(target.episode.length for target in targets)
        return {name: v if name == "loss" else v / decisions for name, v in zip(totals, values, strict=True)}

    def _check_agreement(self, gap: float) -> None:
        """Until its first step the learner has the very weights that the sampler was given."""
        if not self._has_stepped and gap > self.policy.gap_tolerance:
            raise RunFailed(
                f"the sampler and the learner disagree before any update: their log-probabilities differ by "
                f"{gap:.3g} on average, and rounding explains {self.policy.gap_tolerance:.3g}. "
                'Try precision = "float32"; with a server, check its model and its log-probability settings'
            )

    def _step(self, loss: float) -> tuple[float, str | None]:
        gradients = [p.grad for p in self.parameters.values() if p.grad is not None]
        norm = self.ranks.gradient_norm(gradients)
        if not (math.isfinite(norm) and math.isfinite(loss)):
            return norm, NOT_FINITE
        if norm == 0:  # or leftover momentum would take a full-size step
            return norm, ZERO_GRADIENT
        if 0 < self.max_grad_norm < norm:
            torch._foreach_mul_([self.ranks.part(g) for g in gradients], self.max_grad_norm / norm)
        self.optimizer.step()
        self._has_stepped = True
        return norm, None

    def weights(self) -> Mapping[str, Tensor]:
        return {name: parameter.detach() for name, parameter in self.parameters.items()}

    @torch.no_grad()
    def logprobs(self, episodes: Sequence[Episode]) -> list[np.ndarray]:
        found: dict[int, Tensor] = {}
        for pack in self.policy.pack(episodes):
            values = self.policy.score(pack).logprobs.cpu().split([episodes[i].length for i in pack.members])
            found.update(zip(pack.members, values, strict=True))
        return [found[index].numpy() for index in range(len(episodes))]

    def save(self, folder: Path) -> None:
        state.save(folder, self.parameters, self.optimizer, self.ranks)

    def load(self, folder: Path) -> None:
        state.load_weights(folder, self.parameters, self.ranks)
        state.load_optimizer(folder, self.parameters, self.optimizer, self.ranks)

    def export(self, folder: Path, adapter: bool = False, prove: bool = True) -> None:
        self.policy.export(folder, adapter, prove)

    def memory(self) -> tuple[int, int]:
        return peak_memory(next(iter(self.parameters.values())).device)

    def close(self) -> None:
        pass
