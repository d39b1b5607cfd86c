"""CISPO: DAPO in which the clipped ratio is a constant weight, so that a clipped token still learns."""

from typing import TYPE_CHECKING

from sapwood.algorithms import losses
from sapwood.algorithms.dapo import Dapo
from sapwood.algorithms.policy_gradient import ActionTokens

if TYPE_CHECKING:
    from torch import Tensor


class Cispo(Dapo):
    default_clip = (1.0, 2.0)  # These are offsets from 1, so the weight lies between 0 and 3.

    def surrogate_loss(self, tokens: ActionTokens) -> tuple["Tensor", "Tensor"]:
        low, high = self.clip_range
        ratio = losses.ratio(tokens.log_ratio.detach())
        weight = ratio.clamp(1 - low, 1 + high)
        # The last factor equals 1, and has the gradient of the log-probability.
        loss = -weight * tokens.advantages * (1 + tokens.log_ratio - tokens.log_ratio.detach())
        return tokens.scores.weighted(loss), ((weight != ratio) * tokens.metric_weight).sum()
