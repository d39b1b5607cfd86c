"""Direct preference optimisation, on pairs from a file or from a group's own episodes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sapwood.episode import Episode, Group
from sapwood.models.base import Scores
from sapwood.protocols import Objective, Plan, Target
from sapwood.utils.ties import differ


@dataclass(frozen=True)
class _PairTarget(Target):
    """Its episode holds the turns of both, so that no micro-batch or rank can part them."""

    chosen_length: int


def _pairs(group: Group, of_branches: bool) -> Iterator[tuple[Episode, Episode]]:
    scored = [one for one in group.episodes if one.reward is not None and one.length]
    if of_branches:
        rivals = [[group.episodes[one.branch_of], one] for one in scored if one.branch_of is not None]
    else:
        rivals = [scored] if scored else []
    for episodes in rivals:
        best, worst = (pick(episodes, key=lambda one: one.reward or 0.0) for pick in (max, min))
        if differ([best.reward, worst.reward]):
            yield best, worst


class Dpo(Objective):
    needs_reference = True

    def __init__(self, beta: float, epochs: int, of_branches: bool) -> None:
        """With `of_branches` each branch meets its original. Otherwise a group's best meets its worst."""
        self.beta, self.epochs, self.of_branches = beta, epochs, of_branches

    def plan(self, groups: Sequence[Group]) -> Plan:
        pairs = [pair for group in groups for pair in _pairs(group, self.of_branches)]
        targets: list[Target] = []
        advantages: dict[Episode, float] = {}
        for chosen, rejected in pairs:
            # What both took is left out: it cancels.
            shared = max(sum(not len(turn.decisions) for turn in one.turns) for one in (chosen, rejected))
            both = Episode(chosen.task, (*chosen.turns[shared:], *rejected.turns[shared:]))
            length = sum(len(turn.decisions) for turn in chosen.turns[shared:])
            targets.append(_PairTarget(both, 0.0, 1 / len(pairs), length))
            advantages |= {chosen: 1.0, rejected: -1.0}
        return Plan(targets, advantages, {"pairs": len(pairs)}, merged=list(advantages))

    def loss(self, targets: Sequence[Target], scores: Scores) -> tuple[Tensor, Mapping[str, Tensor]]:
        assert scores.reference is not None
        sizes = [
            size
            for one in targets
            if isinstance(one, _PairTarget)
            for size in (one.chosen_length, one.episode.length - one.chosen_length)
        ]
        sides = scores.weighted(scores.logprobs - scores.reference).split(sizes)
        gains = torch.stack([side.sum() for side in sides])
        margins = self.beta * (gains[0::2] - gains[1::2])
        weight, seen = targets[0].weight, margins.detach()
        means = {"mean:margin": seen.sum() * weight, "mean:pairs_right": (seen > 0).sum() * weight}
        return -torch.nn.functional.logsigmoid(margins).sum() * weight, means
