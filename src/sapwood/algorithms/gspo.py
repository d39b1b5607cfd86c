"""GSPO: GRPO with one ratio for a whole episode, the geometric mean of its tokens' ratios."""

from typing import TYPE_CHECKING

import numpy as np

from sapwood.algorithms import losses
from sapwood.algorithms.grpo import Grpo
from sapwood.algorithms.policy_gradient import ActionTokens
from sapwood.utils.transfer import tensor_like

if TYPE_CHECKING:
    from torch import Tensor


class Gspo(Grpo):
    def surrogate_loss(self, tokens: ActionTokens) -> tuple["Tensor", "Tensor"]:
        episodes = [target.episode for target in tokens.targets]
        lengths = [episode.length for episode in episodes]
        mean = losses.sequence_mean(tokens.scores.weighted(tokens.log_ratio), lengths)
        # Given tokens have no ratio, so the mean is over the sampled ones only.
        correction = np.repeat([episode.length / max(episode.sampled, 1) for episode in episodes], lengths)
        log_ratio = mean * tensor_like(mean, correction)
        loss, clipped = losses.clipped_loss(log_ratio, tokens.advantages, *self.clip_range)
        return loss, (clipped * tokens.sampled).sum()
