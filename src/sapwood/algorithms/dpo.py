"""Direct preference optimisation, on pairs from a file or on pairs chosen among a group's rollouts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pydantic import PositiveFloat

from sapwood.algorithms.base import Algorithm, stayed_zero
from sapwood.algorithms.sft import Sft
from sapwood.data.preferences import is_pair
from sapwood.episode import Episode, EpisodeOrigin, Group, Task
from sapwood.errors import BadInput
from sapwood.protocols import Metrics, Plan, Target
from sapwood.utils.ties import differ

if TYPE_CHECKING:
    from torch import Tensor

    from sapwood.config.recipe import Recipe
    from sapwood.models.base import Scores

_DEFAULT_BETA = 0.1


@dataclass(frozen=True)
class PairTarget(Target):
    """A pair as one episode, the chosen turns first, so that no micro-batch or rank can separate the two."""

    chosen_length: int


class Dpo(Algorithm):
    is_supervised = True

    beta: PositiveFloat | None = None

    def plan(self, groups: Sequence[Group]) -> Plan:
        pairs = [pair for group in groups for pair in self._pairs(group)]
        targets: list[Target] = []
        advantages: dict[Episode, float] = {}
        for chosen, rejected in pairs:
            # The turns that both episodes share would cancel in the loss, so they are left out.
            shared = max(chosen.shared_turns, rejected.shared_turns)
            both = Episode(chosen.task, (*chosen.turns[shared:], *rejected.turns[shared:]))
            chosen_length = sum(len(turn.decisions) for turn in chosen.turns[shared:])
            targets.append(PairTarget(both, 0.0, 1 / len(pairs), chosen_length))
            advantages |= {chosen: 1.0, rejected: -1.0}
        return Plan(targets, advantages, {"pairs": len(pairs)}, merged=list(advantages))

    def _pairs(self, group: Group) -> Iterator[tuple[Episode, Episode]]:
        """Pairs each branch with its original, or else the group's best episode with its worst."""
        scored = [episode for episode in group.episodes if episode.reward is not None and episode.length]
        if self._stage.has_branches:
            contests = [[group.episodes[one.branch_of], one] for one in scored if one.branch_of is not None]
        else:
            contests = [scored] if scored else []
        for episodes in contests:
            best = max(episodes, key=lambda episode: episode.reward or 0.0)
            worst = min(episodes, key=lambda episode: episode.reward or 0.0)
            if differ([best.reward, worst.reward]):
                yield best, worst

    def compute_loss(
        self, targets: Sequence[Target], scores: "Scores"
    ) -> tuple["Tensor", Mapping[str, "Tensor"]]:
        import torch

        assert scores.reference is not None
        lengths = []
        for target in targets:
            assert isinstance(target, PairTarget)
            lengths += [target.chosen_length, target.episode.length - target.chosen_length]
        sides = scores.weighted(scores.logprobs - scores.reference).split(lengths)
        log_ratios = torch.stack([side.sum() for side in sides])
        margins = (self.beta or _DEFAULT_BETA) * (log_ratios[0::2] - log_ratios[1::2])
        weight = targets[0].weight
        metrics = {
            "mean:margin": margins.detach().sum() * weight,
            "mean:pairs_right": (margins.detach() > 0).sum() * weight,
        }
        return -torch.nn.functional.logsigmoid(margins).sum() * weight, metrics

    @property
    def needs_reference(self) -> bool:
        return True

    @property
    def always_samples(self) -> bool:
        return False

    def episode_origin(self, tasks: Sequence[Task]) -> EpisodeOrigin:
        return EpisodeOrigin.PAIRS if any(map(is_pair, tasks)) else EpisodeOrigin.ROLLOUTS

    def check_rollouts(self, recipe: "Recipe") -> None:
        if not recipe.rewards and not recipe.can_pay_itself:
            raise BadInput(
                "DPO needs rows with `chosen` and `rejected`, or [rewards] to rank its own rollouts"
            )
        if recipe.rollout.group_size < 2 and not recipe.has_branches:
            raise BadInput(
                "rollout.group_size: must be at least 2: DPO pairs a group's best and worst rollout"
            )

    def for_timing(self) -> Algorithm:
        return Sft(name="sft")  # DPO's own loss takes only pairs.

    def warnings(self, recent: Sequence[Metrics]) -> Iterator[tuple[str, str]]:
        if stayed_zero(recent, "pairs"):
            yield (
                "no_pairs",
                f"For {len(recent)} steps DPO has had no pair whose rewards differ, so it learns nothing.",
            )
        else:
            yield from super().warnings(recent)
